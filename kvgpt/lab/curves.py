"""`kvgpt curves`: the loss of some runs over their training, beside what their caches take."""

from pathlib import Path
from statistics import mean
from typing import Any

from kvgpt.cache.layout import growth_in_words
from kvgpt.common.console import table
from kvgpt.common.display import displayed
from kvgpt.common.errors import UserError
from kvgpt.common.plots import figure
from kvgpt.options import CurvesOptions, SizeOptions
from kvgpt.size.answer import find_layout
from kvgpt.storage.hub import MANIFEST, RUNS, TOKENIZER
from kvgpt.storage.manifest import read_manifest
from kvgpt.training.metrics import read_metrics

NEWEST = 6


def _read(name: str) -> dict[str, Any]:
    folder = Path(name)
    if not (folder / MANIFEST).exists():
        raise UserError(f"{name} is not a run's folder: it has no {MANIFEST}")
    manifest, metrics = read_manifest(folder), read_metrics(folder / "metrics.jsonl")
    record = manifest.training
    if not metrics or not {"result", "tokens"} <= record.keys():
        raise UserError(
            f"{name} has no loss curve: it was not trained here, or lacks metrics.jsonl"
        )
    layout, result = find_layout(name, SizeOptions()), record["result"]
    per_step = record["tokens"] // manifest.latest.step

    def points(key: str) -> list[tuple[int, float]]:
        return [(row["step"] * per_step, row[key]) for row in metrics if key in row]

    return {
        "run": name,
        "attention": layout.description(),
        "parameters": manifest.parameters,
        "cache_bytes_per_token": layout.token_bytes(2),
        "cache_growth": layout.growth(2),
        "val_loss": result["val_loss"],
        "val_bits_per_byte": result["val_bits_per_byte"],
        "tokenizer": manifest.checksums.get(TOKENIZER),
        "text": record.get("checksum"),
        "train_loss": points("train_loss"),
        "validations": points("val_loss"),
    }


def _smoothed(values: list[float]) -> list[float]:
    """Each is the mean of its neighbours, as one batch's loss is noisy."""
    reaches = (min(len(values) // 30, i) for i in range(len(values)))
    return [mean(values[i - reach : i + reach + 1]) for i, reach in enumerate(reaches)]


@displayed(lambda result: show(result))
def curves(options: CurvesOptions) -> dict[str, Any]:
    trained = sorted(RUNS.glob("*/metrics.jsonl"), key=lambda path: path.stat().st_mtime_ns)
    newest = [str(x.parent) for x in trained if x.with_name(MANIFEST).exists()][-NEWEST:]
    if not (names := list(dict.fromkeys(options.runs)) or newest):
        raise UserError("there is no run in runs/ yet: run `kvgpt train`, or name some")
    runs, notes = list(map(_read, names)), []
    by_byte = len({run["tokenizer"] for run in runs}) > 1
    if by_byte:
        notes.append("Their tokenizers differ, so losses are drawn in bits per byte.")
    elif len({run["text"] for run in runs}) > 1:
        notes.append("They were trained on different texts, so their losses cannot be compared.")

    with figure(Path(options.plot), 1, width=8, height=4.8) as (axes,):
        tails = []
        for number, run in enumerate(runs):
            unit = run["val_bits_per_byte"] / run["val_loss"] if by_byte else 1
            label = f"{run['run']}: {growth_in_words(run['cache_growth'])}"
            tokens = [count for count, _ in run["train_loss"]]
            losses = _smoothed([unit * loss for _, loss in run["train_loss"]])
            axes.plot(tokens, losses, color=f"C{number}", label=label)
            for count, loss in run["validations"]:
                axes.plot(count, unit * loss, "o", color=f"C{number}", markeredgecolor="white")
            tails += losses[len(losses) // 10 :] + [unit * x for _, x in run["validations"]]
        margin = 0.08 * (max(tails) - min(tails)) + 0.01  # the first steps would flatten the rest
        axes.set(xlabel="tokens trained on", ylim=(min(tails) - margin, max(tails) + margin))
        axes.set(ylabel="bits per byte" if by_byte else "nats per token")
        axes.set(title="training loss; the dots are validation")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.legend(title="cache in 16 bits", fontsize=9)
    return {"runs": runs, "notes": notes, "plot": options.plot}


def show(result: dict[str, Any]) -> str:
    rows = [
        [
            run["run"],
            run["attention"],
            f"{run['parameters']:,}",
            f"{run['cache_bytes_per_token']:,}",
            f"{run['cache_growth']['fixed']:,}",
            f"{run['val_loss']:.4f}",
            f"{run['val_bits_per_byte']:.4f}",
        ]
        for run in result["runs"]
    ]
    header = ["", "attention", "parameters", "cache/token", "fixed", "last loss", "bits/byte"]
    return "\n\n".join([table(header, rows), *result["notes"]])
