"""Each page's `sh` and `python` blocks run, in order, with the long jobs made short."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from conftest import process

from kvgpt import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXPERIMENT = ["--config", "short.toml", "--steps", "20", "--seeds", "1", "--max-tokens", "4000"]
SHORTER = {
    "train": ["--steps", "50", "--val-tokens", "500", "--no-plot"],
    "bench": ["--n-layer", "1", "--n-embd", "64", "--contexts", "32", "--new-tokens", "2"],
    "compare": [*EXPERIMENT, "--recall-steps", "2", "--no-compile", "--no-tune"],
    "paper": EXPERIMENT,
    "convert": ["--calibration-tokens", "1024"],
    "rush": ["--chats", "1"],
    "generate": ["--pace", "1000000"],
    "demo": ["--steps", "2", "--tokens", "2"],
}


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def commands(page):
    lines = (line for kind, code in blocks(page) if kind == "sh" for line in code.splitlines())
    return [shlex.split(line, comments=True) for line in lines]


def shortened(words):
    return words[1:] + SHORTER.get(words[1], [])[2 * ("--budget" in words) :]


@pytest.fixture
def files(text):
    shutil.copy(text, "my.txt")
    Path("short.toml").write_text("batch_size = 2\n[model]\nn_layer = 1\nn_embd = 32\ncontext = 32")


@pytest.mark.parametrize(
    "page", [p for p in PAGES if commands(p) and p.stem != "new-variant"], ids=lambda p: p.stem
)
def test_a_page_s_commands_run(page, kvgpt, files):
    for kind, code in blocks(page):
        if kind == "jsonl":
            Path("requests.jsonl").write_text(code)
        if kind == "python" and "kvgpt" not in code:  # it makes the commands' data
            exec(code, {})
    for words in commands(page):
        if words[0] == "kvgpt":
            code, _, err = kvgpt(*shortened(words))
            assert code == 0, err
        elif words[0] == "make":
            assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
    for kind, code in blocks(page):
        if kind == "python":
            exec(code, {})


def test_the_tutorial_s_variant_works_with_no_edit_outside_model_py(edited_copy, files):
    page, table = ROOT / "docs" / "new-variant.md", "VARIANTS: dict[str, type[Attention]] = {\n"
    code = dict(blocks(page))
    folder = edited_copy((table, f"{code['python']}\n\n{table}{code['py']}"))
    shutil.copy("short.toml", folder)
    output = ""
    for words in commands(page):
        done = process("-m", "kvgpt", *shortened(words), cwd=folder)
        assert done.returncode == 0, done.stdout + done.stderr
        output += done.stdout + done.stderr
    promised = re.search(r"`(1 \(tied.*?)`", page.read_text(), re.S)[1].replace("\n", " ")
    assert promised in output
    assert "is not used" not in output  # no fast path was given up
    assert len(code["python"].splitlines()) <= 40


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
