"""`kvgpt paper`: the GQA paper's experiment at small scale, with our fitted method added."""

import shutil
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from kvgpt.cache.layout import kv_head_choices
from kvgpt.common.console import table
from kvgpt.common.errors import UserError
from kvgpt.common.files import write_json
from kvgpt.common.plots import figure
from kvgpt.common.units import counted
from kvgpt.convert.command import convert
from kvgpt.data.corpus import prepare
from kvgpt.data.sources import find_sources
from kvgpt.data.vocabulary import choose_tokenizer
from kvgpt.evaluate import evaluate
from kvgpt.lab.notebook import Notebook, spread
from kvgpt.load import load
from kvgpt.options import ConvertOptions, Data, PaperOptions, TrainOptions
from kvgpt.training.setup import fresh_config

METHODS = ("fitted", "mean", "first", "random")
BUDGETS = (0.0, 0.025, 0.05, 0.1)


def _converted(base: TrainOptions, source: str, out: Path, **how: Any) -> float:
    shutil.rmtree(out, ignore_errors=True)  # an earlier try that was cut short
    data = base.only(Data)
    data["data"] = base.data or [
        str(path) for path in find_sources(base)
    ]  # never the model's own text
    convert(ConvertOptions(model=source, out=str(out), device=base.device, **data, **how))
    model, tokenizer = load(out, base.device, "float32")
    return evaluate(
        model, tokenizer, prepare(base, tokenizer).split()[1], None, base.val_tokens
    ).loss


def paper(options: PaperOptions) -> dict[str, Any]:
    notebook = Notebook("paper", options)
    base, seeds = notebook.base, range(options.seeds)
    config = fresh_config(base, choose_tokenizer(base.tokenizer, base))
    choices = kv_head_choices(config.n_head, config.n_kv_head)
    if len(choices) < 3:
        raise UserError(f"{config.n_head} heads cannot be grouped: use a config with 4 or 8")
    kinds = dict(zip(("MHA", "GQA", "MQA"), choices, strict=True))
    scratch = {
        kind: [
            notebook.train(
                f"{kind}, seed {seed}", architecture=base.shape() | {"n_kv_head": n}, seed=seed
            )
            for seed in seeds
        ]
        for kind, n in kinds.items()
    }
    rows = []
    for kind, method in product(("GQA", "MQA"), METHODS):
        losses: list[list[float]] = [[] for _ in BUDGETS]
        for seed in seeds:
            label, out = (
                f"{kind} by {method}, seed {seed}",
                notebook.folder / f"{kind}-{method}-{seed}",
            )
            how = {"n_kv_head": kinds[kind], "method": method, "seed": seed}
            work = partial(_converted, base, f"{scratch['MHA'][seed]['out']}/latest", out, **how)
            losses[0].append(notebook.once(f"converting to {label}", how, work))
            for budget, found in zip(BUDGETS[1:], losses[1:], strict=True):
                more = {"init": str(out), "budget": budget, "muon_lr": None, "adam_lr": None}
                found.append(
                    notebook.train(f"{label} for {budget:.1%}", seed=1000 + seed, **more)[
                        "val_loss"
                    ]
                )
        rows.append({"kind": kind, "method": method, "losses": [spread(x) for x in losses]})
    baselines = {kind: spread([run["val_loss"] for run in runs]) for kind, runs in scratch.items()}
    result = {"budgets": BUDGETS, "from_scratch": baselines, "rows": rows}
    result["plot"] = str(notebook.folder / "paper.png")
    title = f"From {config.n_head} KV heads to fewer: "
    title += f"mean and range over {counted(options.seeds, 'seed')}"
    with figure(
        notebook.folder / "paper.png", 2, title, width=5, height=4.2, sharey=True
    ) as panels:
        _draw(panels, rows, baselines, kinds)
    write_json(notebook.folder / "paper.json", result)
    return result


def _draw(
    panels: list[Any], rows: list[Any], baselines: dict[str, Any], kinds: dict[str, int]
) -> None:
    shares = [100 * budget for budget in BUDGETS]
    for axes, kind in zip(panels, ("GQA", "MQA"), strict=True):
        for row in (row for row in rows if row["kind"] == kind):
            low, middle, high = ([x[key] for x in row["losses"]] for key in ("min", "mean", "max"))
            (line,) = axes.plot(shares, middle, "o-", label=row["method"])
            axes.fill_between(shares, low, high, color=line.get_color(), alpha=0.2)
        axes.axhline(baselines["MHA"]["mean"], color="black", linestyle="--", label="the MHA model")
        axes.axhline(baselines[kind]["mean"], color="gray", linestyle=":", label="from scratch")
        axes.set(
            title=f"{kind}, {kinds[kind]} KV", xlabel="uptraining (% of the MHA run)", xticks=shares
        )
    panels[0].set(ylabel="validation loss")
    panels[0].legend()


def show(result: dict[str, Any]) -> str:
    def cell(x: dict[str, Any]) -> str:
        return f"{x['mean']:.3f} ± {(x['max'] - x['min']) / 2:.3f}"

    rows = [[row["kind"], row["method"], *map(cell, row["losses"])] for row in result["rows"]]
    header = ["", "method", *(f"{100 * budget:g}%" for budget in BUDGETS)]
    scratch = ", ".join(f"{kind} {cell(x)}" for kind, x in result["from_scratch"].items())
    return f"{table(header, rows)}\n\nFrom scratch: {scratch}."
