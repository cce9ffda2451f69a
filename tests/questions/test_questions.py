"""Questions with known answers, planted facts, changes at load, and the picture of them all."""

import csv
import io
import json
import random
from pathlib import Path

import pytest
import torch
from conftest import random_tokens, tiny

from kvgpt.common.errors import UserError
from kvgpt.generate import generate
from kvgpt.load import load
from kvgpt.questions import ask, asking, retrieval
from kvgpt.questions.asking import _is_right
from kvgpt.questions.planting import DEPTHS, planted
from kvgpt.questions.rows import parse_questions, read_questions
from kvgpt.storage import checkpoint
from kvgpt.tokens.tokenizer import Tokenizer

BYTES = Tokenizer()
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"


@pytest.mark.parametrize("flags", [{}, {"int8_cache": True}, {"int4_cache": True}])
def test_replies_are_generate_s_and_each_context_is_read_once(flags, monkeypatch):
    model, read = tiny(context=256), []
    contexts = ["first, " * 12 + "end.", "", "second " * 9 + "end."]
    rows = [
        {"context": context, "prompt": f" question {i}", "answer": "unsaid"}
        for i in range(10)
        for context in contexts
    ]
    features = type(model).features

    def counted(self, tokens, *rest):
        read.extend([tokens.shape[1]] * (tokens.shape[1] > 48 and len(tokens) == 1))
        return features(self, tokens, *rest)

    monkeypatch.setattr(type(model), "features", counted)
    result = ask(model, BYTES, rows, max_new_tokens=5, **flags)
    assert read == [88, 67]
    for row, found in zip(rows, result["results"], strict=True):
        text = row["context"] + row["prompt"]
        alone = generate(model, BYTES, text, max_new_tokens=5, temperature=0, **flags)
        assert found["reply"] == alone.completions[0].text
        assert found["cache_bytes_used"] == alone.cache_bytes_used
    assert (result["accuracy"], len(result["misses"])) == (0, 30)


def test_a_reply_that_contains_an_answer_is_right(kvgpt, run):
    said = generate(*load(run, dtype="float32"), "the", max_new_tokens=9, temperature=0)
    word = said.completions[0].text.split()[0]
    rows = [{"prompt": "the", "answer": x} for x in (word.upper(), ["zzz", word], "zzz", 7)]
    Path("q.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = kvgpt.json("eval", run, "--questions", "q.jsonl")
    assert (result["accuracy"], [x["name"] for x in result["misses"]]) == (
        0.5,
        ["q.jsonl line 3", "q.jsonl line 4"],
    )
    assert "15.0% to 85.0%" in kvgpt("eval", run, "--questions", "q.jsonl")[1]


def test_the_interval_is_wilson_s():
    assert asking.interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert asking.interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


def test_the_context_is_cut_before_the_question_is_seen():
    model, context = tiny(context=512), BYTES.decode(random_tokens(300, vocab=90).add(33).tolist())
    rows = [{"context": context, "prompt": "?" * n, "answer": "unsaid"} for n in (1, 60)]
    short, long = ask(model, BYTES, rows, keep=0.25, max_new_tokens=1)["results"]
    assert long["cache_bytes_used"] - short["cache_bytes_used"] == 59 * 256
    assert short["cache_bytes_used"] / short["cache_bytes_uncut"] == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("flags", [{"bound": 64}, {"bound": 64, "keep": 0.5}, {"keep": 0.5}])
def test_no_row_changes_another_s_reply(flags):
    model, text = tiny(context=256), BYTES.decode(random_tokens(200, vocab=90).add(33).tolist())
    sizes = [(30, 5), (55, 3), (100, 9), (4, 90), (0, 70)]
    rows = [{"context": text[:a], "prompt": text[-b:], "answer": "unsaid"} for a, b in sizes]

    def replies(rows):
        results = ask(model, BYTES, rows, max_new_tokens=12, **flags)["results"]
        return [result["reply"] for result in results]

    assert replies(rows) == [reply for row in rows for reply in replies([row])]


def test_a_reply_ends_at_the_context_s_end_and_drops_none_of_it():
    (found,) = ask(tiny(), BYTES, [{"prompt": "x" * 120, "answer": "no"}], ignore_eos=True)[
        "results"
    ]
    assert found["cache_bytes_used"] == 128 * 256


def test_answers_are_read_as_they_are_written():
    Path("q.jsonl").write_text('{"prompt": "a", "answer": [1.50, 1e3, 7]}')
    Path("q.csv").write_text('prompt,answer\na,"[""1.50"", ""1e3"", 7]"')
    for name in ("q.jsonl", "q.csv"):
        assert read_questions(Path(name))[0].answers == ("1.50", "1e3", "7")
    Path("q.csv").write_text("prompt,answer,Answer\na,b,c")
    with pytest.raises(UserError, match="two columns"):
        read_questions(Path("q.csv"))


TABLE = [["context", "prompt", "answer"], ['He said, "007".\nThen left', "He said", "007"]]
TABLE += [["", "NA; or é", "NA"]]


def saved(separator=",", header=str, before="", after=""):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([map(header, TABLE[0]), *TABLE[1:]])
    return before + text.getvalue() + after


RECORDS = [dict(zip(TABLE[0], row, strict=True)) for row in TABLE[1:]]
FILES = {
    "plain.csv": saved(),
    "excel.CSV": saved(";", str.title, "\ufeffMy questions\r\n\r\n", ";;\r\n"),
    "tabs.tsv": saved("\t", " {} ".format),
    "lines.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS)),
    "array.json": json.dumps(RECORDS, indent=2),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_it_is_really_saved(name):
    Path(name).write_bytes(FILES[name].encode())
    found = [[x.context, x.prompt, *x.answers] for x in read_questions(Path(name))]
    assert found == TABLE[1:]


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ("{", "not valid JSON"),
        ('{"prompt": "a"}', '"answer"'),
        ('{"prompt": "a", "answer": " "}', '"answer"'),
        ('{"prompt": "a", "answer": true}', '"answer"'),
        ('{"answer": "a"}', '"prompt" or "messages"'),
        ('{"prompt": 3, "answer": "a"}', "must be text"),
        ('{"messages": [{"role": "user"}], "answer": "a"}', '"messages" must be'),
        (json.dumps({"prompt": "a" * 31, "answer": "ab"}), "takes 33 tokens"),
        ('{"passage": "b", "prompt": "a", "answer": "a"}', 'name it "context"'),
        ('{"prompt": "a", "answer": NaN}', '"answer"'),
    ],
)
def test_a_malformed_row_is_refused_by_its_line(kvgpt, run, row, said):
    Path("q.jsonl").write_text('{"prompt": "a", "answer": "b"}\n' + row)
    message = kvgpt.refuses("eval", run, "--questions", "q.jsonl")
    assert "q.jsonl line 2" in message
    assert said in message


