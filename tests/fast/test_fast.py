import pytest
import torch
import torch.nn.functional as F
from conftest import process, quick_options, random_tokens, tiny
from edits import SHAPES, batch_ids, biased_scores, ids, paged_cache, without_inductor
from hypothesis import given, settings
from hypothesis import strategies as st

from kvgpt import ROOT
from kvgpt import model as model_py
from kvgpt.decoding.prefill import Reader
from kvgpt.fast import compiler
from kvgpt.fast.cpu import simd
from kvgpt.fast.cpu.launch import attend_prompt
from kvgpt.fast.eager import good_kernels
from kvgpt.fast.packed import Packed
from kvgpt.fast.paths import Paths, choose_paths
from kvgpt.fast.tape import narrow_copies, record
from kvgpt.generate import generate
from kvgpt.load import load
from kvgpt.tokens.tokenizer import Tokenizer
from kvgpt.train import batch_loss, train
from kvgpt.training.loss import Loss
from kvgpt.training.speed import speed_up

DTYPES = {torch.float32: 1e-4, torch.bfloat16: 0.1, torch.float16: 0.02}


def read_chunk(model, cache, tokens, start, attend=None):
    """With `attend` as a prompt kernel that has already passed its trial."""
    paths = Paths(model, ["cpu-graph" if attend else "plain"])
    paths.attention = attend
    return Reader(model, paths).read(cache.view, tokens[start:], start)


@pytest.mark.parametrize(("paged", "rows"), [(False, 1), (False, 3), (True, 1), (True, 3)])
@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
@torch.inference_mode()
def test_a_replay_equals_the_plain_step_and_no_layer_falls_back(shape, dtype, int8, paged, rows):
    calls = []
    for n_layer in (2, 3):
        model, tokens = tiny(dtype, n_layer=n_layer, **shape), random_tokens(rows, 40)
        cache = model.new_cache(rows, 40, int8=int8)
        if paged:
            cache = paged_cache(model, rows, 40, int8)(40)
        model(tokens[:, :30], 0, cache)
        x, pos = tokens[:, :1].clone(), torch.full((rows, 1), 30)
        replay = record(lambda: model(x, pos, cache))  # noqa: B023
        x.copy_(tokens[:, 1:2])
        pos += torch.tensor([[1], [0], [-1]])[:rows]
        tolerance = max(DTYPES[dtype], 0.01 * int8)
        torch.testing.assert_close(replay(), model(x, pos, cache), atol=tolerance, rtol=0)
        calls.append(replay.pytorch_calls)
    assert calls[0] == calls[1]


@given(
    st.integers(1, 9),
    st.integers(8, 70),
    st.integers(1, 40),
    st.sampled_from(list(DTYPES)),
    st.booleans(),
)
@torch.inference_mode()
def test_the_linear_kernel_for_any_shape(rows, outputs, inputs, dtype, biased):
    torch.manual_seed(0)
    x, w, bias = (
        torch.randn(*s).to(dtype) for s in [(rows, 8 * inputs), (outputs, 8 * inputs), (outputs,)]
    )
    replay = record(lambda: F.linear(x, w, bias if biased else None))
    x.neg_()
    expected = x.double() @ w.double().T + bias * biased
    torch.testing.assert_close(replay().double(), expected, atol=1e-4, rtol=DTYPES[dtype] / 10)
    assert replay.pytorch_calls == 0


@settings(max_examples=60)
@given(
    st.integers(1, 9),
    st.integers(1, 3),
    st.integers(1, 9),
    st.integers(1, 90),
    st.integers(1, 5),
    st.booleans(),
)
@torch.inference_mode()
def test_the_attention_kernel_for_any_shape_and_mask(B, KV, G, S, D, per_head):
    torch.manual_seed(0)
    q, k, v = (torch.randn(B, KV, n, 8 * d) for n, d in [(G, D), (S, D), (S, 1 + S % 4)])
    mask = torch.arange(S) < torch.randint(1, S + 1, (B, 1, 1, 1))
    if per_head:
        mask = torch.randn(B, KV, G, S).masked_fill(~mask | (torch.arange(S) % 3 == 1), -torch.inf)
    replay = record(lambda: F.scaled_dot_product_attention(q, k, v, mask))
    q.mul_(3)
    bias = mask if per_head else torch.where(mask, 0, -torch.inf)
    expected = (q.double() @ k.double().mT / (8 * D) ** 0.5 + bias).softmax(-1) @ v.double()
    torch.testing.assert_close(replay().double(), expected, atol=1e-4, rtol=0)
    assert replay.pytorch_calls == 0


