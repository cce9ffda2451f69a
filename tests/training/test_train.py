import json
import math
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from conftest import TINY, process, quick_options, random_tokens, tiny

from kvgpt import ROOT
from kvgpt.common.errors import UserError
from kvgpt.load import load
from kvgpt.model import GPTConfig
from kvgpt.options import TrainOptions
from kvgpt.storage import checkpoint
from kvgpt.storage.manifest import read_manifest
from kvgpt.storage.weights import count_parameters, skeleton
from kvgpt.tokens.tokenizer import Tokenizer
from kvgpt.train import batch_loss, train, train_step
from kvgpt.training import loss
from kvgpt.training.metrics import flops_per_token
from kvgpt.training.optim import Optimizer, new_scaler, orthogonalize, schedule
from kvgpt.training.setup import fresh_config


def weights(folder):
    return torch.nn.utils.parameters_to_vector(
        checkpoint.read_model(Path(folder), latest=True).parameters()
    )


def saved_step(folder):
    return (
        read_manifest(Path(folder)).latest.step if Path(folder, "checkpoint.json").exists() else 0
    )


def flags(text, out, steps):
    shape = [f"{key}={value}" for key, value in TINY.items()]
    usual = ["--batch-size", 4, "--no-plot", "--device", "cpu", "--dtype", "float32", "--resume"]
    return ["quick", "--data", text, "--out", out, "--steps", steps, "--set", *shape, *usual]


def test_the_command_learns_reports_and_plots(kvgpt, text):
    r = kvgpt.json(
        "train", "quick", "--data", text, "--steps", 40, "--n_kv_head", 1, "--dtype", "float32"
    )
    model, _ = load(device="cpu", dtype="float32")  # the newest run
    assert r["val_loss"] < 1.5
    assert r["val_bits_per_byte"] == pytest.approx(r["val_loss"] / math.log(2))
    assert r["val_tokens"] == (text.stat().st_size + 1) // 10 - 1
    assert r["cache_bytes_per_token"] == model.new_cache(1, 1).nbytes
    assert (model.config.n_kv_head, r["parameters"]) == (1, count_parameters(model))
    rows = [json.loads(line) for line in Path(r["out"], "metrics.jsonl").read_text().splitlines()]
    assert rows[-1] == {"step": 40, "val_loss": r["val_loss"]}
    assert Path(r["out"], "loss.png").read_bytes().startswith(b"\x89PNG")


