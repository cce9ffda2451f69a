"""Say what happened, keep within the machine's limits, and clean up."""

import errno
import json
import os
import sys
import time
from pathlib import Path

import pytest
import torch
from conftest import process, quick_options, tiny

from kvgpt.batch import batch
from kvgpt.common import console, files, limits, tidy
from kvgpt.common.errors import UserError
from kvgpt.data.corpus import prepare
from kvgpt.generate import generate
from kvgpt.options import Data
from kvgpt.storage import checkpoint, weights
from kvgpt.tokens.tokenizer import Tokenizer
from kvgpt.train import train

MB = 10**6


def test_the_step_in_use_is_named_when_the_best_is_not_the_last(kvgpt):
    Path("a.txt").write_text("ab" * 450 + "cd" * 50)  # what it learns makes validation worse
    flags = ["--data", "a.txt", "--steps", 20, "--save-every", 5, "--no-plot", "--out", "run"]
    _, out, err = kvgpt("train", "quick", *flags, "--json")
    best = json.loads(out)["best_step"]
    assert best < 20
    assert f"step {best}, with" in err
    assert f"using step {best}" in kvgpt("generate", "run", "--max-new-tokens", 1)[2]
    assert "using step" not in kvgpt("generate", "run/latest", "--max-new-tokens", 1)[2]


def test_batch_reports_a_cut_context_and_takes_only_the_blocks_that_it_can_use(kvgpt, run):
    rows = [{"prompt": "x" * 40, "max_new_tokens": 20}, {"prompt": "x", "max_new_tokens": 5}]
    Path("r.jsonl").write_text("\n".join(map(json.dumps, rows)))
    _, out, err = kvgpt("batch", run, "r.jsonl", "--ignore-eos", "--json")
    result = json.loads(out)
    assert [row["context_restarts"] for row in result["completions"]] == [2, 0]
    assert (result["blocks"], result["preemptions"]) == (3, 0)
    assert ("1 of 2 texts filled it" in err, "1 of 2 texts were too long" in err) == (True, True)


@pytest.fixture
def container(monkeypatch, tmp_path):
    def make(contents, own=""):
        for name, value in contents.items():
            path = tmp_path / "cgroup" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")
        (tmp_path / "own").write_text(own)
        monkeypatch.setattr(limits, "CGROUPS", tmp_path / "cgroup")
        monkeypatch.setattr(limits, "OWN_CGROUPS", tmp_path / "own")

    return make


@pytest.mark.parametrize(
    ("contents", "own"),
    [
        ({"memory.max": 1000 * MB, "memory.current": 950 * MB,
          "memory.stat": f"anon 1\ninactive_file {150 * MB}"}, "0::/"),
        ({"memory/memory.limit_in_bytes": 300 * MB, "memory/memory.usage_in_bytes": 100 * MB}, ""),
        ({"job/memory.max": 200 * MB, "job/step/memory.max": "max"}, "0::/job/step"),
        ({"memory/job/memory.limit_in_bytes": 200 * MB}, "3:cpu:/\n4:memory:/job"),
    ],
)  # fmt: skip
def test_a_container_s_memory_limit_is_kept(container, contents, own):
    container(contents, own)
    with pytest.raises(UserError, match=r"200\.0 MB free"):
        batch(tiny(), Tokenizer(), [{"prompt": "a"}], cache_memory="300MB")
    assert batch(tiny(), Tokenizer(), [{"prompt": "a"}], max_new_tokens=1)["tokens"] == 1


@pytest.mark.parametrize(
    ("contents", "cores"),
    [({"cpu.max": "150000 100000"}, 2), ({"cpu.max": "max 100000"}, 8),
     ({"cpu/cpu.cfs_quota_us": 50_000, "cpu/cpu.cfs_period_us": 100_000}, 1),
     ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100_000}, 8)],
)  # fmt: skip
def test_a_container_s_cpu_quota_limits_the_threads(container, monkeypatch, contents, cores):
    container(contents)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(tidy, "_cores", limits.usable_cores)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    before, inside = torch.get_num_threads(), set()
    generate(
        tiny(), Tokenizer(), "a", lambda *_: inside.add(torch.get_num_threads()), max_new_tokens=1
    )
    assert (limits.usable_cores(), inside, torch.get_num_threads()) == (
        cores,
        {min(cores, before)},
        before,
    )


