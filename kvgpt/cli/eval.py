"""`kvgpt eval`: the loss on some text, a file of questions, or planted facts."""

from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from kvgpt.common.console import facts, printable
from kvgpt.common.errors import UserError
from kvgpt.common.units import format_bytes
from kvgpt.data.corpus import prepare
from kvgpt.data.sources import require_effect
from kvgpt.evaluate import evaluate
from kvgpt.eviction.evictor import find_policy
from kvgpt.load import load_source
from kvgpt.options import Data, EvalOptions, Shrinking
from kvgpt.questions import asking
from kvgpt.questions.planting import filler_from, retrieval, show_retrieval
from kvgpt.questions.rows import read_questions


def _require_one_job(options: EvalOptions) -> None:
    given = {
        x.name
        for x in fields(options)
        if getattr(options, x.name) != getattr(EvalOptions(), x.name)
    }
    others = {"lengths", "texts", "seed"}
    if options.questions:
        job, others = "--questions", others | {"retrieval", *(x.name for x in fields(Data))}
        others.remove("special_tokens")
    elif options.retrieval:
        job, others = "--retrieval", set()
    elif options.data:
        job, others = "the loss on --data", others | {"max_new_tokens"}
    else:
        raise UserError(
            "name the text to evaluate on with --data, or give --questions or --retrieval"
        )
    for name in sorted(given & others):
        raise UserError(f"--{name.replace('_', '-')} has no effect on {job}: drop it")


def run_eval(options: EvalOptions, echo: bool) -> dict[str, Any]:
    _require_one_job(options)
    require_effect(options)
    find_policy(options.evict)
    questions = read_questions(Path(options.questions)) if options.questions else None
    model, tokenizer = load_source(options)
    cache: dict[str, Any] = options.only(Shrinking) | {"compile": options.compile}
    settings = cache | {"context": options.context, "max_new_tokens": options.max_new_tokens}
    settings["special_tokens"] = options.special_tokens

    if questions:
        result = asking.ask_questions(model, tokenizer, questions, settings)
        shown = asking.show(result)
    elif options.retrieval:
        filler, lengths = filler_from(options, tokenizer), options.lengths
        result = retrieval(
            model, tokenizer, lengths, options.texts, options.seed, filler, **settings
        )
        shown = show_retrieval(result)
    else:
        text = prepare(options, tokenizer).whole()
        if text.chats and not tokenizer.chat_template:
            raise UserError(
                "the data holds chats, and this model has no chat template: tune it on chats "
                "first, or name a column of text with --column"
            )
        score = evaluate(model, tokenizer, text, options.context, show_progress=True, **cache)
        if not score.loss < float("inf"):
            raise UserError(f"the loss is {score.loss}: try --dtype float32")
        result = asdict(score)
        shown = facts([
            ("loss", f"{score.loss:,.6g}"),
            ("bits per byte", f"{score.bits_per_byte:,.6g}"),
            ("perplexity", f"{score.perplexity:,.6g}"),
            ("tokens", f"{score.tokens:,}" + (", in the replies" if text.chats else "")),
            ("cache", f"{format_bytes(score.cache_bytes_used)} at the most, for one window"),
            ("path", score.path),
        ])  # fmt: skip
    if echo:
        print(printable(shown))
    return result