def test_validation_is_the_last_tenth_with_dropout_off(text):
    result = train(quick_options(text, "a", set=["dropout=0.5"]))
    model, data = load("a", "cpu", "float32")[0], torch.tensor(list(text.read_bytes()))
    last = data[-((len(data) + 1) // 10) :]
    windows = (last[i : i + 33] for i in range(0, len(last) - 1, 32))
    nats = sum(
        F.cross_entropy(model(w[None, :-1])[0], w[1:], reduction="sum").item() for w in windows
    )
    assert result["val_loss"] == pytest.approx(nats / (len(last) - 1), rel=1e-5)


def test_accumulation_equals_one_big_batch(text):
    train(quick_options(text, "a", steps=5))
    train(quick_options(text, "b", steps=5, micro_batch=3))
    torch.testing.assert_close(weights("a"), weights("b"), atol=1e-3, rtol=0)


def test_two_processes_match_one(kvgpt, text):
    kvgpt.json("train", *flags(text, "one", 5))
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    launch += ["--master-port", 29_000 + os.getpid() % 1000, ROOT / "train.py"]
    done = process(
        *launch,
        *flags(text, "two", 5),
        "--micro-batch",
        1,
        "--json",
        env={"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert json.loads(done.stdout)["step"] == 5, done.stderr
    torch.testing.assert_close(weights("one"), weights("two"), atol=1e-3, rtol=0)


def test_a_run_killed_at_random_moments_ends_bit_identical(kvgpt, text):
    more = ["--save-every", 3, "--val-tokens", 64, "--set", "dropout=0.1"]
    kvgpt.json("train", *flags(text, "whole", 150), *more)
    command = list(map(str, [sys.executable, ROOT / "train.py", *flags(text, "cut", 150), *more]))
    rng = random.Random(0)
    for number in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL, signal.SIGTERM, signal.SIGKILL):
        before, child = saved_step("cut"), subprocess.Popen(command, stderr=subprocess.DEVNULL)
        while saved_step("cut") == before and child.poll() is None:
            time.sleep(0.002)
        time.sleep(rng.random() * 0.04)
        child.send_signal(number)
        assert child.wait() == (-number if number == signal.SIGKILL else 128 + number)
        assert before < saved_step("cut") < 150
    kvgpt.json("train", "--out", "cut", "--resume")  # the settings come from the run
    assert weights("cut").equal(weights("whole"))
    logs = [Path(name, "metrics.jsonl").read_text().splitlines() for name in ("cut", "whole")]
    steps = [[row["step"] for row in map(json.loads, log) if "val_loss" in row] for log in logs]
    assert steps[0] == sorted(set(steps[0]) | set(steps[1]))


def test_a_run_outlives_whoever_was_reading_its_progress(text):
    command = list(map(str, [sys.executable, ROOT / "train.py", *flags(text, "a", 5)]))
    with subprocess.Popen(command, stderr=subprocess.PIPE) as child:
        child.stderr.close()
    assert (child.returncode, saved_step("a")) == (0, 5)


@pytest.mark.parametrize(("handler", "heard"), [(signal.SIG_DFL, True), (signal.SIG_IGN, False)])
def test_a_hang_up_saves_first_unless_nohup_ignores_it(text, monkeypatch, handler, heard):
    monkeypatch.setattr("kvgpt.train.schedule", lambda *_: signal.raise_signal(signal.SIGHUP) or 1)
    before = signal.signal(signal.SIGHUP, handler)
    try:
        train(quick_options(text, "a"))
    finally:
        signal.signal(signal.SIGHUP, before)
    assert saved_step("a") == (1 if heard else 12)


@pytest.mark.parametrize(
    "record", [None, [], {"checksum": 1}, {"context": 0}, {"tokens": "x"}, {"options": {"x": 1}}]
)
def test_a_damaged_training_record_is_refused(kvgpt, run, record):
    path = Path(shutil.copytree(run, "a"), "checkpoint.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"training": record}))
    assert "error" in kvgpt.refuses("train", "--out", "a", "--resume")
    assert "error" in kvgpt.refuses("train", "--init", "a", "--budget", 0.5)


def test_fine_tuning_on_a_run_s_own_data_heeds_max_tokens(run):
    result = train(quick_options([], "a", init=run, steps=1, max_tokens=3000))
    assert result["val_tokens"] == 299


def test_resuming_a_finished_run_changes_nothing(text):
    first = train(quick_options(text, "a", resume=True))
    assert train(quick_options(text, "a", resume=True)) == first


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, "already holds a run"),
        ({"resume": True, "n_kv_head": 1}, "n_kv_head was 2"),
        ({"resume": True, "val_tokens": 64}, "val_tokens was"),
        ({"resume": True, "seed": 5}, "seed was 0"),
        ({"resume": True, "max_tokens": 9000}, "not what this run"),
    ],
)
def test_a_saved_run_is_never_overwritten(text, changes, words):
    train(quick_options(text, "a"))
    before = weights("a")
    with pytest.raises(UserError, match=words):
        train(quick_options(text, "a", steps=20, **changes))
    assert weights("a").equal(before)


def test_nan_stops_the_run_and_keeps_the_last_checkpoint(text, monkeypatch):
    monkeypatch.setattr("kvgpt.train.schedule", lambda step, *_: math.nan if step == 9 else 1.0)
    with pytest.raises(UserError, match="nan at step 10"):
        train(quick_options(text, "a", save_every=5))
    assert saved_step("a") == 5
    assert weights("a").isfinite().all()


def test_too_little_text_is_refused_with_the_counts():
    Path("small.txt").write_text("x" * 99)
    with pytest.raises(UserError, match="90 tokens to train on and 10 to validate"):
        train(quick_options("small.txt", "a"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_mixed_precision_learns_and_keeps_fp32_weights(text, dtype):
    assert train(quick_options(text, "a", steps=30, dtype=dtype))["val_loss"] < 2.5
    assert weights("a").dtype == torch.float32


def bare_run(model, batch_loss, dtype=torch.float32):
    """As much of a run as `train_step` uses."""
    options = TrainOptions(muon_lr=0.02, adam_lr=0.01, weight_decay=0.1, warmup=2, decay=0.5)
    return SimpleNamespace(
        options=options,
        steps=6,
        micro_batches=lambda batch: [batch],
        batch_loss=batch_loss,
        optimizer=Optimizer(model, options, dtype),
        scaler=new_scaler(torch.device("cpu"), dtype),
    )


def test_an_overflow_in_float16_skips_the_step_and_lowers_the_scale():
    model = tiny()
    before = model.embed.weight.clone()
    run = bare_run(model, lambda batch: model(batch).sum() * math.inf, torch.float16)
    train_step(run, random_tokens(1, 4), 0)
    assert model.embed.weight.equal(before)
    assert run.scaler.get_scale() == 2**13


def test_six_steps_equal_torch_s_adamw_and_muon(monkeypatch):
    """The two differ in how they approximate U V^T, so both are given the exact one."""

    def exact(x, *_):
        u, _, vh = torch.linalg.svd(x.double(), full_matrices=False)
        return (u @ vh).float()

    monkeypatch.setattr("kvgpt.training.optim.orthogonalize", exact)
    monkeypatch.setattr("torch.optim._muon._zeropower_via_newtonschulz", exact)
    ours, theirs, batch = tiny(), tiny(), random_tokens(16, 33)
    run = bare_run(ours, loss.Loss(ours, torch.float32, batch_loss))
    matrices = [weight for weight in theirs.blocks.parameters() if weight.ndim == 2]
    rest = [weight for weight in theirs.parameters() if weight not in set(matrices)]
    muon = torch.optim.Muon(matrices, 0.02, weight_decay=0.1, momentum=0.9)
    adam = torch.optim.AdamW(rest, 0.01, betas=(0.8, 0.95), eps=1e-10, weight_decay=0)

    for step, multiplier in enumerate([1 / 2, 1, 1, 1, 2 / 3, 1 / 3]):
        train_step(run, batch, step)
        F.cross_entropy(theirs(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        for optimizer, lr in ((muon, 0.02), (adam, 0.01)):
            optimizer.param_groups[0]["lr"] = lr * multiplier
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-3, rtol=0)


def test_fine_tuning_starts_from_the_model_and_takes_a_budget(text, run):
    result = train(quick_options(text, "a", init=run, budget=0.1, teacher=run))
    assert result["step"] == 16  # a tenth of 80 steps of 8 rows, at 4 rows
    assert result["val_loss"] < read_manifest(run).best.val_loss + 0.05
    with pytest.raises(UserError, match="kvgpt convert"):
        train(quick_options(text, "b", init=run, n_kv_head=1))


def test_by_default_fine_tuning_makes_two_passes(text, run):
    result = train(quick_options(text, "a", init=run, steps=None, batch_size=64, max_tokens=10_000))
    assert result["step"] == 2 * 9000 // (64 * 32)


def test_a_url_s_secrets_stay_out_of_checkpoints():
    options = TrainOptions(data=["https://me:word@example.org/a.txt?key=1", "what?.txt"])
    assert options.shareable()["data"] == ["https://example.org/a.txt", "what?.txt"]


@pytest.mark.parametrize("data", [[], ["my.txt"]])
def test_a_config_s_dataset_settings_go_with_its_data(data):
    assert TrainOptions.from_file("gpt2-124m").dataset_config
    assert TrainOptions.from_file("gpt2-124m", data=data).dataset_config is None


def test_a_config_s_learning_rates_do_not_reach_a_pretrained_model():
    assert TrainOptions.from_file("quick").muon_lr
    assert TrainOptions.from_file("quick", init="gpt2").muon_lr is None


@pytest.mark.parametrize("teacher", [False, True])
def test_the_chunked_loss_has_the_same_gradients(monkeypatch, teacher):
    model, batch, other = tiny(tie_embeddings=True), random_tokens(3, 21), tiny(n_kv_head=1)
    targets = other(batch[:, :-1]).softmax(-1).detach() if teacher else batch[:, 1:]
    plain = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), targets.flatten(0, 1))
    monkeypatch.setattr(loss, "rows_per_chunk", lambda *_: 7)
    chunked = loss.Loss(model, torch.float32, batch_loss, other if teacher else None)(batch)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, list(model.parameters())) for x in (plain, chunked))
    )


