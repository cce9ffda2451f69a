"""However attention and the cache are written, the kernels stay, or the report says they left."""

import inspect
import textwrap

import pytest
from conftest import tiny

from kvgpt import model as model_py
from kvgpt.batch import batch
from kvgpt.generate import generate
from kvgpt.tokens.tokenizer import Tokenizer

CALL = "F.scaled_dot_product_attention(q, k, v, mask, scale=scale)"
READ = "read_stream(stored[i], scales=stored[count + i])"
SETTINGS = {"max_new_tokens": 6, "temperature": 0, "ignore_eos": True, "int8_cache": True}
KEPT, COPIED, LOST = (2, 2), (2, 0), (0, 0)  # layers with the kernel, and of those, with no copy
SPELLINGS = [
    (CALL, CALL.replace("mask", "attn_mask=mask"), KEPT),
    (CALL, CALL.replace("q, k, v, mask", "query=q, key=k, value=v, attn_mask=mask"), KEPT),
    (CALL, CALL.replace("mask", "mask, 0.0, False"), KEPT),
    (CALL, CALL.replace("scale=scale", "scale=scale, enable_gqa=True"), KEPT),
    (CALL, CALL.replace("F.", "torch.nn.functional."), KEPT),
    (CALL, CALL.replace("k, v", "k.contiguous(), v.to(q.dtype)"), KEPT),
    (CALL, CALL.replace("mask", "torch.where(mask, 0.0, -torch.inf)"), KEPT),
    (CALL, "F.scaled_dot_product_attention(q * D**-0.5, k, v, mask, scale=1.0)", KEPT),
    (READ, "read_stream(stored[i], stored[count + i])", KEPT),
    (READ, "stored[count + i] * stored[i]", COPIED),
    (CALL, CALL.replace("k, v", "k * 1, v"), COPIED),
    (CALL, "attend_by_steps(q, k, v, mask, scale)[0]", LOST),
]


def respell(monkeypatch, old, new):
    owner, name = (model_py, "attend") if old == CALL else (model_py.Int8Cache, "update")
    source, defined = textwrap.dedent(inspect.getsource(getattr(owner, name))), {}
    assert source.count(old) == 1
    exec(source.replace(old, new), vars(model_py), defined)
    monkeypatch.setattr(owner, name, defined[name])


@pytest.mark.parametrize(("old", "new", "expected"), SPELLINGS)
def test_a_respelling_keeps_the_kernels_or_is_reported(monkeypatch, old, new, expected):
    model = tiny()
    stock = generate(model, Tokenizer(), "hello", compile=False, **SETTINGS).completions[0]
    respell(monkeypatch, old, new)
    report = generate(model, Tokenizer(), "hello", compile=True, **SETTINGS)
    requests = [{"prompt": "hello"}]
    served = batch(model, Tokenizer(), requests, compile=True, cache_memory="1MB", **SETTINGS)

    for result in (report.as_json(), served):
        assert result["path"] == "cpu-graph"
        assert result["completions"][0]["text"] == stock.text
        assert (result["kernel_layers"], result["layers_read_in_place"]) == expected
    assert f"the attention kernel in {expected[0]} of 2 layers" in str(report)
    assert ("on a copy of the cache" in str(report)) == (expected == COPIED)


def test_no_compile_uses_no_attention_kernel_of_ours(monkeypatch):
    calls = []
    monkeypatch.setattr("kvgpt.fast.cpu.launch.attend_prompt", lambda *_, **__: calls.append(1))
    monkeypatch.setattr("kvgpt.fast.tape.record", lambda *_: calls.append(2))
    model, prompt = tiny(), "ab" * 50
    generate(model, Tokenizer(), prompt, compile=False, **SETTINGS)
    batch(model, Tokenizer(), [{"prompt": prompt}], compile=False, cache_memory="1MB", **SETTINGS)
    assert calls == []
    generate(model, Tokenizer(), prompt, compile=True, **SETTINGS)
    assert calls
