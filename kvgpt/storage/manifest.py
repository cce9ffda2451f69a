"""A run's checkpoint.json, which says which of its files count. Reading it needs no torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import msgspec

from kvgpt.cache.layout import Layer
from kvgpt.common.errors import UserError
from kvgpt.common.files import read_json
from kvgpt.options import Count, Natural
from kvgpt.storage.hub import MANIFEST

FORMAT_VERSION = 3


@dataclass(frozen=True)
class LongProbe:
    """The logits of each octave of positions (1, 2 to 3, 4 to 7 ...), summed into two numbers."""

    run: int  # how many of its positions are consecutive
    sums: list[tuple[float, float]]


@dataclass(frozen=True)
class Snapshot:
    step: int
    val_loss: float | None
    probe: list[float]
    long_probe: LongProbe | None = None  # format 1 has none

    @property
    def weights(self) -> str:
        return f"weights-{self.step:06d}.safetensors"

    @property
    def optimizer(self) -> str:
        return f"optimizer-{self.step:06d}.safetensors"


class Training(TypedDict, total=False):
    """A run in progress has the first five. Conversion keeps what uptraining needs of them."""

    options: dict[str, Any]
    context: Count
    tokens: Natural
    checksum: int
    result: dict[str, Any]
    converted: dict[str, Any]


@dataclass(frozen=True)
class Manifest:
    format_version: int
    model: dict[str, Any]
    latest: Snapshot
    best: Snapshot
    checksums: dict[str, int]  # CRC-32 of each file
    cache: list[Layer]  # this and the next let `kvgpt size` answer without building the model
    parameters: int
    training: Training = field(default_factory=Training)
    states: list[tuple[str, int]] = field(default_factory=list)  # as in Layout; from format 3


def read_manifest(folder: Path) -> Manifest:
    raw = read_json(folder / MANIFEST)
    version = raw.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(f"{folder} has checkpoint format {version}: upgrade kvgpt to open it")
    try:
        return msgspec.convert(raw, Manifest)
    except msgspec.ValidationError as error:
        raise UserError(f"{folder / MANIFEST} is damaged: {error}") from None