@pytest.mark.parametrize("shape", [(2, 16, 48), (1, 48, 16)])
def test_muon_keeps_directions_and_evens_strengths(shape):
    x = torch.randn(shape, generator=torch.manual_seed(0))
    u, _, vh = torch.linalg.svd(x, full_matrices=False)
    strengths = u.mT @ orthogonalize(x) @ vh.mT
    torch.testing.assert_close(strengths, torch.eye(16).expand_as(strengths), atol=0.02, rtol=0)
    one_direction = (x[:, :, :1] * x[:, :1]).bfloat16()  # the worst case for rounding
    assert torch.linalg.svdvals(orthogonalize(one_direction).float()).max() < 1.1


@pytest.mark.parametrize(
    ("warmup", "decay", "expected"),
    [
        (0, 0.0, [1, 1, 1, 1, 1, 1]),
        (3, 0.0, [1 / 3, 2 / 3, 1, 1, 1, 1]),
        (0, 0.5, [1, 1, 1, 1, 2 / 3, 1 / 3]),
        (2, 1.0, [1 / 2, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6]),
        (60, 0.5, [n / 60 for n in range(1, 7)]),
    ],
)
def test_the_schedule_rises_holds_and_falls(warmup, decay, expected):
    assert [schedule(step, 6, warmup, decay) for step in range(6)] == pytest.approx(expected)