def test_a_home_that_cannot_be_written_stops_nothing(text, monkeypatch):
    monkeypatch.delenv("KVGPT_CACHE")
    env = {"HOME": str(text), "XDG_CACHE_HOME": "", "TMPDIR": str(Path.cwd())}  # a file is no home
    flags = ["--data", text, "--steps", 2, "--no-plot", "--out", "run"]
    for command in (["train", "quick", *flags], ["generate", "run", "--max-new-tokens", 2]):
        done = process("-m", "kvgpt", *command, env=env)
        assert done.returncode == 0, done.stderr
    assert not list(Path().glob("kvgpt-*"))


@pytest.mark.parametrize("command", [["export"], ["convert", "--n-kv-head", 1, "--method", "mean"]])
def test_a_full_disk_is_explained_and_the_command_can_be_run_again(kvgpt, monkeypatch, command):
    checkpoint.save(Path("run"), tiny(mlp="swiglu"), Tokenizer())
    line = [command[0], "run", *command[1:], "--out", "out"]

    def full(*_):
        raise weights.SafetensorError(os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(weights, "save_file", full)
        assert "free some disk space" in kvgpt.refuses(*line)
    assert [path.name for path in Path().iterdir()] == ["run"]
    assert kvgpt(*line)[0] == 0


def test_a_write_removes_what_a_killed_one_left_and_spares_a_live_one():
    code = "from kvgpt.common.files import *\nwith atomic(Path('a')) as x:\n x.touch(); os._exit(9)"
    assert process("-c", code).returncode == 9
    assert list(Path().glob(".partial-*/a"))
    with files.atomic(Path("b")) as live:
        live.touch()
        files.write_json(Path("c"), 1)
    assert sorted(path.name for path in Path().iterdir()) == ["b", "c"]


def test_a_new_run_removes_one_of_ours_that_was_killed_before_saving(text):
    dead, named, live = (
        Path("runs", x) for x in ("20270101-000000-ab12", "mine", "20270101-000000-cd34")
    )
    for folder in (dead, named):
        folder.mkdir(parents=True)
        (folder / files.UNSAVED).touch()
    with checkpoint.claim(live, resume=False):
        dead.mkdir(exist_ok=True)
        (dead / files.UNSAVED).touch()
        train(quick_options(text, None, steps=1))
        assert [folder.exists() for folder in (dead, named, live)] == [False, True, True]


def test_the_token_cache_drops_the_longest_unused(monkeypatch, tmp_path):
    monkeypatch.setenv("KVGPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("KVGPT_CACHE_LIMIT", "50KB")
    for name, size in [("a", 10_000), ("b", 10_001), ("a", 0), ("c", 10_002)]:
        if size:
            Path(name).write_text("x" * size)
        prepare(Data(data=name), Tokenizer())
        time.sleep(0.02)
    kept = sorted(path.stat().st_size // 2 - 1 for path in tmp_path.glob("cache/tokens/*/tokens"))
    assert kept == [10_000, 10_002]
    Path("large").write_text("x" * 90_000)
    assert len(prepare(Data(data="large"), Tokenizer()).tokens) == 90_001


def test_trimming_leaves_other_people_s_files_alone(monkeypatch, tmp_path, text):
    monkeypatch.setenv("KVGPT_CACHE", str(tmp_path))
    monkeypatch.setenv("KVGPT_CACHE_LIMIT", "1KB")
    theirs = [Path(name) for name in ("downloads/a.tar", "downloads/thesis/a.tex", "tokens/a")]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("x" * 5000)
    prepare(Data(data=str(text)), Tokenizer())
    assert all(path.exists() for path in theirs)


def test_a_note_never_lands_inside_streamed_text(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr", sys.stdout)
    with console.LiveText() as live:
        console.note("before")
        live.write("the ca")
        console.note("during")
        live.write("che")
    assert capsys.readouterr().out == "before\nthe cache\nduring\n"


def test_the_notice_about_compiling_comes_before_the_text(kvgpt, run, monkeypatch, tmp_path):
    monkeypatch.setenv("KVGPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("sys.stderr", sys.stdout)
    _, out, _ = kvgpt("generate", run, "--prompt", "the", "--compile", "--max-new-tokens", 4)
    assert out.startswith("compiling the CPU kernels, once for this machine\nthe")


def test_training_ends_with_no_leak_warnings(text):
    pytest.importorskip("triton")
    flags = [
        "--data",
        text,
        "--steps",
        1,
        "--no-plot",
        "--val-tokens",
        64,
        "--set",
        "vocab_size=20000",
    ]
    done = process("-m", "kvgpt", "train", "quick", *flags)  # a large vocabulary imports Triton
    assert (done.returncode, "leaked" in done.stderr) == (0, False), done.stderr
