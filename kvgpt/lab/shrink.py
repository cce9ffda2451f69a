"""`kvgpt shrink`: every way to make a trained model's cache smaller, and what each one costs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from kvgpt.common import samples
from kvgpt.common.console import note, quiet, table
from kvgpt.common.device import device_name, dtype_name
from kvgpt.common.display import displayed
from kvgpt.common.errors import UserError
from kvgpt.common.plots import figure, log_axis
from kvgpt.common.units import format_bytes
from kvgpt.convert.calibration import as_split, calibration_text
from kvgpt.convert.command import CONTEXT, merge_heads, target_config
from kvgpt.data.sources import require_effect
from kvgpt.decoding.context import context_limit
from kvgpt.evaluate import evaluate
from kvgpt.eviction.holding import FIRST
from kvgpt.eviction.policies import POLICIES
from kvgpt.lab.bench import Decoder, timed_compile
from kvgpt.load import changed_config, load_source
from kvgpt.model import GPT
from kvgpt.options import ConvertOptions, ShrinkOptions
from kvgpt.questions.planting import ANSWER_ROOM, filler_from, retrieval
from kvgpt.storage.weights import assemble
from kvgpt.tokens.tokenizer import Tokenizer

TOKENS, ROWS, NEW_TOKENS = 1000, 8, 32


@dataclass(frozen=True)
class Way:
    family: str  # those of one family are joined by a line
    name: str
    model: Callable[[], GPT]
    cache: dict[str, Any] = field(default_factory=dict)


def _changed(model: GPT, **changes: Any) -> GPT:
    return assemble(changed_config(model, changes), model.state_dict(), "the model")


def _converted(model: GPT, tokenizer: Tokenizer, heads: int, seed: int) -> GPT:
    target_config(model.config, heads)
    weights = {name: x.float() for name, x in model.state_dict().items()}
    exact, options = (
        assemble(model.config, weights, "the model"),
        ConvertOptions(n_kv_head=heads, seed=seed),
    )
    context = min(CONTEXT, model.config.context)
    text = calibration_text(
        exact, tokenizer, options, -(-options.calibration_tokens // context), context
    )
    return merge_heads(exact, heads, "fitted", text.text).to(model.embed.weight.dtype)


def all_ways(
    model: GPT, tokenizer: Tokenizer, options: ShrinkOptions, tokens: int
) -> Iterator[Way]:
    def same() -> GPT:
        return model

    plain = "grouped" if model.config.attention == "sinks" else model.config.attention
    yield Way("whole", "whole", same)
    yield Way("int8", "8 bits", same, {"int8_cache": True})
    yield Way("int4", "4 bits", same, {"int4_cache": True})
    for share in options.shares:
        window = max(FIRST + 1, round(share * tokens))
        yield Way(
            "window",
            f"window of {window}",
            partial(_changed, model, attention=plain, window=window),
        )
        sinks = partial(_changed, model, attention="sinks", window=window - FIRST)
        yield Way("sinks", f"{FIRST} sinks + {window - FIRST}", sinks)
        for policy in POLICIES:
            yield Way(policy, f"{policy} {share:g}", same, {"keep": share, "evict": policy})
    share = options.shares[0]
    yield Way("reread+int4", f"reread {share:g}, 4 bits", same, {"keep": share, "int4_cache": True})
    own = model.config.n_kv_head
    if fewer := [heads for heads in range(1, own) if own % heads == 0]:
        heads = min(fewer, key=lambda heads: abs(heads / own - share))
        make = partial(_converted, model, tokenizer, heads, options.seed)
        yield Way("convert", f"{own} KV heads to {heads}", make)


def measure_way(
    way: Way, tokenizer: Tokenizer, filler: list[int], tokens: int, options: ShrinkOptions
) -> dict[str, Any]:
    model = way.model()
    cache: dict[str, Any] = way.cache | {
        "compile": timed_compile(options.compile, model.embed.weight.device)
    }
    text = as_split(filler)
    score = evaluate(model, tokenizer, text, tokens, options.texts * tokens, **cache)
    found = retrieval(model, tokenizer, [tokens], options.texts, options.seed, filler, **cache)
    decoder = Decoder(model, tokenizer, filler[:tokens], ROWS, NEW_TOKENS, **cache)
    return {
        "family": way.family,
        "name": way.name,
        "cache_bytes_used": found["cache_bytes_used"],
        "perplexity": score.perplexity,
        "accuracy": found["accuracy"],
        "interval": found["interval"],
        "decode_tokens_per_second": max(decoder.rate() for _ in range(3)),
    }


@displayed(lambda result: show(result))
def shrink(options: ShrinkOptions) -> dict[str, Any]:
    require_effect(options)
    families = ["int8", "int4", "window", "sinks", *POLICIES, "reread+int4", "convert"]
    for name in set(options.ways) - set(families):
        raise UserError(f"there is no way {name!r:.60}: choose from {', '.join(families)}")
    model, tokenizer = load_source(options)
    room = min(context_limit(model, None), model.config.context) - ANSWER_ROOM
    tokens = options.tokens or min(TOKENS, room)
    filler = filler_from(options, tokenizer) or tokenizer.encode(samples.prose())

    rows, skipped = [], {}
    for way in all_ways(model, tokenizer, options, tokens):
        if way.family in ("whole", *(options.ways or families)):
            note(f"measuring {way.name}")
            try:
                with quiet():
                    rows.append(measure_way(way, tokenizer, filler, tokens, options))
            except UserError as error:
                if not rows:
                    raise
                skipped[way.name] = str(error)

    weight = model.embed.weight
    title = (
        f"{Path(str(options.model)).name}, texts of {tokens:,} tokens; "
        f"{device_name(weight.device)}, {dtype_name(weight.dtype)}"
    )
    _plot(rows, title, Path(options.plot))
    result = {"title": title, "tokens": tokens, "facts": 6 * options.texts}
    return result | {"rows": rows, "skipped": skipped, "plot": options.plot}


def _plot(rows: list[dict[str, Any]], title: str, path: Path) -> None:
    whole, fastest = rows[0], max(row["decode_tokens_per_second"] for row in rows)
    with figure(path, 3, title, width=4.4, height=4.6, sharex=True) as panels:
        quality, recall, speed = panels
        for number, family in enumerate(dict.fromkeys(row["family"] for row in rows)):
            line = [row for row in rows if row["family"] == family]
            held = [100 * row["cache_bytes_used"] / whole["cache_bytes_used"] for row in line]
            look = {"color": "k" if family == "whole" else f"C{number - 1}", "markersize": 7}
            look["marker"] = "osD^v<>PX*h"[number % 11]
            label = family if len(line) > 1 else line[0]["name"]
            rise = [max(0.0, 100 * (row["perplexity"] / whole["perplexity"] - 1)) for row in line]
            quality.plot(held, rise, label=label, clip_on=False, **look)
            recall.plot(held, [100 * row["accuracy"] for row in line], **look)
            speed.plot(held, [row["decode_tokens_per_second"] for row in line], **look)
        quality.set(title=f"% added to a perplexity of {whole['perplexity']:.1f}")
        quality.set_yscale("symlog", linthresh=1)
        quality.yaxis.set_major_formatter("{x:,.0f}")
        quality.set_ylim(bottom=0)
        recall.set(title="% of planted facts found", ylim=(-4, 104))
        speed.set(title=f"decode tokens/s, {ROWS} rows", ylim=(0, 1.1 * fastest))
        for axes in panels:
            log_axis(axes.xaxis, [6, 12, 25, 50, 100])
            axes.set(xlabel=f"% of the whole cache's {format_bytes(whole['cache_bytes_used'])}")
        quality.figure.legend(loc="outside lower center", ncols=6)


def show(result: dict[str, Any]) -> str:
    whole = result["rows"][0]
    rows = [
        [
            row["name"],
            format_bytes(row["cache_bytes_used"]),
            f"{row['cache_bytes_used'] / whole['cache_bytes_used']:.0%}",
            f"{row['perplexity']:,.2f}",
            "{:.0%} ({:.0%} to {:.0%})".format(row["accuracy"], *row["interval"]),
            f"{row['decode_tokens_per_second']:,.0f}",
        ]
        for row in result["rows"]
    ]
    header = ["", "held", "of whole", "perplexity", f"of {result['facts']} facts", "decode/s"]
    notes = [f"{name} is left out: {why}" for name, why in result["skipped"].items()]
    if whole["accuracy"] < 0.25:
        notes.append(
            "The whole cache finds few facts, so with this model that column tells nothing."
        )
    return "\n\n".join([result["title"], table(header, rows), *notes])
