"""Read each context once, cut its cache if asked to, and answer its questions side by side."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from statistics import mean
from typing import Any, NamedTuple

import torch

from kvgpt.cache.describe import measure
from kvgpt.common.console import facts, progress, table
from kvgpt.common.display import displayed
from kvgpt.common.errors import UserError
from kvgpt.common.prefix import common_prefix
from kvgpt.common.tidy import leaving_no_trace
from kvgpt.common.units import counted, format_bytes
from kvgpt.data.chats import Chat
from kvgpt.data.replies import prompt_encoder
from kvgpt.decoding.context import context_limit
from kvgpt.decoding.report import Report
from kvgpt.decoding.session import Session
from kvgpt.decoding.texts import Texts
from kvgpt.generate import decode_step, generation_loop
from kvgpt.model import GPT
from kvgpt.options import Generating, build
from kvgpt.questions.rows import Question, parse_questions
from kvgpt.tokens.tokenizer import Tokenizer

MOST_ROWS = 8  # questions at once
ROWS_BYTES = 2**30  # that their caches may take
SPARE_TOKENS = 24  # in a reply, beyond its answer's
MISSES_SHOWN = 10


class Encoded(NamedTuple):
    question: Question
    tokens: list[int]
    context: int  # how many of them are read before the question is seen


def _encode(question: Question, encode: Callable[[str | Chat], list[int]]) -> Encoded:
    prompt, context = question.prompt, question.context
    if not context.strip():
        return Encoded(question, encode(prompt), 0)
    text = context.rstrip()
    if isinstance(prompt, str):
        # A space belongs to the word after it. With none between the two, a new line parts them.
        gap = context[len(text) :] or ("" if prompt[0].isspace() else "\n")
        first, whole = encode(text), encode(text + gap + prompt)
        return Encoded(question, whole, min(common_prefix(first, whole), len(whole) - 1))

    # The context opens the user's first message.
    at = next(i for i, message in enumerate(prompt.messages) if message["role"] == "user")
    before, opening, after = prompt.messages[:at], prompt.messages[at], prompt.messages[at + 1 :]
    whole, alone = (
        encode(replace(prompt, messages=[*before, opening | {"content": content}, *after]))
        for content in (f"{text}\n\n{opening['content']}", text)
    )
    return Encoded(question, whole, common_prefix(alone, whole))


def interval(right: int, count: int) -> tuple[float, float]:
    """Wilson's 95% interval for a share."""
    z, share = 1.96, right / count
    middle = share + z**2 / (2 * count)
    half = z * math.sqrt(share * (1 - share) / count + z**2 / (4 * count**2))
    low, high = ((middle + sign * half) / (1 + z**2 / count) for sign in (-1, 1))
    return max(0.0, low), min(1.0, high)


def _as_read(text: str) -> str:
    """The same whatever its case, its kind of space, or the way that its accents are stored."""
    spaced = re.sub(r"\s", " ", text)
    return unicodedata.normalize("NFC", spaced.casefold())


def _is_right(question: Question, reply: str) -> bool:
    return any(_as_read(answer) in _as_read(reply) for answer in question.answers)


@displayed(lambda result: show(result))
def ask(
    model: GPT, tokenizer: Tokenizer, /, rows: list[dict[str, Any]], **settings: Any
) -> dict[str, Any]:
    """What `kvgpt eval --questions --json` prints. `settings` are its flags, such as keep=0.25."""
    named = ((f"question {number}", row) for number, row in enumerate(rows, 1))
    return ask_questions(model, tokenizer, parse_questions(named), settings)


