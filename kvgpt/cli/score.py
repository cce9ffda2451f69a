"""`kvgpt score`: `eval` for several models and cache settings, in one table."""

import json
from dataclasses import fields
from typing import Any

from kvgpt.cli.eval import run_eval
from kvgpt.common.console import note, printable, table
from kvgpt.common.errors import UserError
from kvgpt.common.units import format_bytes
from kvgpt.eviction.evictor import find_policy
from kvgpt.load import changed_config, load_config
from kvgpt.options import EvalOptions, ScoreOptions, Shrinking, build, parse_settings
from kvgpt.storage.weights import skeleton

SHORT_NAMES = {"whole": [], "int8": ["int8_cache=true"], "int4": ["int4_cache=true"]}


def _options(options: ScoreOptions, model: str, setting: str) -> EvalOptions:
    words = [x for word in setting.split(":") for x in SHORT_NAMES.get(word.lower(), [word])]
    values = parse_settings(words)
    cache = {item.name: values.pop(item.name) for item in fields(Shrinking) if item.name in values}
    changes = [f"{key}={json.dumps(value)}" for key, value in values.items()]
    shared = {key: x for key, x in vars(options).items() if key not in ("models", "settings")}
    found = build(EvalOptions, shared | cache | {"model": model, "set": changes})
    find_policy(found.evict)
    changed_config(skeleton(load_config(model)), found.changes())
    return found


def run_score(options: ScoreOptions, echo: bool) -> dict[str, Any]:
    if "-" in options.data:
        raise UserError("the text is read once for each row, so save it in a file first")
    if options.data and not (options.context or options.retrieval):  # the same windows for all
        shortest = min(load_config(model).context for model in options.models)
        options = build(ScoreOptions, vars(options) | {"context": min(shortest, 1024)})
    pairs = [(model, setting) for model in options.models for setting in options.settings]
    plans = [_options(options, *pair) for pair in pairs]  # so that a mistake is found first
    rows = []
    for (model, setting), plan in zip(pairs, plans, strict=True):
        note(f"scoring {model}, {setting}")
        result = run_eval(plan, echo=False)
        result.pop("results", None)
        rows.append({"model": model, "setting": setting} | result)
    if echo:
        print(printable(show(rows)))
    return {"rows": rows}


def show(rows: list[dict[str, Any]]) -> str:
    def quality(row: dict[str, Any]) -> list[str]:
        if "accuracy" in row:
            return [f"{row['accuracy']:.1%}", "{:.1%} to {:.1%}".format(*row["interval"])]
        return [f"{row[key]:,.4f}" for key in ("loss", "perplexity", "bits_per_byte")]

    names = (
        ["right", "95% interval"] if "accuracy" in rows[0] else ["loss", "perplexity", "bits/byte"]
    )
    cells = [
        [r["model"], r["setting"], *quality(r), format_bytes(r["cache_bytes_used"])] for r in rows
    ]
    text = table(["model", "cache", *names, "held"], cells)
    if len({row.get("tokens") for row in rows}) > 1:
        text += "\n\nTheir tokenizers differ, so only bits per byte can be compared."
    return text
