"""`kvgpt compare`: train variants on equal terms, and set their quality beside their cost."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from kvgpt.cache.describe import growth, measure, token_bytes
from kvgpt.cache.layout import kv_head_choices
from kvgpt.common.console import table
from kvgpt.common.device import choose_device, choose_dtype, device_name, dtype_name
from kvgpt.common.errors import UserError
from kvgpt.common.files import write_json
from kvgpt.common.plots import figure
from kvgpt.common.units import counted
from kvgpt.data.corpus import prepare
from kvgpt.data.vocabulary import choose_tokenizer
from kvgpt.evaluate import evaluate
from kvgpt.lab.bench import rates, timed_compile
from kvgpt.lab.notebook import Notebook, difference, spread
from kvgpt.lab.recall import CHANCE, recall
from kvgpt.load import load
from kvgpt.model import GPT, VARIANTS, GPTConfig
from kvgpt.options import CompareOptions, TrainOptions, parse_settings
from kvgpt.storage.weights import count_parameters, random_model, skeleton
from kvgpt.training.setup import fresh_config

SHORT, LONG, ROWS = 128, 4096, 8  # where the rates are measured


def presets(base: GPTConfig) -> dict[str, dict[str, Any]]:
    choices = kv_head_choices(base.n_head, base.n_kv_head)
    gqa = {"n_kv_head": choices[len(choices) // 2]}
    window = {"window": max(1, base.context // 4)}
    own = {name: gqa | {"attention": name} for name in VARIANTS if name != "grouped"}
    own["sinks"] |= window
    return {
        "mha": {"n_kv_head": base.n_head},
        "gqa": gqa,
        "mqa": {"n_kv_head": 1},
        "window": gqa | window,
        "int8": gqa | {"int8": True},
    } | own


def _val_loss_in_8_bits(run: str, base: TrainOptions) -> float:
    model, tokenizer = load(Path(run) / "latest", base.device, "float32")
    text = prepare(base, tokenizer).split()[1]
    context = model.config.context
    return evaluate(model, tokenizer, text, context, base.val_tokens, int8_cache=True).loss


def _best_rates(model: GPT, context: int, int8: bool, fast: bool | None) -> dict[str, Any]:
    runs = [rates(model, context, ROWS, 200, int8_cache=int8, compile=fast) for _ in range(3)]
    speeds = ("prefill_tokens_per_second", "decode_tokens_per_second")
    return runs[0] | {key: max(run[key] for run in runs) for key in speeds}


def compare(options: CompareOptions) -> dict[str, Any]:
    notebook = Notebook("compare", options)
    base, device = notebook.base, choose_device(options.device)
    dtype, tokenizer = choose_dtype(options.dtype, device), choose_tokenizer(base.tokenizer, base)
    known = presets(fresh_config(base, tokenizer))

    def configure(shape: dict[str, Any]) -> tuple[GPTConfig, int]:
        config = fresh_config(replace(base, architecture=shape), tokenizer)
        return config, count_parameters(skeleton(config))

    plans: dict[str, tuple[dict[str, Any], bool]] = {}
    for spec in (s for item in options.variants for s in (known if item == "all" else [item])):
        name, _, extra = spec.partition(":")
        if name.lower() not in known and name not in known:
            raise UserError(f"there is no variant {name!r}: choose from {', '.join(known)}, or all")
        shape = base.shape() | known.get(name, known.get(name.lower(), {}))
        shape |= parse_settings(extra.split(":") if extra else [])
        int8 = bool(shape.pop("int8", False))
        config, count = configure(shape)  # so that a mistake is found before any training
        if options.match_parameters and plans:  # make up the difference in the MLPs
            per_unit = configure(shape | {"mlp_dim": config.mlp_dim + 1})[1] - count
            missing = configure(next(iter(plans.values()))[0])[1] - count
            shape["mlp_dim"] = max(8, config.mlp_dim + 8 * round(missing / per_unit / 8))
        plans[spec] = shape, int8

    rows: list[dict[str, Any]] = []
    for name, (shape, int8) in plans.items():
        (config, count), losses, recalls = configure(shape), [], []
        for seed in range(options.seeds):
            label = f"{name}, seed {seed}"
            run = notebook.train(label, architecture=shape, seed=seed)
            rescore = partial(_val_loss_in_8_bits, run["out"], base)
            losses.append(
                notebook.once(f"scoring {label}", run["out"], rescore) if int8 else run["val_loss"]
            )
            task = partial(recall, config, options.recall_steps, seed, int8, device)
            key = [asdict(config), options.recall_steps, seed, int8]
            recalls.append(notebook.once(f"recall of {label}", key, task))
        model = random_model(replace(config, context=LONG + 256), device, dtype)
        row = {
            "name": name,
            "parameters": count,
            "val_loss": spread(losses),
            "recall": spread(recalls),
        }
        row["cache_bytes_per_token"] = token_bytes(model, 8 * int8)
        row["cache_growth"] = growth(model, 8 * int8)
        row["chats_per_gb"] = 10**9 // max(1, measure(model, 1, LONG, 8 * int8))
        for length, context in (("short", SHORT), ("long", LONG)):
            fast = timed_compile(options.compile, device)
            timing = partial(_best_rates, model, context, int8, fast)
            key = [asdict(config), int8, context]
            row[length] = notebook.once(f"timing {name} at {context:,} tokens", key, timing)
        for key_name in ("val_loss", "recall"):
            row[f"{key_name}_difference"] = difference(row[key_name], (rows or [row])[0][key_name])  # type: ignore[arg-type]
        rows.append(row)

    title = (
        f"{run['step']:,} steps, {counted(options.seeds, 'seed')}; "
        f"{device_name(device)}, {dtype_name(dtype)}"
    )
    result = {"title": title, "rows": rows, "plot": str(notebook.folder / "compare.png")}
    _plot(rows, title, notebook.folder / "compare.png")
    write_json(notebook.folder / "compare.json", result)
    return result


def _plot(rows: list[dict[str, Any]], title: str, path: Path) -> None:
    names, colours = [row["name"] for row in rows], [f"C{i}" for i in range(len(rows))]
    with figure(path, 4, title, width=3, height=1.5 + 0.4 * len(rows), sharey=True) as panels:
        loss, memory, chats, speed = panels
        for axes, key, factor in ((loss, "val_loss", 1), (memory, "recall", 100)):
            for y, (row, colour) in enumerate(zip(rows, colours, strict=True)):
                axes.plot(
                    [factor * row[key][end] for end in ("min", "max")], [y, y], "|-", color=colour
                )
                axes.plot(factor * row[key]["mean"], y, "o", color=colour, markersize=8)
        loss.set(title="validation loss\n(lower is better)", xlabel="mean and range over seeds")
        memory.set(
            title="long-range recall\n(higher is better)",
            xlabel="% right; dotted: chance",
            xlim=(0, 105),
        )
        memory.axvline(100 * CHANCE, color="gray", linestyle=":")
        for axes, values in (
            (chats, [row["chats_per_gb"] for row in rows]),
            (speed, [row["long"]["decode_tokens_per_second"] for row in rows]),
        ):
            axes.bar_label(
                axes.barh(range(len(rows)), values, color=colours), fmt="{:,.0f}", padding=3
            )
            axes.set(xlim=(0, 1.35 * max(*values, 1)), xticks=[])
        counts = [max(1, row["chats_per_gb"]) for row in rows]
        chats.set(title=f"chats per GB\nat {LONG:,} tokens", xlabel="log scale", xscale="log")
        chats.set(xlim=(min(counts) / 3, max(counts) * 9), xticks=[])
        chats.minorticks_off()
        speed.set(title=f"decode tokens/s\n{ROWS} rows of {LONG:,} tokens")
        loss.set(yticks=range(len(rows)), yticklabels=names)
        loss.invert_yaxis()


def show(result: dict[str, Any]) -> str:
    def against_first(row: dict[str, Any], key: str, style: str) -> str:
        x, gap = row[key], row[f"{key}_difference"]
        verdict = "no difference" if gap is None else f"{gap:+{style}}"
        verdict = "one seed: unknown" if len(x["seeds"]) == 1 else verdict
        text = f"{x['mean']:{style}} ± {(x['max'] - x['min']) / 2:{style}}"
        return text if row is result["rows"][0] else f"{text} ({verdict})"

    def per_token(row: dict[str, Any]) -> str:
        most = row["cache_growth"]["windows"]
        return f"{row['cache_bytes_per_token']:,}" + (f" ({most:,} in windows)" if most else "")

    def both(row: dict[str, Any], phase: str) -> str:
        return " / ".join(f"{row[n][f'{phase}_tokens_per_second']:,.0f}" for n in ("short", "long"))

    header = [
        "",
        "validation loss",
        "recall",
        "parameters",
        "cache/token",
        "fixed",
        "chats/GB",
        "prefill/s",
        "decode/s",
    ]
    rows = [
        [
            r["name"],
            against_first(r, "val_loss", ".3f"),
            against_first(r, "recall", ".0%"),
            f"{r['parameters']:,}",
            per_token(r),
            f"{r['cache_growth']['fixed']:,}",
            f"{r['chats_per_gb']:,}",
            both(r, "prefill"),
            both(r, "decode"),
        ]
        for r in result["rows"]
    ]
    legend = (
        f"± is half the range over seeds; brackets compare with the first row. Rates are at "
        f"{SHORT} / {LONG:,} tokens, and chats have {LONG:,}."
    )
    return f"{result['title']}\n\n{table(header, rows)}\n\n{legend}"
