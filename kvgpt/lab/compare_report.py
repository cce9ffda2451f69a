"""What `kvgpt compare` found, as a figure and in words."""

from pathlib import Path
from typing import Any

from kvgpt.common.console import table
from kvgpt.common.plots import figure, log_axis
from kvgpt.lab.recall import CHANCE, FACTS

SHORT, LONG, ROWS = 128, 4096, 8  # where the rates and bytes are measured
CEILING, FLOOR = 0.97, CHANCE + 0.02  # a recall beyond these cannot tell designs apart
AT_SCALE = (
    "Large models do show a gap on text. At 1B parameters, perplexity is 13.15 for MHA, 13.36 for "
    "GQA and 13.54 for MQA (Brandon et al., 2024). At 7B, MMLU is 45.2, 41.2 and 37.9 "
    "(DeepSeek-V2)."
)
Row = dict[str, Any]


def plot(rows: list[Row], title: str, path: Path) -> None:
    with figure(path, 4, title, width=3.5, height=4.3) as (curve, recall, loss, speed):
        for number, row in enumerate(rows):
            look: dict[str, Any] = {"color": f"C{number}", "marker": "osD^v<>PX*"[number % 10]}
            mean, low, high = (
                [100 * point[key] for point in row["recall_by_facts"]]
                for key in ("mean", "min", "max")
            )
            curve.plot(FACTS, mean, label=row["name"], markersize=5, **look)
            curve.fill_between(FACTS, low, high, color=look["color"], alpha=0.15, linewidth=0)
            kilobytes = row["cache_bytes_per_chat"] / 1000
            for axes, key, factor in ((recall, "recall", 100), (loss, "val_loss", 1)):
                x = row[key]
                bars = [[factor * (x["mean"] - x["min"])], [factor * (x["max"] - x["mean"])]]
                axes.errorbar(kilobytes, factor * x["mean"], bars, capsize=3, markersize=7, **look)
            speed.plot(kilobytes, row["long"]["decode_tokens_per_second"], markersize=7, **look)

        log_axis(curve.xaxis, list(FACTS))
        curve.set(title="the cost: % of facts recalled", xlabel="facts to hold", ylim=(-2, 102))
        recall.set(title="mean of that curve, %", ylim=(0, 100))
        loss.set(title="loss on text (lower is better)")
        fastest = max(row["long"]["decode_tokens_per_second"] for row in rows)
        speed.set(title=f"the gain: tokens/s, {ROWS} rows", ylim=(0, 1.1 * fastest))
        speed.yaxis.set_major_formatter("{x:,.0f}")
        sizes = [row["cache_bytes_per_chat"] / 1000 for row in rows]
        for axes in (recall, loss, speed):
            log_axis(axes.xaxis)
            axes.set(
                xlabel=f"KB of cache at {LONG:,} tokens", xlim=(min(sizes) / 2, max(sizes) * 2.5)
            )
        curve.figure.legend(loc="outside lower center", ncols=min(len(rows), 10))


def _against_first(row: Row, first: Row, key: str, style: str) -> str:
    x, gap = row[key], row[f"{key}_difference"]
    text = f"{x['mean']:{style}} ± {(x['max'] - x['min']) / 2:{style}}"
    if row is first:
        return text
    if len(x["seeds"]) == 1:
        return f"{text} (one seed: unknown)"
    if gap is None and key == "recall" and not FLOOR < first[key]["mean"] < CEILING:
        return f"{text} (tells nothing)"
    return f"{text} ({'no difference' if gap is None else f'{gap:+{style}}'})"


def _longer_training(result: dict[str, Any]) -> list[str]:
    """For each gap in recall, how much of it is left when both train longer."""
    first, *others = result["rows"]
    lines = []
    for row in others:
        if row["recall_difference"] is None or not row["recall_longer"]:
            continue
        gap = 100 * row["recall_difference"]
        later = 100 * (row["recall_longer"]["mean"] - first["recall_longer"]["mean"])
        left = f"{later / gap:.0%} of it" if later / gap > 0 else "none of it"
        lines.append(f"  {row['name']}: {gap:+.0f} points becomes {later:+.0f}, so {left} survives")
    heading = f"With {result['longer']} times the training, the gap in recall to {first['name']}:"
    return ["\n".join([heading, *lines])] if lines else []


def show(result: dict[str, Any]) -> str:
    def both(row: Row, phase: str) -> str:
        return " / ".join(f"{row[n][f'{phase}_tokens_per_second']:,.0f}" for n in ("short", "long"))

    def per_token(row: Row) -> str:
        most = row["cache_growth"]["windows"]
        return f"{row['cache_bytes_per_token']:,}" + (f" ({most:,} in windows)" if most else "")

    rows, first = result["rows"], result["rows"][0]
    quality = table(
        ["", "recall", *(f"{facts} facts" for facts in FACTS), "validation loss", "parameters"],
        [
            [
                row["name"],
                _against_first(row, first, "recall", ".0%"),
                *(f"{point['mean']:.0%}" for point in row["recall_by_facts"]),
                _against_first(row, first, "val_loss", ".3f"),
                f"{row['parameters']:,}",
            ]
            for row in rows
        ],
    )
    cost = table(
        ["", "cache/token", "fixed", "chats/GB", "prefill/s", "decode/s"],
        [
            [
                row["name"],
                per_token(row),
                f"{row['cache_growth']['fixed']:,}",
                f"{row['chats_per_gb']:,}",
                both(row, "prefill"),
                both(row, "decode"),
            ]
            for row in rows
        ],
    )
    notes = [
        f"± is half the range over seeds; brackets compare with the first row. Rates are at "
        f"{SHORT} / {LONG:,} tokens, and chats have {LONG:,}.",
        *_longer_training(result),
    ]
    if not FLOOR < (recalled := first["recall"]["mean"]) < CEILING:
        where, change = ("the ceiling", "fewer") if recalled > FLOOR else ("chance", "more")
        notes.append(
            f"{first['name']} recalls at {where}, so the test tells nothing about what matches it. "
            f"Try {change} --recall-steps."
        )
    return "\n\n".join([result["title"], quality, cost, *notes, AT_SCALE])