def test_flags_for_another_job_are_refused(kvgpt, run, text):
    assert "no effect" in kvgpt.refuses("eval", run, "--questions", "q.csv", "--data", text)
    assert "no effect" in kvgpt.refuses("eval", run, "--data", text, "--lengths", 10)
    assert "lower --lengths" in kvgpt.refuses("eval", run, "--retrieval", "--lengths", 999)


def test_facts_are_planted_at_their_depths():
    filler = BYTES.encode("Some words go here. " * 500)
    questions = planted(BYTES, filler, 5000, random.Random(0))
    for depth, question in zip(DEPTHS, questions, strict=True):
        fact, text = f"{question.prompt.strip()} {question.answers[0]}.", question.context
        assert (len(text), text.count(fact)) == (5000, 1)
        assert text.index(fact) / 5000 == pytest.approx(depth, abs=0.03)


@pytest.mark.hub
def test_smollm2_keeps_its_facts_in_a_quarter_and_loses_them_to_a_window():
    model, tokenizer = load(SMOLLM2)
    cut, recent = (
        retrieval(model, tokenizer, [400], 1, keep=0.25, evict=x) for x in ("reread", "recent")
    )
    assert cut["right"] >= 5
    assert recent["by_length_and_depth"][0][:4] == [0] * 4


@pytest.mark.hub
def test_messages_go_through_the_chat_template():
    question = [{"role": "user", "content": "What is the name of my cat?"}]
    row = {
        "context": "My cat is called Bartholomew.",
        "messages": question,
        "answer": "bartholomew",
    }
    assert ask(*load(f"{SMOLLM2}-Instruct"), [row])["accuracy"] == 1


def test_a_trained_model_is_changed_at_load(kvgpt, text):
    checkpoint.save(Path("run"), tiny(), BYTES)
    changed, tokens = (
        load("run", dtype="float32", attention="sinks", window=5)[0],
        random_tokens(1, 30),
    )
    torch.testing.assert_close(changed(tokens), tiny(attention="sinks", window=5)(tokens))

    flags = ["--attention", "sinks", "--window", 5, "--set", "sinks=2", "--dtype", "float32"]
    Path("r.jsonl").write_text('{"prompt": "a"}')
    for command in (["generate", "run"], ["batch", "run", "r.jsonl"]):
        assert kvgpt.json(*command, *flags)["cache_growth"]["windows"] == 7 * 256
    scored = kvgpt.json(
        "eval", "run", "--data", text, "--max-tokens", 600, "--context", 300, *flags
    )
    assert scored["cache_bytes_used"] == 7 * 256
    tuned = kvgpt.json("train", "--init", "run", "--data", text, "--steps", 1, "--no-plot", *flags)
    assert load(tuned["out"])[0].config.variant == {"sinks": 2}


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--attention", "latent"], "do not fit attention=latent"),
        (["--set", "n_kv_head=1"], "kvgpt convert"),
        (["--set", "n_layer=1"], "do not fit"),
        (["--set", "windw=3"], "did you mean window"),
    ],
)
def test_a_change_that_the_weights_do_not_fit_is_refused(kvgpt, run, flags, said):
    assert said in kvgpt.refuses("generate", run, *flags)


def test_shrink_sets_every_way_side_by_side(kvgpt):
    checkpoint.save(Path("run"), tiny(context=512, head_dim=16), BYTES)
    result = kvgpt.json("shrink", "run", "--texts", 1, "--shares", 0.25, "--dtype", "float32")
    whole = result["rows"][0]["cache_bytes_used"]
    held = {row["family"]: row["cache_bytes_used"] / whole for row in result["rows"]}
    assert (len(held), result["skipped"]) == (11, {})
    assert held["convert"] == 0.5
    assert [held[x] for x in ("window", "sinks")] == pytest.approx([0.24] * 2, abs=0.02)
    assert Path(result["plot"]).exists()


@pytest.mark.parametrize(
    ("answer", "right"),
    [("cafe\u0301 noir", True), ("CAFÉ\u00a0NOIR", True), ("cafe noir", False)],
)
def test_an_answer_that_looks_the_same_is_right(answer, right):
    (question,) = parse_questions([("a row", {"prompt": "It is", "answer": answer})])
    assert _is_right(question, "un café noir") == right


@pytest.mark.parametrize(("answer", "reply"), [("102", "10²"), ("31", "3½"), ("x2", "x₂")])
def test_a_raised_or_lowered_digit_is_not_that_digit(answer, reply):
    (question,) = parse_questions([("a row", {"prompt": "It is", "answer": answer})])
    assert not _is_right(question, reply)
