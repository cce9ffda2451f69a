"""An answer of `size` for people: one model in full, or several in a table."""

from typing import Any

from kvgpt.cache.layout import growth_rows
from kvgpt.common.console import facts, table
from kvgpt.common.units import format_bytes


def both(count: float) -> str:
    return f"{format_bytes(count)} ({format_bytes(count, binary=True)})"


def side_by_side(names: list[str], answers: list[dict[str, Any]], tokens: list[int]) -> str:
    fits = any(a["sequences"] is not None for a in answers)
    columns: dict[str, list[Any]] = {
        "": names,
        "kind": [a["kind"] for a in answers],
        "KV heads": [a["kv_heads"] for a in answers],
        "bytes per token": [f"{a['bytes_per_token']:,}" for a in answers],
    }
    growths = [a.get("cache_growth") for a in answers]
    if any(growth and growth["fixed"] for growth in growths):
        columns["fixed bytes"] = [f"{x['fixed']:,}" if x else "unknown" for x in growths]
    columns["tokens"] = [f"{n:,}" for n in tokens]
    columns["per chat"] = [both(a["bytes_per_sequence"]) for a in answers]
    if fits:
        counts = [a["sequences"] for a in answers]
        columns["chats"] = ["no limit" if n is None else f"{n:,}" for n in counts]
    return table(list(columns), [list(row) for row in zip(*columns.values(), strict=True)])


def describe(a: dict[str, Any]) -> str:
    if a["kind"] == "none":
        return "\n".join(["no KV cache", *a["notes"]])
    rows = [
        ("attention", a["kind"]),
        ("per token", f"{a['formula']} = {a['bytes_per_token']:,} bytes"),
    ]
    rows += [("" if i else "from", source) for i, source in enumerate(a["sources"])]
    if a["fixed_formula"]:
        rows.append(("fixed", a["fixed_formula"]))
    rows += growth_rows(a["cache_growth"])
    rows.append(("per chat", f"{both(a['bytes_per_sequence'])} at {a['tokens']:,} tokens"))
    each = " on each GPU" if a["tp"] > 1 else ""
    if each:
        split = f"{a['bytes_per_token_per_gpu']:,} bytes per token{each}"
        rows.append((f"{a['tp']} GPUs", f"{split}, {a['bytes_per_token_all_gpus']:,} in all"))
    if a["weight_bytes"]:
        rows.append(("weights", "about " * a["weights_estimated"] + both(a["weight_bytes"])))
    if a["cache_memory_per_gpu"] is not None:
        longest = "any number of" if a["max_tokens"] is None else f"up to {a['max_tokens']:,}"
        rows.append(("cache memory", both(a["cache_memory_per_gpu"]) + each))
        rows.append(("fits", f"{a['sequences']:,} chats of {a['tokens']:,} tokens; "
                             f"{a['chats']:,} can have {longest} tokens each"))  # fmt: skip
    reads = f"{a['chats']:,} caches{' and the weights' if a['weight_bytes'] else ''}"
    least = f", at least {1000 * a['min_step_seconds']:,.1f} ms" if a["min_step_seconds"] else ""
    rows.append(
        ("decode step", f"reads {reads}: {format_bytes(a['bytes_per_step_per_gpu'])}{each}{least}")
    )
    ratio = a["gpu_operations_per_byte"]
    busy = f"; the GPU needs {ratio:,.0f} to stay busy" if ratio else ""
    rows.append(("intensity", f"{a['operations_per_byte']:,.3g} operations per cache byte{busy}"))
    parts = [facts(rows), "\n".join(a["notes"])]
    if others := a["alternatives"]:
        names = ["this model" if o["kv_heads"] == a["kv_heads"] else "if it were" for o in others]
        parts.insert(1, side_by_side(names, others, [a["tokens"]] * len(others)))
    return "\n\n".join(filter(None, parts))
