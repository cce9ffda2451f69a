"""`kvgpt compare`: train variants on equal terms, and set their quality beside their cost."""

import math
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from kvgpt.cache.describe import growth, measure, token_bytes
from kvgpt.cache.layout import kv_head_choices
from kvgpt.common.device import choose_device, choose_dtype, device_name, dtype_name
from kvgpt.common.display import displayed
from kvgpt.common.errors import UserError
from kvgpt.common.files import write_json
from kvgpt.common.tidy import leaving_no_trace
from kvgpt.common.units import counted
from kvgpt.data.corpus import prepare
from kvgpt.data.vocabulary import choose_tokenizer
from kvgpt.evaluate import evaluate
from kvgpt.lab.bench import rates, timed_compile
from kvgpt.lab.compare_report import LONG, ROWS, SHORT, plot, show
from kvgpt.lab.notebook import Notebook, difference, spread
from kvgpt.lab.recall import FACTS, recall, small_design
from kvgpt.load import load
from kvgpt.model import GPT, VARIANTS, GPTConfig
from kvgpt.options import CompareOptions, TrainOptions, parse_settings
from kvgpt.storage.weights import count_parameters, random_model, skeleton
from kvgpt.training.setup import FRESH_LR, fresh_config

RATE_FACTORS = (1.0, 0.5, 2.0)  # each variant gets the best of these in a short pilot
PILOT_SEED = 2**31
RECALL_RATE = 0.02
LONGER_SEEDS = 2

__all__ = ["compare", "show"]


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


class Plan(NamedTuple):
    shape: dict[str, Any]
    config: GPTConfig
    for_recall: GPTConfig
    int8: bool


def _matched(config: GPTConfig, other: GPTConfig) -> GPTConfig:
    """With its MLPs resized, so that it has about as many parameters as the other."""
    wider = replace(config, mlp_dim=config.mlp_dim + 1)
    count, more, wanted = (count_parameters(skeleton(x)) for x in (config, wider, other))
    units = 8 * round((wanted - count) / (more - count) / 8)
    return replace(config, mlp_dim=max(8, config.mlp_dim + units))


def _plans(options: CompareOptions, base: TrainOptions) -> dict[str, Plan]:
    """All are built here, so that a mistake is found before any training."""
    tokenizer = choose_tokenizer(base.tokenizer, base)
    usual = fresh_config(base, tokenizer)
    known, plans = presets(usual), dict[str, Plan]()
    for spec in (s for item in options.variants for s in (known if item == "all" else [item])):
        name, _, extra = spec.partition(":")
        if name.lower() not in known and name not in known:
            raise UserError(f"there is no variant {name!r}: choose from {', '.join(known)}, or all")
        shape = base.shape() | known.get(name, known.get(name.lower(), {}))
        own = parse_settings(extra.split(":") if extra else [])
        int8 = bool((shape := shape | own).pop("int8", False))
        config = fresh_config(replace(base, architecture=shape), tokenizer)
        small = small_design(config, usual)
        # A variant that names its own size is meant to differ in that.
        if options.match_parameters and plans and not own.keys() & {"mlp_dim", "n_embd", "n_layer"}:
            first = next(iter(plans.values()))
            config, small = _matched(config, first.config), _matched(small, first.for_recall)
            shape["mlp_dim"] = config.mlp_dim
        for each in (config, small):
            skeleton(each)
        plans[spec] = Plan(shape, config, small, int8)
    return plans


def _seeds(options: CompareOptions) -> range:
    return range(options.first_seed, options.first_seed + options.seeds)


