import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from conftest import process, tiny

from kvgpt import ROOT
from kvgpt.cli import main as cli
from kvgpt.common.errors import UserError
from kvgpt.common.units import parse_bytes
from kvgpt.options import TrainOptions
from kvgpt.storage import checkpoint
from kvgpt.tokens.tokenizer import Tokenizer


def test_help_never_waits_for_torch():
    code = (
        "import sys; from kvgpt.cli import main as cli\n"
        "for name in cli.COMMANDS:\n"
        "    try: cli.run([name, '--help'])\n"
        "    except SystemExit as done: assert done.code == 0\n"
        "print('torch' in sys.modules)"
    )
    assert process("-c", code).stdout.split()[-1] == "False"
    assert "torch" not in process("-X", "importtime", ROOT / "train.py", "--help").stderr


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ("train --n-head 4 --n-kv-head 3", "must divide n_head"),
        ("train --set n_heads=4", "did you mean n_head"),
        ("train --muon-lr nan", "muon_lr"),
        ("train --steps 0", "steps"),
        ("train --no-such-flag", "no-such-flag"),
        ("train missing.toml", "quick"),
        ("train --data missing.txt", "matches no file"),
        ("train --n-embd 1048576", "needs"),
        ("train --context 100000", "needs"),
        ("train --n-layer 99999999", "limit"),
        ("train --resume", "--out"),
        ("train quick --batch-size 1000000000000 --micro-batch 1", "--batch-size"),
        ("train --set vocab_size=1e30", "vocab_size"),
        ("train --set window=1e30", "window"),
        ("train --set rope_scaling=[0,0,0,0]", "rope_scaling"),
        ("train --set steps=5", "above [model]"),
        ("train --init RUN --budget 0.1 --steps 40", "drop one"),
        ("check --n-layer 100000000", "limit"),
        ("check --attention latent --set qk_norm=true", "qk_norm"),
        ("generate", "no run"),
        ("generate runs/missing", "does not exist"),
        ("generate RUN --temperature -1", "temperature"),
        ("generate RUN --top-p nan", "top_p"),
        ("generate RUN --device tpu", "no device"),
        ("generate RUN --prompt-file missing.txt", "missing.txt"),
        ("generate RUN --num-samples 999999999", "num_samples"),
        ("eval RUN", "--data"),
        ("eval --data a.txt RUN", "before --data"),
        ("train --data a.txt configs/quick.toml", "before --data"),
        ("size RUN --cache-memory lots", "60GB"),
        ("bench --contexts 999999999 --n-layer 1", "needs"),
        ("compare --variants nothing", "no variant"),
        ("fly", "no command"),
    ],
)
def test_a_mistake_exits_2_with_its_cause(kvgpt, run, args, words):
    assert words in kvgpt.refuses(*(run if arg == "RUN" else arg for arg in args.split()))
    assert not list(Path().glob("runs/2*"))


def test_flags_override_the_file_and_unknown_keys_are_errors():
    Path("c.toml").write_bytes(b"\xef\xbb\xbfsteps = 7\r\nn-head = 8\r\n[model]\r\nn_layer = 3\r\n")
    options = cli.parse(
        TrainOptions,
        ["--data", "a", "--n_layer", "5", "--data=b"],
        TrainOptions.from_file("c.toml"),
    )
    assert (options.steps, options.data, options.shape()) == (
        7,
        ["a", "b"],
        {"n_head": 8, "n_layer": 5},
    )
    Path("c.toml").write_text("step = 7")
    with pytest.raises(UserError, match="did you mean steps"):
        TrainOptions.from_file("c.toml")


def test_sizes_take_units():
    assert [parse_bytes(x) for x in ("60GB", "8GiB", "1.5 mb", "100")] == [6e10, 2**33, 1.5e6, 100]


def test_a_closed_pipe_ends_quietly(run):
    command = [
        sys.executable,
        ROOT / "generate.py",
        run,
        "--max-new-tokens",
        "10000000",
        "--ignore-eos",
        "--no-compile",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.read(5)
        child.stdout.close()
        assert (child.wait(30), child.stderr.read()) == (141, b"")


@pytest.mark.parametrize(
    "command", ["bench --plot", "export RUN --out", "convert RUN --n-kv-head 1 --out"]
)
def test_a_place_that_cannot_be_written_is_refused_before_the_work(kvgpt, command):
    checkpoint.save(Path("RUN"), tiny(mlp="swiglu"), Tokenizer())
    Path("file").touch()
    assert kvgpt.refuses(*command.split(), "file/a.png").startswith(
        "error: cannot write file/a.png"
    )


def test_a_wheel_runs_from_an_empty_folder(tmp_path):
    pytest.importorskip("hatchling")
    built = process("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"), built.stderr)) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"kvgpt"}
        wheel.extractall("site")
    env = {"PYTHONPATH": str(tmp_path / "site")}
    assert (
        str(tmp_path) in process("-c", "import kvgpt.model as m; print(m.__file__)", env=env).stdout
    )
    for args in (["train", "quick", "--steps", 2, "--no-plot"], ["generate"], ["size"]):
        done = process("-m", "kvgpt", *args, env=env)
        assert done.returncode == 0, done.stderr
