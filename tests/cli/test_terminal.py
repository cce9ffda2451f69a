"""What a person sees and types."""

import io
import json
import os
import re
import select
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import process, tiny

from kvgpt import ROOT
from kvgpt.common import console
from kvgpt.decoding.completion import Completion
from kvgpt.decoding.session import Session
from kvgpt.decoding.texts import Texts
from kvgpt.generate import decode_step, generation_loop
from kvgpt.options import Generating
from kvgpt.storage import checkpoint
from kvgpt.tokens.tokenizer import Tokenizer, train_bpe


class Keyboard(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def chat():
    bpe = train_bpe(["ab"], 257)
    template = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    checkpoint.save(Path("run"), tiny(), Tokenizer(bpe.kind, bpe.spec, bpe.eos_ids, template))
    return ["generate", "run", "--chat", "--ignore-eos", "--max-new-tokens", 6, "--seed", 0]


def test_ctrl_c_stops_a_reply_and_the_chat_goes_on(kvgpt, chat, monkeypatch):
    add, calls = Completion.add, iter(range(99))

    def interrupted(self, token):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return add(self, token)

    monkeypatch.setattr(Completion, "add", interrupted)
    monkeypatch.setattr("sys.stdin", Keyboard("one\n/help\ntwo\n"))
    code, out, err = kvgpt(*chat, "--json")
    assert (code, [len(row["token_ids"]) for row in json.loads(out)["completions"]]) == (0, [3, 6])
    assert err.index("stopped") < err.rindex("/reset") < err.index("cut by --max-new-tokens")


@pytest.mark.skipif(os.name != "posix", reason="it needs a pseudo-terminal")
@pytest.mark.parametrize("paste", ["\x1b[200~one\r\rtwo\x1b[201~\r", "one\r\rtwo\r"])
def test_a_pasted_passage_is_one_message_and_the_bar_shows_its_growth(chat, paste):
    import pty

    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "kvgpt", *map(str, chat)]
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    environment = os.environ | {"TERM": "xterm", "PYTHONPATH": str(ROOT)}
    seen = ""
    with subprocess.Popen(command, env=environment, **streams) as child:
        for wanted, typed in [(r"Ctrl-D ends[\s\S]*> ", paste), (r"reused[\s\S]*> ", "/quit\r")]:
            while not re.search(wanted, seen):
                assert select.select([ours], [], [], 60)[0], seen
                seen += os.read(ours, 9999).decode(errors="replace")
            os.write(ours, typed.encode())
        assert child.wait(60) == 0
    assert re.findall(r"read (\d+), reused", seen) == ["9"]


def test_a_chat_s_bar_zooms_in():
    model, options = tiny(context=8192), Generating(max_new_tokens=2)
    session = Session(model, Tokenizer(), options, 1, 8192, decode_step)
    reports = (Texts(session, [[7] * n], is_reply=True) for n in (60, 200, 600))
    bars = [generation_loop(session, texts).meter().count("#") for texts in reports]
    assert bars == [5, 16, 12]


def test_a_piped_prompt_is_read_as_a_file_is(run):
    command = ["-m", "kvgpt", "generate", run, "--prompt-file", "-", "--max-new-tokens", 2]
    done = process(*command, input="\ufeffthe cache\r\ngrows", encoding="utf-8")
    assert done.stdout.startswith("the cache\ngrows")
    assert "over the limit" in process(*command, input="a" * 16_000_001).stderr


def test_a_narrow_terminal_gets_whole_words_and_no_wide_table(kvgpt, run, monkeypatch):
    wide = kvgpt("size", run, "--cache-memory", "1MB")[1]
    monkeypatch.setattr(console, "_columns", lambda _: 40)
    narrow = kvgpt("size", run, "--cache-memory", "1MB")[1]
    assert max(map(len, narrow.splitlines())) <= 40 < max(map(len, wide.splitlines()))
    assert set(narrow.split()) == {word for word in wide.split() if word.strip("|-")}


def test_batch_takes_the_newest_run_when_only_requests_are_named(kvgpt):
    checkpoint.save(Path("runs/a"), tiny(), Tokenizer())
    Path("r.jsonl").write_text('{"prompt": "a", "max_new_tokens": 2, "ignore_eos": true}')
    assert kvgpt.json("batch", "r.jsonl", "--cache-memory", "1MB")["tokens"] == 2


def test_the_version_says_which_model_py_runs(kvgpt):
    assert str(ROOT / "model.py") in kvgpt("--version")[1]