@settings(max_examples=100)
@given(
    st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(1, 150), st.integers(1, 200)),
    st.tuples(st.integers(1, 40), st.integers(1, 40)),
    st.sampled_from(["causal", "window", "scattered", "biased", "one row"]),
    st.sampled_from(list(DTYPES)),
)
@torch.inference_mode()
def test_the_prompt_kernel_for_any_shape_and_mask(shape, widths, rule, dtype):
    torch.manual_seed(0)
    (B, KV, R, S), (D, DV) = shape, widths
    q, k = (
        torch.randn(B, R, KV, D).to(dtype).transpose(1, 2) * 3,
        torch.randn(B, KV, S, D).to(dtype),
    )
    v, age = (
        torch.randn(B, KV, DV, S).to(dtype).mT,
        torch.arange(R)[:, None] + S - R - torch.arange(S),
    )
    mask = {
        "causal": age >= 0,  # with more queries than keys, the first see nothing
        "window": (age >= 0) & (age < 20),
        "scattered": torch.rand(B, KV, R, S) < 0.3,
        "biased": torch.randn(KV, R, S).masked_fill(age < 0, -torch.inf).to(dtype),
        "one row": torch.arange(S)[None] >= S // 2,
    }[rule]
    bias = mask.double() if rule == "biased" else torch.where(mask, 0, -torch.inf)
    expected = (q.double() @ k.double().mT / D**0.5 + bias).softmax(-1).nan_to_num() @ v.double()
    found = attend_prompt(q, k, v, mask)
    torch.testing.assert_close(found.double(), expected, atol=1e-4, rtol=DTYPES[dtype] / 10)


@pytest.mark.parametrize(
    "step",
    [
        lambda x: (x * 2).add_(1) + x * 2,  # a result that looks shareable, and then changes
        lambda x: x * 2 + (x * 2).add_(1),
        lambda x: x * (ones := torch.ones(11)) + ones.add_(x[0]) * 2,  # a constant, for a while
        lambda x: torch.zeros(9, 11)[2:7].add_(x).cos() + torch.arange(11).sin(),
        lambda x: torch.add(x, 1, out=torch.zeros(5, 11)).cos(),
        lambda x: torch.cat([x.T.roll(2, -1), x.T.clamp(-0.5, 0.5)]).abs().amax(-1, keepdim=True),
        lambda x: x.sort().values.cumsum(-1) - x.sum() / 3,
        lambda x: (
            torch.add(x, x[0], alpha=2) + F.gelu(x) + F.layer_norm(x, (11,)) + F.rms_norm(x, (11,))
        ),
        lambda x: (x * 100).to(torch.int32).to(torch.bfloat16) / 3 + (x > 0),
    ],
)
@torch.inference_mode()
def test_any_operation_replays(step):
    x = torch.randn(5, 11, generator=torch.manual_seed(0))
    replay = record(lambda: step(x))
    for _ in range(2):
        x.normal_()
        torch.testing.assert_close(replay(), step(x))


@torch.inference_mode()
def test_a_replay_skips_constants_but_draws_random_numbers_again():
    x = torch.ones(8)
    assert record(lambda: x * torch.arange(8).float().cos()).pytorch_calls == 0
    replay = record(lambda: x * torch.rand(8).cos())
    assert not replay().clone().equal(replay())


def test_an_edit_to_attention_reaches_generation_and_batching(monkeypatch):
    model = tiny()
    before, _ = ids(model)
    biased_scores(monkeypatch)
    edited, _ = ids(model, cache=False)
    assert edited != before
    assert ids(model, compile=True) == (edited, "cpu-graph")
    assert batch_ids(model) == (edited, "cpu-graph")


@pytest.mark.parametrize("edit", [False, True])
def test_an_edit_to_attention_reaches_compiled_training(monkeypatch, request, edit):
    request.addfinalizer(torch.compiler.reset)
    rewritten, swap = [], compiler.use_causal_kernel
    monkeypatch.setattr(compiler, "use_causal_kernel", lambda node: rewritten.append(swap(node)))
    without_inductor(monkeypatch)
    if edit:
        biased_scores(monkeypatch)
    plain, tokens = Loss(tiny(), torch.float32, batch_loss), random_tokens(2, 17)
    fast = speed_up(plain, tokens, "compiled")
    assert bool(rewritten) == (not edit)
    torch.testing.assert_close(fast(tokens.flip(1)), plain(tokens.flip(1)))


@pytest.mark.slow
def test_a_compiled_run_matches_a_plain_one_and_saves_plain_names(text):
    plain, fast = (train(quick_options(text, str(on), compile=on)) for on in (False, True))
    assert (plain["path"], fast["path"]) == ("plain", "compiled")
    assert fast["val_loss"] == pytest.approx(plain["val_loss"], abs=1e-3)
    assert load("True")[0].state_dict().keys() == load("False")[0].state_dict().keys()


