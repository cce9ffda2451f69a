"""`kvgpt size` for one model or several, and its plot."""

from pathlib import Path
from typing import Any

from kvgpt.cache.layout import Layout
from kvgpt.common.console import printable
from kvgpt.options import SizeOptions
from kvgpt.size.answer import answer, find_layout, number_bytes
from kvgpt.size.words import describe, side_by_side


def plot(path: Path, layouts: dict[str, Layout], tokens: int, stored: tuple[float, int]) -> None:
    from kvgpt.common.plots import figure

    lengths = [tokens * i // 200 for i in range(201)]
    with figure(path, 1, "KV cache of one chat") as (axes,):
        for name, layout in layouts.items():
            axes.plot(
                lengths, [layout.sequence_bytes(n, *stored) / 1e9 for n in lengths], label=name
            )
        axes.set(xlabel="tokens of context", ylabel="GB")
        axes.legend()


def run_size(options: SizeOptions, echo: bool) -> dict[str, Any]:
    layouts = {name: find_layout(name or None, options) for name in options.models or [""]}
    answers: list[dict[str, Any]] = [answer(x, options) | {"model": n} for n, x in layouts.items()]
    tokens, first, several = [a["tokens"] for a in answers], answers[0], len(answers) > 1
    if echo and several:
        notes = [f"{a['model']}: {line}" for a in answers for line in a["notes"]]
        print(printable("\n".join([side_by_side(list(layouts), answers, tokens), *notes])))
    elif echo:
        print(printable(describe(first)))
    if options.plot:
        if not several and first["alternatives"]:
            own = layouts.popitem()[1]
            for other in first["alternatives"]:
                heads = other["kv_heads"]
                name = f"{other['kind']}, {heads} KV"
                layouts[name] = own if heads == first["kv_heads"] else own.with_kv_heads(heads)
        plot(Path(options.plot), layouts, max(tokens), number_bytes(options))
    return {"models": answers} if several else first