def ask_questions(
    model: GPT, tokenizer: Tokenizer, questions: list[Question], settings: dict[str, Any]
) -> dict[str, Any]:
    longest_answer = max(len(tokenizer.encode(x)) for q in questions for x in q.answers)
    usual = {"temperature": 0, "max_new_tokens": longest_answer + SPARE_TOKENS}
    options = build(Generating, usual | {key: x for key, x in settings.items() if x is not None})
    encode, encoded = prompt_encoder(tokenizer, options.special_tokens), []
    for question in questions:
        try:
            encoded.append(_encode(question, encode))
        except UserError as error:
            raise UserError(f"{question.name}: {error}") from None
    limit = context_limit(model, options.context)
    groups: dict[tuple[int, ...], list[int]] = defaultdict(list)  # by context
    for index, (question, tokens, context) in enumerate(encoded):
        needed = len(tokens) + min(len(tokenizer.encode(f" {x}")) for x in question.answers) - 1
        if needed > limit:
            raise UserError(
                f"{question.name} takes {needed:,} tokens with its answer, and the context holds "
                f"{limit:,}"
            )
        groups[tuple(tokens[:context])].append(index)

    # A question with no context is cut like any prompt, so it counts as a context here.
    asked = max(len(x.tokens) - x.context if x.context else 0 for x in encoded)
    read = max(x.context or len(x.tokens) for x in encoded)
    length = read + asked + options.max_new_tokens
    fitting = ROWS_BYTES // max(1, measure(model, 1, min(length, limit)))
    rows = max(1, min(MOST_ROWS, fitting, max(map(len, groups.values()))))
    if options.compile is None and len(questions) > rows:  # one warm-up serves them all
        options = build(Generating, vars(options) | {"compile": model.embed.weight.is_cpu or None})

    results: dict[int, dict[str, Any]] = {}
    with (
        leaving_no_trace(model),
        torch.inference_mode(),
        progress("asking", len(questions)) as advance,
    ):
        session = Session(model, tokenizer, options, rows, length, decode_step, asked)
        for context_tokens, indices in groups.items():
            session.cached = [[] for _ in range(rows)]
            session.refill(0, list(context_tokens))
            restore = session.saved(0)
            for start in range(0, len(indices), rows):
                some = indices[start : start + rows]
                for row in range(rows):
                    restore(row)
                report = _answer(session, [encoded[index] for index in some], rows)
                results |= dict(
                    zip(some, _results(report, [encoded[i] for i in some]), strict=True)
                )
                right = sum(result["right"] for result in results.values())
                advance(len(some), f"{right} of {len(results)} right")
    return _summary([results[index] for index in sorted(results)], len(groups), report)


def _answer(session: Session, some: list[Encoded], rows: int) -> Report:
    """Spare rows repeat the last question, so that every step has one shape."""
    some = some + some[-1:] * (rows - len(some))

    def watch(report: Report, row: int, text: str) -> None:
        completion = report.completions[row]
        if _is_right(some[row].question, completion.text):
            completion.finish_reason = "stop"
        elif len(completion.tokens) > session.context:  # to go on would drop half of the context
            completion.finish_reason = "length"

    prompts = [x.tokens for x in some]
    return generation_loop(session, Texts(session, prompts, watch, is_reply=True, prepared=True))


def _results(report: Report, some: list[Encoded]) -> list[dict[str, Any]]:
    each = zip(some, report.completions, report.bytes_by_row(), report.lengths(), strict=False)
    return [
        {
            "name": x.question.name,
            "question": x.question.asked,
            "answers": list(x.question.answers),
            "reply": row.text,
            "right": _is_right(x.question, row.text),
            "cache_bytes_used": held,
            "cache_bytes_uncut": report.row_bytes(length),
        }
        for x, row, held, length in each
    ]


def _summary(results: list[dict[str, Any]], contexts: int, last: Report) -> dict[str, Any]:
    right = sum(result["right"] for result in results)
    return {
        "accuracy": right / len(results),
        "interval": interval(right, len(results)),
        "right": right,
        "questions": len(results),
        "contexts": contexts,
        "cache_bytes_used": mean(result["cache_bytes_used"] for result in results),
        "cache_bytes_uncut": mean(result["cache_bytes_uncut"] for result in results),
        "policy": last.policy,
        "path": last.path,
        "results": results,
        "misses": [result for result in results if not result["right"]],
    }


def show(r: dict[str, Any]) -> str:
    low, high = r["interval"]
    held = f"{format_bytes(r['cache_bytes_used'])} for each question, on average"
    if r["policy"]:
        held += (
            f": {r['cache_bytes_used'] / r['cache_bytes_uncut']:.0%} of it uncut ({r['policy']})"
        )
    parts = [
        facts([
            ("right", f"{r['right']:,} of {r['questions']:,}: {r['accuracy']:.1%}"),
            ("95% interval", f"{low:.1%} to {high:.1%}"),
            ("cache", held),
            ("read", f"{counted(r['contexts'], 'context')}, once each; {r['path']}"),
        ])
    ]  # fmt: skip
    if misses := r["misses"]:
        rows = [
            [miss["name"], " or ".join(miss["answers"])[:40], repr(miss["reply"][:40])]
            for miss in misses[:MISSES_SHOWN]
        ]
        parts.append(table(["missed", "answer", "reply"], rows))
    if len(misses) > MISSES_SHOWN:
        parts.append(f"--json lists all {len(misses):,} misses.")
    return "\n\n".join(parts)
