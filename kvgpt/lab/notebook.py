"""Keep an experiment's results as they come, so that an interrupted one picks up where it was."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from statistics import mean
from typing import Any, TypeVar

from kvgpt import ROOT
from kvgpt.common.console import note, quiet
from kvgpt.common.device import choose_device, device_name
from kvgpt.common.errors import UserError
from kvgpt.common.files import digest, read_json, require_new, write_json
from kvgpt.data.documents import stamp
from kvgpt.data.sources import find_sources, require_effect
from kvgpt.model import VARIANTS
from kvgpt.options import Data, Experiment, Hardware, TrainOptions
from kvgpt.storage.hub import RUNS
from kvgpt.train import train
from kvgpt.variants.registry import source

T = TypeVar("T")


class Notebook:
    def __init__(self, name: str, options: Experiment) -> None:
        usual, chosen = vars(Experiment()), options.only(Data) | options.only(Hardware)
        given = {
            key: x for key, x in (chosen | {"steps": options.steps}).items() if x != usual[key]
        }
        base = TrainOptions.from_file(options.config, **given)
        require_effect(base)
        self.base = replace(
            base, plot=False, resume=True, save_every=max(100, (base.steps or 0) // 4)
        )
        # Results from other data, settings or code must never be mixed in.
        files = [ROOT / "model.py", ROOT / "train.py", *Path(__file__).parents[1].rglob("*.py")]
        code = [path.read_text(encoding="utf-8") for path in sorted(files)]
        code += [text for variant in VARIANTS.values() for text in source(variant)]
        data = [stamp(item) for item in find_sources(base)]
        identity = digest([asdict(base), data, code, device_name(choose_device(base.device))], 8)
        self.folder = Path(options.out or RUNS / f"{name}-{identity}")
        self.path = self.folder / "notebook.json"
        if not self.path.exists():
            require_new(self.folder)
            write_json(self.path, {"identity": identity})
        self.pages = read_json(self.path)
        if self.pages.get("identity") != identity:
            raise UserError(f"{self.folder} is from other data, settings or code: change --out")

    def once(self, label: str, key: object, compute: Callable[[], T]) -> T:
        if digest(key) not in self.pages:
            note(label)
            with quiet():
                self.pages[digest(key)] = compute()
            write_json(self.path, self.pages)
        result: T = self.pages[digest(key)]
        return result

    def train(self, label: str, **changes: Any) -> dict[str, Any]:
        def run() -> dict[str, Any]:
            result = train(replace(self.base, out=str(self.folder / digest(changes, 8)), **changes))
            if result["signal"]:  # it has saved, and will resume
                raise KeyboardInterrupt
            return result

        return self.once(f"training {label}", changes, run)


def spread(values: list[float]) -> dict[str, Any]:
    return {"mean": mean(values), "min": min(values), "max": max(values), "seeds": values}


def difference(ours: dict[str, Any], theirs: dict[str, Any]) -> float | None:
    """Of two means, or None if it is no more than either varies from seed to seed."""
    gap = ours["mean"] - theirs["mean"]
    return gap if abs(gap) > max(x["max"] - x["min"] for x in (ours, theirs)) else None