def test_by_default_warm_up_is_a_fiftieth_of_the_run():
    assert [schedule(step, 200, None, 0.0) for step in range(5)] == [0.25, 0.5, 0.75, 1, 1]


def test_the_shipped_configs_are_what_they_claim():
    def config(name, vocab=None):
        options = TrainOptions.from_file(name)
        return (
            fresh_config(options, Tokenizer()) if not vocab else GPTConfig(vocab, **options.shape())
        )

    assert count_parameters(skeleton(config("quick"))) <= 1_000_000
    large = skeleton(config("gpt2-124m", 50_304))
    assert round(count_parameters(large) / 1e6) == 124
    assert flops_per_token(large, 1024) == pytest.approx(8.55e8, rel=0.01)
    three = [vars(TrainOptions.from_file(name)) for name in ("mha", "gqa", "mqa")]
    assert [x["architecture"].pop("n_kv_head") for x in three] == [8, 2, 1]
    assert three[0] == three[1] == three[2]
    assert all(config(path.stem) for path in (ROOT / "configs").glob("*.toml"))


def test_adamw_alone_has_its_own_default_rate_and_resumes(kvgpt, text):
    flags = ["train", "quick", "--data", text, "--optimizer", "adamw", "--no-plot", "--out", "run"]
    kvgpt.json(*flags, "--steps", 2)
    assert (
        json.loads(Path("run/checkpoint.json").read_text())["training"]["options"]["adam_lr"]
        == 3e-3
    )
    assert kvgpt.json("train", "--out", "run", "--resume", "--steps", 40)["val_loss"] < 3
