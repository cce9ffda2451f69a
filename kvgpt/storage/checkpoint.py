"""A run folder: safetensors files, and one JSON manifest that says which of them count.

New files are written under new names, and then the manifest is replaced in one step. So
whenever the process dies, the manifest names a complete checkpoint. docs/checkpoints.md gives
the format.
"""

import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path

from filelock import FileLock, Timeout
from torch import Tensor

from kvgpt.cache.describe import describe
from kvgpt.common.errors import UserError
from kvgpt.common.files import UNSAVED, atomic, read_json, remove_leftovers, write_json
from kvgpt.model import GPT
from kvgpt.options import build
from kvgpt.storage.hub import MANIFEST, RUN_NAME, RUNS, TOKENIZER
from kvgpt.storage.manifest import FORMAT_VERSION, Manifest, Snapshot, Training, read_manifest
from kvgpt.storage.probe import computes_the_same, long_probe, probe
from kvgpt.storage.weights import assemble, count_parameters, read_tensors, write_tensors
from kvgpt.tokens.tokenizer import Tokenizer
from kvgpt.variants.registry import make_config

TENSOR_FILE = re.compile(r"(weights|optimizer)-\d+\.safetensors")


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _verified(folder: Path, manifest: Manifest, name: str) -> Path:
    path = folder / name
    if not path.is_file() or _checksum(path) != manifest.checksums.get(name):
        raise UserError(f"{path} is missing or damaged: restore it from a copy, or train again")
    return path


def read_tokenizer(folder: Path) -> Tokenizer:
    path = _verified(folder, read_manifest(folder), TOKENIZER)
    return build(Tokenizer, read_json(path, limit=200_000_000))


def read_model(folder: Path, latest: bool = False, allow_edited: bool = False) -> GPT:
    manifest = read_manifest(folder)
    snapshot = manifest.latest if latest else manifest.best
    weights = read_tensors(_verified(folder, manifest, snapshot.weights))
    model = assemble(make_config(manifest.model), weights, folder)
    if not allow_edited and not computes_the_same(model, snapshot.probe, snapshot.long_probe):
        raise UserError(
            f"model.py no longer computes what it did when {folder} was saved: the same "
            "weights give other logits, so the text would be degraded. Undo the edit to "
            f"model.py (or to the variant, or {MANIFEST}), or train again. To run or fine-tune it "
            "as edited, pass --allow-edited"
        )
    return model


def read_optimizer(folder: Path) -> dict[str, Tensor]:
    manifest = read_manifest(folder)
    return read_tensors(_verified(folder, manifest, manifest.latest.optimizer))


def save(
    folder: Path,
    model: GPT,
    tokenizer: Tokenizer,
    step: int = 0,
    val_loss: float | None = None,
    optimizer: dict[str, Tensor] | None = None,
    training: Training | None = None,
) -> None:
    """Make this the latest checkpoint in `folder`, and the best if its loss is the lowest."""
    old = read_manifest(folder) if (folder / MANIFEST).exists() else None
    if old and step <= old.latest.step:
        raise UserError(f"{folder} already holds step {old.latest.step}: choose another folder")
    latest = best = Snapshot(step, val_loss, probe(model), long_probe(model))
    if old and old.best.val_loss is not None and (val_loss is None or val_loss > old.best.val_loss):
        best = old.best
    checksums = {
        name: old.checksums[name]
        for name in (TOKENIZER, best.weights)
        if old and name in old.checksums
    }
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        model=asdict(model.config),
        latest=latest,
        best=best,
        checksums={},
        cache=describe(model).layers,
        states=describe(model).states,
        parameters=count_parameters(model),
        training=training or {},
    )
    try:
        if not old:
            write_json(folder / TOKENIZER, asdict(tokenizer))
            checksums[TOKENIZER] = _checksum(folder / TOKENIZER)
        for name, tensors in [(latest.weights, model.state_dict()), (latest.optimizer, optimizer)]:
            if tensors:
                with atomic(folder / name) as scratch:
                    write_tensors(tensors, scratch)
                    checksums[name] = _checksum(scratch)
        write_json(folder / MANIFEST, asdict(replace(manifest, checksums=checksums)))
    except (OSError, UserError) as error:
        kept = f". The checkpoint of step {old.latest.step} is whole" if old else ""
        raise UserError(f"cannot save in {folder}: {error}{kept}") from None
    (folder / UNSAVED).unlink(missing_ok=True)
    for path in folder.iterdir():
        if TENSOR_FILE.fullmatch(path.name) and path.name not in checksums:
            path.unlink()


def remove_abandoned_runs() -> None:
    """Those that we named, and that were killed before their first save."""
    for marker in RUNS.glob(f"*/{UNSAVED}"):
        folder = marker.parent
        if RUN_NAME.fullmatch(folder.name):
            with suppress(Timeout, OSError), FileLock(folder / ".lock", timeout=0):
                if not (folder / MANIFEST).exists():
                    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def claim(folder: Path, resume: bool) -> Iterator[None]:
    """Hold `folder` for one run. The system frees the lock however the process ends."""
    if RUN_NAME.fullmatch(folder.name) and not folder.exists():
        remove_abandoned_runs()
    new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock", timeout=0).acquire()
    except Timeout:
        raise UserError(f"another run is writing to {folder}: choose another --out") from None
    with lock:
        remove_leftovers(folder)
        names = {path.name for path in folder.iterdir()}
        if MANIFEST in names and not resume:
            raise UserError(f"{folder} already holds a run: add --resume, or choose another --out")
        if MANIFEST not in names:
            if names - {".lock"} and UNSAVED not in names:
                raise UserError(
                    f"{folder} is not empty and has no {MANIFEST}: choose another --out"
                )
            (folder / UNSAVED).touch()
            for path in folder.iterdir():  # from a first save that was cut short
                if TENSOR_FILE.fullmatch(path.name):
                    path.unlink()
        try:
            yield
        finally:
            names = {path.name for path in folder.iterdir()}
            if new and not names & {MANIFEST, "metrics.jsonl"}:  # nothing to load, or to look at
                shutil.rmtree(folder, ignore_errors=True)
