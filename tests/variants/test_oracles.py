"""Each shipped variant against an independent statement of its rule."""

from types import SimpleNamespace

import pytest
import torch
from conftest import random_tokens, tiny
from edits import LearnedSinks
from hypothesis import given
from hypothesis import strategies as st

from kvgpt.model import VARIANTS, Rotary
from kvgpt.variants import delta

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def through_the_cache(model, tokens, sizes):
    cache, start, logits = model.new_cache(*tokens.shape), 0, []
    for chunk in tokens.split(sizes, 1):
        logits.append(model(chunk, start, cache.view(start + chunk.shape[1])))
        start += chunk.shape[1]
    return torch.cat(logits, 1)


def streaming_llm(model, tokens, sinks, window):
    """A list of unrotated keys, whose fifth is dropped. Positions are places in that list."""
    config, kept, logits = model.config, [[] for _ in model.blocks], []
    for token in tokens[0]:
        x = model.embed(token)[None, None]
        for block, held in zip(model.blocks, kept, strict=True):
            q, k, v = block.attn.project(block.attn_norm(x))
            held.append((k, v))
            if len(held) > sinks + window:
                del held[sinks]
            places = torch.arange(len(held))[None]
            k, v = (torch.cat(each, 2).repeat_interleave(3, 1) for each in zip(*held, strict=True))
            scores = Rotary(config, places[:, -1:])(q) @ Rotary(config, places)(k).mT
            x = x + block.attn.join_heads((scores / config.head_dim**0.5).softmax(-1) @ v)
            x = x + block.mlp(block.mlp_norm(x))
        logits.append(model.logits(model.norm(x)))
    return torch.cat(logits, 1)


@pytest.mark.parametrize("sizes", [60, 1, [2, 1, 30, 1, 3, 23]])
@pytest.mark.parametrize(("sinks", "window"), [(4, 8), (1, 1), (3, 13)])
def test_sinks_follow_streaming_llm_far_past_the_context(sinks, window, sizes):
    model = tiny(attention="sinks", window=window, context=16, variant={"sinks": sinks})
    tokens = random_tokens(1, 60)
    expected = streaming_llm(model, tokens, sinks, window)
    close(through_the_cache(model, tokens, sizes), expected)
    close(model(tokens), expected)


def test_a_full_layer_among_sinks_sees_everything():
    model, tokens = tiny(attention="sinks", window=3, full_layers=(0, 1)), random_tokens(1, 20)
    close(through_the_cache(model, tokens, 7), tiny()(tokens))


def test_sinks_with_no_window_fill_the_context():
    model, tokens = tiny(attention="sinks", context=16), random_tokens(1, 30)
    close(through_the_cache(model, tokens, 1), streaming_llm(model, tokens, 4, 12))
    assert model.new_cache(1, 10_000).nbytes == 16 * 256


@pytest.mark.parametrize("window", [0, 5])
def test_shared_layers_equal_layers_that_are_given_a_copy(window):
    shared, plain = (
        tiny(attention="shared", n_layer=5, window=window),
        tiny(n_layer=5, window=window),
    )
    plain.load_state_dict(shared.state_dict(), strict=False)
    made = []
    for layer, block in enumerate(plain.blocks):

        def project(qkv, inputs, output, layer=layer):
            if layer % 2:  # its own queries, and the keys and values that the last layer made
                return torch.cat([shared.blocks[layer].attn.query(*inputs), made[-1].clone()], -1)
            made.append(output[..., 48:])

        block.attn.qkv.register_forward_hook(project)
    tokens = random_tokens(2, 20)
    close(through_the_cache(shared, tokens, [7, 1, 12]), through_the_cache(plain, tokens, 1))
    assert 5 * shared.new_cache(2, 20).nbytes == 3 * plain.new_cache(2, 20).nbytes


@given(
    st.sampled_from([1, 2, 63, 64, 65, 200]), st.sampled_from([0.01, 1.0, 40.0]), st.integers(0, 9)
)
def test_the_delta_rule_equals_transformers(T, forgetting, seed):
    theirs = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    torch.manual_seed(seed)
    q, k, v, memory = torch.randn(2, 6, T, 8), *torch.randn(2, 2, 2, T, 8), torch.randn(2, 2, 8, 8)
    log_decay, beta = -forgetting * torch.rand(2, 2, T), torch.rand(2, 2, T)
    rule = delta.one_token if T == 1 else delta.in_chunks
    unit_q, unit_k = delta.unit_length(q) * 8**-0.5, delta.unit_length(k)
    y, after = rule(unit_q, unit_k, v, log_decay, beta, memory)

    per_head = [x.repeat_interleave(3, 1).transpose(1, 2) for x in (k, v, log_decay, beta)]
    expected, state = theirs.torch_recurrent_gated_delta_rule(
        q.transpose(1, 2), *per_head, initial_state=memory.repeat_interleave(3, 1),
        output_final_state=True, use_qk_l2norm_in_kernel=True,
    )  # fmt: skip
    close(y, expected.transpose(1, 2))
    close(after, state[:, ::3])