def _text(notebook: Notebook, options: CompareOptions, name: str, plan: Plan) -> dict[str, Any]:
    base = notebook.base

    def at(factor: float) -> dict[str, Any]:
        muon, adam = base.muon_lr or FRESH_LR[0], base.adam_lr or FRESH_LR[1]
        return {"architecture": plan.shape, "muon_lr": factor * muon, "adam_lr": factor * adam}

    def pilot(factor: float) -> float:
        short = {"steps": max(1, (base.steps or 1000) // 3), "val_tokens": base.val_tokens // 8 + 1}
        label = f"a pilot of {name}, at {factor:g} times the rate"
        try:
            return float(notebook.train(label, seed=PILOT_SEED, **at(factor), **short)["val_loss"])
        except UserError:  # a high rate can diverge, which only rules it out
            if factor <= 1:
                raise
            return math.inf

    factor = min(RATE_FACTORS, key=pilot) if options.tune else 1.0
    losses = []
    for seed in _seeds(options):
        run = notebook.train(f"{name}, seed {seed}", seed=seed, **at(factor))
        loss = run["val_loss"]
        if plan.int8:
            rescore = partial(_val_loss_in_8_bits, run["out"], base)
            loss = notebook.once(f"scoring {name}, seed {seed}", run["out"], rescore)
        losses.append(loss)
    return {"val_loss": spread(losses), "rate_factor": factor, "steps": run["step"]}


def _recall(notebook: Notebook, options: CompareOptions, name: str, plan: Plan) -> dict[str, Any]:
    device, steps = choose_device(options.device), options.recall_steps

    def curve(steps: int, factor: float, seed: int) -> list[float]:
        settings = steps, factor * RECALL_RATE, seed, plan.int8
        label = f"recall of {name}, seed {seed}, {steps:,} steps at {factor:g} times the rate"
        task = partial(recall, plan.for_recall, *settings, device)
        return notebook.once(label, [asdict(plan.for_recall), settings], task)

    factor = 1.0
    if options.tune:
        factor = max(RATE_FACTORS, key=lambda x: mean(curve(-(-steps // 2), x, PILOT_SEED)))
    curves = [curve(steps, factor, seed) for seed in _seeds(options)]
    again = _seeds(options)[:LONGER_SEEDS] if options.longer > 1 else []
    longer = [mean(curve(steps * options.longer, factor, seed)) for seed in again]
    return {
        "recall": spread(list(map(mean, curves))),
        "recall_by_facts": [
            {"facts": facts} | spread(list(shares))
            for facts, shares in zip(FACTS, zip(*curves, strict=True), strict=True)
        ],
        "recall_longer": spread(longer) if longer else None,
        "recall_rate_factor": factor,
    }


def _cost(notebook: Notebook, options: CompareOptions, name: str, plan: Plan) -> dict[str, Any]:
    device, bits = choose_device(options.device), 8 * plan.int8
    dtype = choose_dtype(options.dtype, device)
    model = random_model(replace(plan.config, context=LONG + 256), device, dtype)
    row: dict[str, Any] = {
        "cache_bytes_per_token": token_bytes(model, bits),
        "cache_growth": growth(model, bits),
        "cache_bytes_per_chat": measure(model, 1, LONG, bits),
        "chats_per_gb": 10**9 // max(1, measure(model, 1, LONG, bits)),
    }
    for length, context in (("short", SHORT), ("long", LONG)):
        fast = timed_compile(options.compile, device)
        timing = partial(_best_rates, model, context, plan.int8, fast)
        key = [asdict(plan.config), plan.int8, context]
        row[length] = notebook.once(f"timing {name} at {context:,} tokens", key, timing)
    return row


@displayed(show)
@leaving_no_trace()
def compare(options: CompareOptions) -> dict[str, Any]:
    notebook, device = Notebook("compare", options), choose_device(options.device)
    rows: list[dict[str, Any]] = []
    for name, plan in _plans(options, notebook.base).items():
        row: dict[str, Any] = {"name": name, "parameters": count_parameters(skeleton(plan.config))}
        for part in (_text, _recall, _cost):
            row |= part(notebook, options, name, plan)
        rows.append(row)
        for key in ("val_loss", "recall"):
            row[f"{key}_difference"] = difference(row[key], rows[0][key])

    title = (
        f"{rows[0]['steps']:,} steps, {counted(options.seeds, 'seed')}; "
        f"{device_name(device)}, {dtype_name(choose_dtype(options.dtype, device))}"
    )
    path = notebook.folder / "compare.png"
    result = {"title": title, "rows": rows, "longer": options.longer, "plot": str(path)}
    plot(rows, title, path)
    write_json(notebook.folder / "compare.json", result)
    return result
