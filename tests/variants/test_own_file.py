"""A variant from a user's own file or notebook cell, and a variant's own settings."""

import json
import linecache
import sys
from pathlib import Path

import pytest
import torch
from conftest import tiny

from kvgpt.generate import generate
from kvgpt.lab.check import check
from kvgpt.load import load
from kvgpt.model import VARIANTS, GroupedAttention
from kvgpt.options import CheckOptions
from kvgpt.storage import checkpoint
from kvgpt.tokens.tokenizer import Tokenizer
from kvgpt.variants.registry import source

MINE = """
from pathlib import Path
from kvgpt.model import VARIANTS, GroupedAttention

Path("it ran").touch()

class Louder(GroupedAttention):
    def __init__(self, config, layer, gain: float = 2):
        super().__init__(config, layer)
        self.gain = gain

    def forward(self, x, pos, rope, cache):
        return self.gain * super().forward(x, pos, rope, cache)

VARIANTS["louder"] = Louder
"""
SMALL = ["--n-layer", 1, "--n-embd", 32, "--context", 32]


@pytest.fixture(autouse=True)
def _forgetting(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    VARIANTS.pop("louder", None)


def test_every_command_takes_the_file_and_no_run_finds_it_by_itself(kvgpt, text):
    Path("mine.py").write_text("\ufeff" + MINE.replace("\n", "\r\n"), encoding="utf-8", newline="")
    Path("r.jsonl").write_text('{"prompt": "a", "max_new_tokens": 2}')
    own = ["--variant-file", "mine.py"]
    train = ["train", "quick", *SMALL, "--data", text, "--steps", 2, "--no-plot", "--out", "run"]
    kvgpt.json(*train, "--attention", "louder", "--set", "gain=0.5", *own)
    Path("it ran").unlink()
    Path("run/mine.py").write_text(MINE)
    commands = [
        ["generate", "run", "--max-new-tokens", 2],
        ["eval", "run", "--data", text, "--max-tokens", 100],
        ["batch", "run", "r.jsonl"],
        ["train", "--out", "run", "--resume", "--steps", 3],
        ["bench", "run", "--contexts", 8, "--new-tokens", 2, "--batches", 1, "--no-compile"],
    ]
    for command in commands:
        VARIANTS.pop("louder")
        message = kvgpt.refuses(*command)
        assert "'louder'" in message
        assert "--variant-file" in message
        assert kvgpt.json("size", "run")["kind"] == "louder"  # this needs no code
        assert not Path("it ran").exists()
        kvgpt.json(*command, "--variant-file=mine.py")
        Path("it ran").unlink()
    assert load("run")[0].blocks[0].attn.gain == 0.5
    assert "mine.py" not in Path("run/checkpoint.json").read_text()


@pytest.mark.parametrize(
    ("code", "said"),
    [
        (None, "No such file"),
        ("x = 1", "adds no variant"),
        ("x = 1\ny = (", "line 2"),
        ("x = 1\nimport no_such_thing", "mine.py line 2: ModuleNotFoundError"),
        ("from kvgpt.model import VARIANTS\nVARIANTS['louder'] = int", "must be a subclass"),
    ],
)
def test_a_bad_file_is_explained(kvgpt, code, said):
    if code:
        Path("mine.py").write_text(code)
    assert said in kvgpt.refuses("check", "--attention", "louder", "--variant-file", "mine.py")


def test_a_config_file_cannot_name_code_to_run(kvgpt):
    Path("mine.py").write_text(MINE)
    Path("c.toml").write_text('variant_file = "mine.py"')
    assert "no setting" in kvgpt.refuses("train", "c.toml")
    assert not Path("it ran").exists()


def test_a_notebook_cell_is_checked_and_its_mistake_is_found(monkeypatch):
    cell = MINE.replace("self.gain *", "self.gian *")
    monkeypatch.setitem(linecache.cache, "<cell 3>", (0, None, cell.splitlines(True), "<cell 3>"))
    exec(compile(cell, "<cell 3>", "exec"), {"__name__": "no_module"})
    results = check(CheckOptions(attention="louder", window=0, device="cpu"))["results"]
    cause = next(row["cause"] for row in results if row["problem"])
    assert cause.startswith("<cell 3> line 13: return self.gian")
    assert cell in source(VARIANTS["louder"])  # so that `compare` starts afresh after an edit


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--attention", "softcap", "--set", "caps=3"], "did you mean cap?"),
        (["--attention", "softcap", "--set", "cap=high"], "cap cannot be 'high'"),
        (["--attention", "softcap", "--set", "cap=0"], "cap must be above 0"),
        (["--attention", "sinks", "--set", "sinks=2.5"], "sinks cannot be 2.5"),
        (["--set", "cap=3"], "no setting 'cap' for grouped"),
        (["--attention", "shared", "--window", 4, "--set", "full_layers=[1]"], "list both"),
    ],
)
def test_a_variant_s_settings_are_checked(kvgpt, text, flags, said):
    assert said in kvgpt.refuses("train", "quick", "--data", text, *flags)


def test_a_variant_s_settings_are_saved_with_it():
    model = tiny(attention="sinks", window=3, variant={"sinks": 7})
    checkpoint.save(Path("run"), model, Tokenizer())
    assert json.loads(Path("run/checkpoint.json").read_text())["model"]["variant"] == {"sinks": 7}
    assert load("run")[0].blocks[0].attn.window == 10


@pytest.mark.parametrize("name", ["infini", "strided"])
def test_an_idea_that_the_seam_was_not_made_for_is_one_class(kvgpt, name, monkeypatch):
    monkeypatch.setitem(VARIANTS, name, None)  # so that it is forgotten afterwards
    file = Path(__file__).with_name("from_papers") / f"{name}.py"
    assert file.read_text().count("\nclass ") == 1
    assert kvgpt.json("check", "--variant-file", file, "--attention", name, "--window", 0)["ok"]


def test_a_variant_s_whole_numbers_and_booleans_load_as_they_were(monkeypatch):
    class Shuffled(GroupedAttention):
        def __init__(self, config, layer):
            super().__init__(config, layer)
            self.register_buffer("order", torch.arange(config.n_head).flip(0))
            self.register_buffer("count", torch.tensor(1001))
            self.register_buffer("muted", torch.arange(config.n_head) == 0)

        def join_heads(self, y):
            return super().join_heads(y[:, self.order].masked_fill(self.muted[:, None, None], 0))

    monkeypatch.setitem(VARIANTS, "shuffled", Shuffled)
    checkpoint.save(Path("run"), tiny(attention="shuffled"), Tokenizer())
    for int8 in (False, True):
        model, tokenizer = load("run", "cpu", "bfloat16", int8_weights=int8)
        assert model.blocks[0].attn.count.item() == 1001
        assert generate(model, tokenizer, "a", max_new_tokens=2, ignore_eos=True).decode_tokens == 1