def test_a_delta_layer_equals_qwen3_next_s():
    module = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    config = module.Qwen3NextConfig(
        hidden_size=48, linear_num_key_heads=6, linear_num_value_heads=6, linear_key_head_dim=8,
        linear_value_head_dim=8, rms_norm_eps=1e-5,
    )  # fmt: skip
    ours, theirs = (
        tiny(attention="delta", n_kv_head=6).blocks[0].attn,
        module.Qwen3NextGatedDeltaNet(config, 0),
    )

    def by_head(*weights):
        return torch.cat([x.view(6, -1, 48) for x in weights], 1).flatten(0, 1)

    theirs.in_proj_qkvz.weight.copy_(by_head(*ours.qkv.weight.chunk(3), ours.out_gate.weight))
    theirs.in_proj_ba.weight.copy_(by_head(*ours.gates.weight.chunk(2)[::-1]))
    theirs.conv1d.weight.copy_(ours.taps.view(4, -1).T[:, None])
    theirs.dt_bias.copy_(ours.forgetting)
    theirs.A_log.zero_()
    theirs.norm.weight.copy_(ours.norm.weight)
    theirs.out_proj.weight.copy_(ours.out.weight)
    x = torch.randn(2, 70, 48, generator=torch.Generator().manual_seed(0))
    close(ours(x, torch.arange(70)[None], None, None), theirs(x))


def test_chunks_give_the_gradients_of_single_tokens():
    torch.manual_seed(0)
    inputs = [torch.randn(1, 4, 70, 8), delta.unit_length(torch.randn(1, 2, 70, 8))]
    inputs += [torch.randn(1, 2, 70, 8), -30 * torch.rand(1, 2, 70) ** 9, torch.rand(1, 2, 70)]
    with torch.enable_grad():
        inputs = [x.requires_grad_() for x in inputs]
        memory, steps = torch.zeros(1, 2, 8, 8), []
        whole, _ = delta.in_chunks(*inputs, memory)
        for t in range(70):
            y, memory = delta.one_token(*(x[:, :, t : t + 1] for x in inputs), memory)
            steps.append(y)
        gradients = [
            torch.autograd.grad(y.sin().sum(), inputs) for y in (whole, torch.cat(steps, 2))
        ]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


def their_attention(family, attn, x, **settings):
    """One layer, with transformers' attention in the middle of it."""
    module = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    rope = Rotary(attn.config, torch.arange(x.shape[1])[None])
    q, k, v = attn.project(x)
    mask = torch.full((x.shape[1],) * 2, -torch.inf).triu(1)[None, None]
    layer = SimpleNamespace(
        num_key_value_groups=3, training=False, sinks=settings.pop("sinks", None)
    )
    y, _ = module.eager_attention_forward(
        layer, rope(q), rope(k), v, mask, scaling=8**-0.5, **settings
    )
    return attn.out(y.flatten(2)), attn(x, torch.arange(x.shape[1])[None], rope, None)


@pytest.mark.parametrize("cap", [0.7, 50.0])
def test_softcap_equals_gemma_2_s_attention(cap):
    attn = tiny(attention="softcap", variant={"cap": cap}).blocks[0].attn
    x = 4 * torch.randn(2, 20, 48, generator=torch.Generator().manual_seed(0))
    close(*their_attention("gemma2", attn, x, softcap=cap))
    assert not torch.allclose(*their_attention("gemma2", attn, x), atol=1e-2)


def test_a_learned_sink_equals_gpt_oss_s_attention(monkeypatch):
    monkeypatch.setitem(VARIANTS, "mine", LearnedSinks)
    attn = tiny(attention="mine").blocks[0].attn
    x = torch.randn(2, 20, 48, generator=torch.Generator().manual_seed(0))
    close(*their_attention("gpt_oss", attn, x, sinks=10 * attn.sinks))
