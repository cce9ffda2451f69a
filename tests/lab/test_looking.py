"""look, curves, score, the demo, and how it all appears in a notebook."""

import re
import time
from pathlib import Path

import pytest
import torch
from conftest import quick_options, tiny
from edits import VARIANT_SHAPES

from kvgpt import ROOT
from kvgpt.common.display import Shown
from kvgpt.generate import generate
from kvgpt.lab.look import look
from kvgpt.tokens.tokenizer import Tokenizer
from kvgpt.train import train

BYTES, PROMPT = Tokenizer(), "costs $1 and $2, <b>é"


def held(result):
    return [group["held"] for group in result["groups"]]


def test_heads_are_grouped_by_the_kv_head_that_they_read():
    model = tiny()
    result = look(model, BYTES, PROMPT, layers=[1])
    heads = [head for group in result["groups"] for head in group["heads"]]
    assert [(x["name"], len(x["heads"])) for x in result["groups"]] == [
        ("KV head 0", 3),
        ("KV head 1", 3),
    ]
    weights = model.attention_weights(torch.tensor([BYTES.encode(PROMPT)]))[1][0, :, -1]
    torch.testing.assert_close(torch.tensor([x["last_token_weights"] for x in heads]), weights)
    assert Path(result["plot"]).exists()


def test_it_shows_which_tokens_are_held():
    assert held(look(tiny(window=3), BYTES, PROMPT)) == [[19, 20, 21]] * 2
    sinks = tiny(attention="sinks", window=2, variant={"sinks": 2})
    assert held(look(sinks, BYTES, PROMPT)) == [[0, 1, 20, 21]] * 2
    one, other = held(look(tiny(), BYTES, PROMPT * 2, keep=0.5, evict="keys"))
    assert one != other
    assert one[:4] == other[:4] == [0, 1, 2, 3]


@pytest.mark.parametrize("shape", [*VARIANT_SHAPES, {"attention": "latent"}], ids=str)
def test_every_layer_of_every_variant_can_be_drawn(shape):
    model = tiny(**shape)
    layers = list(range(model.config.n_layer))
    groups = look(model, BYTES, "abcdef", layers=layers)["groups"]
    assert sorted({group["layer"] for group in groups}) == layers
    sums = [sum(head["last_token_weights"]) for group in groups for head in group["heads"]]
    assert sums == pytest.approx([1] * len(sums), abs=1e-4)


def test_look_refuses_what_it_cannot_draw(kvgpt, run):
    assert "up to 32" in kvgpt.refuses("look", run)
    assert "counts from 0" in kvgpt.refuses("look", run, "--prompt", "a", "--layers", 2)


def test_curves_overlay_runs_and_say_when_their_units_differ(kvgpt, run, text):
    train(quick_options(text, "bpe", tokenizer="bpe:300", n_kv_head=1))
    result = kvgpt.json("curves", run, "bpe")
    assert [x["cache_bytes_per_token"] for x in result["runs"]] == [128, 64]
    assert result["runs"][0]["validations"][-1][0] == 80 * 8 * 32
    assert "bits per byte" in result["notes"][0]
    assert "not a run's folder" in kvgpt.refuses("curves", "nowhere")


def test_score_gives_what_eval_does_for_each_setting(kvgpt, run, text):
    usual = [run, "--data", text, "--max-tokens", 200]
    rows = kvgpt.json("score", *usual, "--settings", "whole", "int8:window=4", "keep=0.5")["rows"]
    flags = [[], ["--int8-cache", "--window", 4], ["--keep", 0.5]]
    assert [row["loss"] for row in rows] == [kvgpt.json("eval", *usual, *x)["loss"] for x in flags]
    message = kvgpt.refuses("score", *usual, "--settings", "whole", "windw=4")
    assert ("did you mean window" in message, "scoring" in message) == (True, False)


def test_pacing_is_left_out_of_the_rates(monkeypatch):
    now, clock = [0.0], time.monotonic
    monkeypatch.setattr(time, "sleep", lambda seconds: now.append(now.pop() + seconds))
    monkeypatch.setattr(time, "monotonic", lambda: clock() + now[0])
    monkeypatch.setattr("kvgpt.decoding.texts.clock", lambda _: time.monotonic())
    report = generate(tiny(), BYTES, ["a", "b"], max_new_tokens=9, pace=0.1, ignore_eos=True)
    assert now[0] == pytest.approx(90, abs=5)
    assert report.decode_seconds + report.prefill_seconds < 5


def test_the_demo_never_restarts_its_context(kvgpt, monkeypatch):
    monkeypatch.setattr("kvgpt.cli.demo.CONTEXT", 64)
    result = kvgpt.json("demo", "--steps", 2, "--tokens", 9999, "--pace", 1e6)
    generated = result["generated"]
    assert generated["context_restarts"] == 0
    assert generated["cache_bytes_used"] == 255 * generated["cache_bytes_per_token"]
    assert [row["kind"] for row in result["rows"]] == ["MHA", "GQA", "MQA"]
    assert len({row["path"] for row in result["rows"]}) == 1


def test_a_report_displays_briefly_and_its_text_stays_text():
    report = generate(tiny(), BYTES, "a", max_new_tokens=100, num_samples=20, ignore_eos=True)
    report.completions[0]._released = ["<script>alert(1)</script>"]
    assert len(repr(report)) < 200
    for page in (report._repr_html_(), Shown({}, "<script>")._repr_html_()):
        assert ("<script>" not in page, "&lt;script&gt;" in page) == (True, True)
        assert len(page) < 8000


def test_the_notebook_runs(tmp_path, monkeypatch):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    book = nbformat.read(ROOT / "docs" / "tour.ipynb", as_version=4)
    for cell in book.cells:
        for long, short in [("STEPS = 450", "STEPS = 5"), ("1024, 4096", "256"), ("=20,", "=100,")]:
            cell.source = cell.source.replace(long, short)
    nbclient.NotebookClient(book, resources={"metadata": {"path": str(tmp_path)}}).execute()
    outputs = [output for cell in book.cells for output in cell.get("outputs", [])]
    pages = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
    assert pages.count("<img") == 4
    assert re.search(r"120 tokens \| cache \[#+\]", pages)  # the live meter's last state
    assert "ok    tied" in pages
    assert max(len(output.get("data", {}).get("text/plain", "")) for output in outputs) < 3000