@pytest.mark.slow
def test_training_works_with_no_compiler(text, capsys):
    with torch._inductor.config.patch({"cpp.cxx": ("/no/such/compiler",), "fx_graph_cache": False}):
        assert train(quick_options(text, "a", compile=True, n_embd=40))["path"] == "plain"
    assert "compiled is not used: No working C++ compiler" in capsys.readouterr().err


@pytest.mark.parametrize("scale", [lambda pos: int(pos.max()), lambda pos: pos.tolist()[0][0]])
def test_an_edit_that_cannot_be_recorded_runs_plainly_and_says_why(monkeypatch, capsys, scale):
    forward = model_py.Block.forward
    monkeypatch.setattr(
        model_py.Block, "forward", lambda s, x, pos, *a: forward(s, x * scale(pos + 1), pos, *a)
    )
    assert ids(tiny(), compile=True) == ids(tiny(), compile=False)
    assert "into Python" in capsys.readouterr().err


def test_a_fast_path_that_disagrees_is_dropped(monkeypatch, capsys):
    monkeypatch.setattr("kvgpt.fast.tape.record", lambda step, _: lambda: step() + 1)
    assert ids(tiny(), compile=True) == ids(tiny(), compile=False)
    assert "differ from the plain path" in capsys.readouterr().err


def test_a_fast_path_that_never_writes_the_cache_is_dropped(monkeypatch, capsys):
    def forgetful(step, narrow):
        with monkeypatch.context() as patch:
            patch.setattr(model_py.LayerCache, "write", lambda *_: None)
            return record(step, narrow)

    monkeypatch.setattr("kvgpt.fast.tape.record", forgetful)
    assert ids(tiny(), compile=True) == ids(tiny(), compile=False)
    assert "differ from the plain path" in capsys.readouterr().err


def test_a_prompt_kernel_that_disagrees_is_dropped(monkeypatch, capsys):
    def run(on):
        prompts = ["ab" * 40] * 2  # a lone short one would be read in recorded pieces
        report = generate(tiny(), Tokenizer(), prompts, max_new_tokens=3, seed=0, compile=on)
        return report.completions[0].tokens, report.path

    assert run(True) == (run(False)[0], "cpu-graph")
    monkeypatch.setattr("kvgpt.fast.cpu.launch.attend_prompt", lambda q, *_, **__: q)
    assert run(True) == run(False)
    assert "differ from the plain path" in capsys.readouterr().err


@torch.inference_mode()
def test_weights_that_bf16_holds_exactly_are_read_as_bf16_with_the_same_results():
    model, tokens = tiny(torch.bfloat16).float(), random_tokens(2, 1)
    model.head.weight[5, 5] = 0.1  # this one it does not hold
    narrow = narrow_copies(model)
    assert (len(narrow), model.head.weight.data_ptr() in narrow) == (9, False)
    torch.testing.assert_close(record(lambda: model(tokens), narrow)(), model(tokens))


@pytest.mark.parametrize("dtype", DTYPES)
@torch.inference_mode()
def test_a_long_prompt_on_the_chosen_kernels_equals_model_py_in_fp64(dtype):
    model, tokens = tiny(dtype, n_embd=192, bias="all"), random_tokens(1, 100)
    logits = read_chunk(model, model.new_cache(1, 100), tokens[0].tolist(), 0)
    assert logits.dtype == dtype
    expected = model.double()(tokens)[:, -1]
    torch.testing.assert_close(logits.double(), expected, atol=DTYPES[dtype], rtol=0)


@pytest.mark.skipif(simd.WIDE == 8, reason="the other tests already run on narrow vectors")
def test_the_kernels_on_narrow_vectors_too():
    tests = ["-m", "pytest", "-q", __file__, "-k", "any_shape or equals_the_plain_step"]
    done = process(*tests, cwd=ROOT, env={"ATEN_CPU_CAPABILITY": "avx2"})
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("edit", ["none", "reads the keys", "keeps the keys"])
@pytest.mark.parametrize("dtype", DTYPES)
@torch.inference_mode()
def test_a_prompt_reads_an_8_bit_cache_as_it_is_stored_unless_an_edit_looks(
    monkeypatch, dtype, edit
):
    model, tokens, kept, given = tiny(dtype), random_tokens(1, 70), [], []
    attend = model_py.attend

    def edited(q, k, *rest):
        kept.extend([k] * (edit == "keeps the keys"))
        return attend(q, k * 2 if edit == "reads the keys" else k, *rest)

    def kernel(q, k, *rest, **options):
        given.append(isinstance(k, Packed))
        return attend_prompt(q, k, *rest, **options)

    kernel.takes_packed = True
    monkeypatch.setattr(model_py, "attend", edited)
    plain, fast = (
        read_chunk(model, model.new_cache(1, 70, int8=True), tokens[0].tolist(), 0, how)
        for how in (None, kernel)
    )
    tolerance = max(0.01, DTYPES[dtype])
    torch.testing.assert_close(fast, plain, atol=tolerance, rtol=0)
    torch.testing.assert_close(kept[2:], kept[:2], atol=10 * tolerance, rtol=0)
    assert given == [edit != "reads the keys"] * 2


