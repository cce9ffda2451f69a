import http.server
import json
import os
import random
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from kvgpt import ROOT
from kvgpt.cli import main as cli
from kvgpt.model import GPTConfig
from kvgpt.options import TrainOptions
from kvgpt.storage.weights import random_model
from kvgpt.train import train

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

SHARED = ROOT.parent / "shared" / "data"
TINY = {"n_layer": 2, "n_embd": 32, "n_head": 4, "n_kv_head": 2, "context": 32, "mlp_dim": 64}
CPU = torch.device("cpu")
SLOW_FILES = {
    "test_docs.py",
    "test_lab.py",
    "test_looking.py",
    "test_everywhere.py",
    "test_steering.py",
    "test_combinations.py",
}


def is_slow(item):
    """It starts a process, or its file is one of those that run whole commands."""
    names = item.function.__code__.co_names
    return "process" in names or "subprocess" in names or item.path.name in SLOW_FILES


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if is_slow(item):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="there is no GPU"))


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"the outside test data {name} is not beside this checkout")
    return SHARED / name


def tiny(dtype=torch.float32, device=CPU, **shape):
    """A small model with no zeros in it."""
    usual = {"n_layer": 2, "n_embd": 48, "n_head": 6, "n_kv_head": 2, "context": 128}
    return random_model(GPTConfig(**usual | shape), device, dtype)


def random_tokens(*shape, vocab=256):
    return torch.randint(vocab, shape, generator=torch.Generator().manual_seed(1))


def quick_options(text, out, **changes):
    usual = {"steps": 12, "batch_size": 4, "plot": False, "device": "cpu", "dtype": "float32"}
    return TrainOptions(**usual | {"data": text, "out": out, "architecture": TINY} | changes)


def process(*args, cwd=None, **more):
    """The product as a process of its own."""
    path = os.pathsep.join(map(str, [cwd or ROOT, ROOT / "tests"]))
    env = os.environ | {"PYTHONPATH": path} | more.pop("env", {})
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, **more)


@contextmanager
def serving(handler):
    """A web server on this machine. It gives its address."""
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["KVGPT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    rng = random.Random(0)
    words = ["the", "cache", "grows", "with", "every", "token", "and", "héads", "share", "keys"]
    path = tmp_path_factory.mktemp("text") / "text.txt"
    lines = (" ".join(rng.choices(words, k=8)) + ".\n" for _ in range(600))
    path.write_text("".join(lines), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def run(text, tmp_path_factory, _own_cache):
    """A trained run. Tests must not change it."""
    out = tmp_path_factory.mktemp("trained") / "run"
    train(quick_options(text, out, steps=80, batch_size=8))
    return out


@pytest.fixture
def kvgpt(capsys):
    """Run a command here. `.json` gives its result; `.refuses` its one line of error."""

    class Command:
        def __call__(self, *args):
            try:
                code = cli.run(list(map(str, args)))
            except SystemExit as exit_:
                code = exit_.code
            return code, *capsys.readouterr()

        def json(self, *args):
            code, out, err = self(*args, "--json")
            assert code == 0, err
            return json.loads(out)

        def refuses(self, *args):
            code, out, err = self(*args)
            assert (code, out.strip()) == (2, ""), err
            return err

    return Command()


@pytest.fixture
def edited_copy(tmp_path):
    """A copy of the project whose model.py has had some text replaced."""
    import shutil

    def make(*replacements):
        folder = Path(tmp_path) / "copy"
        for name in ("kvgpt", "configs"):  # with Numba's compiled code, which is valid for a copy
            shutil.copytree(ROOT / name, folder / name, dirs_exist_ok=True)
        for name in ("train.py", "generate.py"):
            shutil.copy(ROOT / name, folder)
        code = (ROOT / "model.py").read_text(encoding="utf-8")
        for old, new in replacements:
            assert code.count(old) == 1, old
            code = code.replace(old, new)
        (folder / "model.py").write_text(code, encoding="utf-8")
        return folder

    return make
