import errno
import json
import shutil
from pathlib import Path

import pytest
import torch
from conftest import process, quick_options, tiny

from kvgpt.common.errors import UserError
from kvgpt.generate import generate
from kvgpt.load import load
from kvgpt.storage import checkpoint
from kvgpt.storage.manifest import FORMAT_VERSION, read_manifest
from kvgpt.tokens.tokenizer import Tokenizer
from kvgpt.train import train

STORED = Path(__file__).parents[1] / "data"


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_checkpoint_of_each_format_opens_whole(kvgpt, version):
    run, data = STORED / f"format-{version}", STORED / "format-1.txt"
    expected = json.loads(run.with_suffix(".json").read_text())
    assert read_manifest(run).format_version == version
    report = generate(*load(run, "cpu", "float32"), "the ", max_new_tokens=24, temperature=0)
    assert report.completions[0].token_ids == expected["token_ids"]
    assert kvgpt.json("size", run, "--dtype", "float32")["bytes_per_token"] == 64
    shutil.copytree(run, "again")
    resumed = kvgpt.json("train", "--out", "again", "--resume", "--data", data, "--steps", 61)
    assert resumed["val_loss"] == pytest.approx(expected["val_loss"], abs=0.05)
    assert load("again")[1] == load(run)[1]


def test_the_latest_and_the_best_are_kept_and_no_others():
    folder, model = Path("run"), tiny()
    for step, loss in enumerate([3.0, 1.0, 2.0, 2.5], 1):
        model.norm.weight.data.fill_(step)
        checkpoint.save(folder, model, Tokenizer(), step, loss, {"x": torch.ones(1)})
    assert [
        int(load(name)[0].norm.weight[0].item()) for name in ("run", "run/best", "run/latest")
    ] == [2, 2, 4]
    assert len(list(folder.glob("*.safetensors"))) == 3


@pytest.mark.parametrize("failing", ["write_tensors", "write_json"])
def test_a_full_disk_leaves_the_last_checkpoint_whole(monkeypatch, failing):
    checkpoint.save(Path("run"), tiny(), Tokenizer(), 1, 2.0)

    def full(*args):
        if failing == "write_tensors":
            args[1].write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(checkpoint, failing, full)
    with pytest.raises(UserError, match="step 1 is whole"):
        checkpoint.save(Path("run"), tiny(n_kv_head=1), Tokenizer(), 2, 1.0)
    assert load("run")[0].config.n_kv_head == 2


def test_two_runs_cannot_write_one_folder(text):
    with checkpoint.claim(Path("a"), resume=False), pytest.raises(UserError, match="another run"):
        train(quick_options(text, "a", resume=True))


def test_a_folder_of_other_things_is_not_taken(text):
    Path("a").mkdir()
    Path("a/notes.txt").write_text("mine")
    with pytest.raises(UserError, match="not empty"):
        train(quick_options(text, "a", resume=True))
    assert [path.name for path in Path("a").iterdir() if path.name != ".lock"] == ["notes.txt"]


@pytest.mark.parametrize("pattern", ["checkpoint.json", "vocabulary.json", "weights-*"])
@pytest.mark.parametrize("harm", ["delete", "cut", "flip"])
def test_damage_gets_one_clear_line(kvgpt, run, pattern, harm):
    (path,) = Path(shutil.copytree(run, "copy")).glob(pattern)
    data = path.read_bytes()
    path.unlink()
    if harm != "delete":
        path.write_bytes(data[:-9] if harm == "cut" else data[:-2] + b"\x01" + data[-1:])
    error = kvgpt.refuses("generate", "copy")
    assert path.name in error
    assert error.count("\n") == 1


def test_weights_that_lost_their_manifest_are_not_trained_over(run, text):
    shutil.copytree(run, "a")
    Path("a/checkpoint.json").unlink()
    with pytest.raises(UserError, match="not empty"):
        train(quick_options(text, "a", resume=True))


def test_a_first_save_that_was_cut_short_can_be_run_again(text, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "replace", None)  # it dies just before the manifest
        with pytest.raises(TypeError):
            train(quick_options(text, "a"))
    assert train(quick_options(text, "a", resume=True, steps=3))["step"] == 3
    assert len(list(Path("a").glob("*.safetensors"))) == 2


def test_a_newer_format_asks_for_an_upgrade(kvgpt):
    Path("run").mkdir()
    Path("run/checkpoint.json").write_text('{"format_version": 99}')
    assert "upgrade" in kvgpt.refuses("generate", "run")


def test_an_edit_that_changes_the_results_is_caught(run, edited_copy):
    folder = edited_copy(("mask, scale=scale)", "mask, scale=0.1)"))
    done = process("generate.py", run, cwd=folder)
    assert done.returncode == 2
    assert "model.py no longer computes" in done.stderr
    assert (
        process("generate.py", run, "--allow-edited", "--max-new-tokens", 2, cwd=folder).returncode
        == 0
    )