def by_hand(q, k, v, mask):
    return (q @ k.mT / 4).masked_fill(~mask, -1e9).softmax(-1) @ v


def by_flex(q, k, v, mask):
    from torch.nn.attention.flex_attention import flex_attention

    return flex_attention(q, k, v, lambda x, b, h, i, j: x.where(mask[0, 0, i, j], -1e9))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("make", [lambda: torch.jit.script(by_hand), lambda: by_flex])
@torch.inference_mode()
def test_a_prompt_survives_an_edit_that_leaves_ordinary_pytorch(monkeypatch, make, int8):
    model, tokens, edit = tiny(n_kv_head=6), random_tokens(1, 40), make()
    monkeypatch.setattr(model_py, "attend", edit)
    # Flex attention never calls the kernel, which therefore stays on trial.
    attend = Paths(model, ["cpu-graph", "plain"]).attend if edit is by_flex else attend_prompt
    found = read_chunk(model, model.new_cache(1, 40, int8=int8), tokens[0].tolist(), 0, attend)
    expected = model(tokens, 0, model.new_cache(1, 40, int8=int8))[:, -1]
    torch.testing.assert_close(found, expected)


@pytest.mark.filterwarnings("ignore")
def test_flex_attention_runs_plainly_when_it_cannot_be_recorded(monkeypatch):
    monkeypatch.setattr(model_py, "attend", by_flex)
    model, settings = tiny(n_kv_head=6), {"max_new_tokens": 4, "temperature": 0}
    runs = [generate(model, Tokenizer(), "a", compile=on, **settings) for on in (True, False)]
    assert (runs[0].path, runs[0].completions[0].tokens) == ("plain", runs[1].completions[0].tokens)


@pytest.mark.parametrize("pick", [lambda b: b[:, 0], lambda b: b[:1, 0], lambda b: b.T[:1]])
@torch.inference_mode()
def test_a_large_product_takes_any_bias(pick):
    x, w, b = (
        torch.randn(s, generator=torch.manual_seed(0)) for s in [(40, 128), (256, 128), (256, 2)]
    )
    with good_kernels(tiny()):
        found = F.linear(x, w, pick(b))
    torch.testing.assert_close(found, x @ w.T + pick(b), atol=1e-4, rtol=1e-4)


def test_the_kernels_leave_the_thread_count_alone():
    code = "import torch, kvgpt.fast.tape; print(torch.get_num_threads())"
    assert process("-c", code, env={"OMP_NUM_THREADS": "1"}).stdout.strip() == "1"


@pytest.mark.parametrize("rows", [1, 20])
@torch.inference_mode()
def test_attention_that_is_shared_among_threads(rows):
    q, k, v = (torch.randn(rows, 1, n, 64, generator=torch.manual_seed(n)) for n in (5, 999, 999))
    mask = torch.arange(999) < torch.arange(rows)[:, None, None, None] * 40 + 3
    replay = record(lambda: F.scaled_dot_product_attention(q, k, v, mask))
    mask[0, ..., :700] = True
    torch.testing.assert_close(replay(), F.scaled_dot_product_attention(q, k, v, mask))


def test_buckets_change_as_the_text_grows():
    model, runs = tiny(context=1100), []
    for on in (False, True):
        runs.append(
            generate(model, Tokenizer(), "ab" * 505, max_new_tokens=30, temperature=0, compile=on)
        )
    assert runs[0].completions[0].tokens == runs[1].completions[0].tokens
    assert runs[1].path == "cpu-graph"


def test_a_path_that_was_never_needed_is_not_reported():
    assert generate(tiny(), Tokenizer(), "a", max_new_tokens=1, compile=True).path == "plain"


def test_by_default_only_a_long_request_compiles():
    assert choose_paths(tiny(), None, 5, 0) == ["plain"]
    assert choose_paths(tiny(), None, 10**6, 0)[0] == "cpu-graph"
    assert choose_paths(tiny(), None, 5, 0, prompt=10**6)[0] == "cpu-graph"


@pytest.mark.parametrize("int8", [[], ["--int8-cache"]])
def test_eval_gives_the_same_loss_on_either_path(kvgpt, run, text, int8):
    flags = ["eval", run, "--data", text, "--device", "cpu", *int8]
    plain, fast = (kvgpt.json(*flags, flag) for flag in ("--no-compile", "--compile"))
    assert (plain["path"], fast["path"]) == ("plain", "cpu-graph")
    assert fast["loss"] == pytest.approx(plain["loss"], abs=1e-4)
