"""A built-in test: plant facts in a long text, and ask for each one afterwards."""

import random
import re
from collections.abc import Sequence
from statistics import mean
from typing import Any

from kvgpt.common import samples
from kvgpt.common.console import table
from kvgpt.common.display import displayed
from kvgpt.common.errors import UserError
from kvgpt.data.corpus import prepare
from kvgpt.decoding.context import context_limit
from kvgpt.model import GPT
from kvgpt.options import Data
from kvgpt.questions import asking
from kvgpt.questions.rows import Question
from kvgpt.tokens.tokenizer import Tokenizer

LENGTHS = (250, 500, 1000)
DEPTHS = (0.05, 0.2, 0.4, 0.6, 0.8, 0.95)  # of the way through a text
THINGS = """anchor barrel bridge candle castle cellar chapel cottage falcon garden harbor kettle
    ladder lantern meadow mirror orchard palace pillow river saddle temple tower tunnel valley
    wagon window""".split()  # noqa: SIM905
MOST_FILLER = 2_000_000  # tokens
# Each fact in a text is of another kind, and ends with a number that cannot be guessed.
FACTS = (
    "The secret code of the {} is",
    "The key to the {} is in locker",
    "The ticket for the {} has the number",
    "The price of the {} in dollars is",
    "The owner of the {} lives in room",
    "The map of the {} is on page",
)
ANSWER_ROOM = 48  # tokens after a text, for a question and its reply


def planted(
    tokenizer: Tokenizer, filler: list[int], length: int, pick: random.Random
) -> list[Question]:
    """Questions on one text of about `length` tokens, with a fact at each depth."""
    things = pick.sample(THINGS, len(DEPTHS))
    codes = [str(number) for number in pick.sample(range(1000, 10_000), len(DEPTHS))]
    prompts = list(map(str.format, pick.sample(FACTS, len(DEPTHS)), things))
    facts = [f" {prompt} {code}." for prompt, code in zip(prompts, codes, strict=True)]
    room = length - sum(len(tokenizer.encode(fact)) for fact in facts)
    if room < 0:
        raise UserError(f"the six facts alone take {length - room} tokens: give longer --lengths")
    if room > len(filler):
        raise UserError(
            f"there are {len(filler):,} tokens of text to plant them in: give more --data"
        )

    start = pick.randint(0, len(filler) - room)
    text = tokenizer.decode(filler[start : start + room])
    gaps = [match.start() for match in re.finditer(r"\s", text)] or [0]
    ends = [match.end() for match in re.finditer(r"[.!?](?=\s)", text)]
    places = []
    for depth in DEPTHS:  # at the end of a sentence if one is near, or else between words
        wanted = depth * len(text)
        near = [end for end in ends if abs(end - wanted) < 0.04 * len(text)] or gaps
        places.append(min((abs(place - wanted), place) for place in near)[1])
    for place, fact in sorted(zip(places, facts, strict=True), reverse=True):
        text = text[:place] + fact + text[place:]
    return [
        Question(f"{length:,} tokens, {depth:.0%} deep", (code,), f"\n\n{prompt}", text)
        for depth, code, prompt in zip(DEPTHS, codes, prompts, strict=True)
    ]


def filler_from(data: Data, tokenizer: Tokenizer) -> list[int] | None:
    """The start of the user's text, if there is one."""
    if not data.data:
        return None
    text = prepare(data, tokenizer).whole()
    return list(text.windows([0], min(len(text), MOST_FILLER))[0].tolist())


@displayed(lambda result: show_retrieval(result))
def retrieval(
    model: GPT,
    tokenizer: Tokenizer,
    /,
    lengths: Sequence[int] = (),
    texts: int = 4,
    seed: int = 0,
    filler: list[int] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """What `kvgpt eval --retrieval --json` prints. `filler` is the tokens of a long text."""
    longest = context_limit(model, settings.get("context")) - ANSWER_ROOM
    if lengths and max(lengths) > longest:
        raise UserError(
            f"this model has room for texts of up to {longest:,} tokens: lower --lengths"
        )
    shortest = 2 * len(tokenizer.encode(" ".join(FACTS)))  # bytes make for many tokens
    usual = [min(length, longest) for length in LENGTHS if length >= shortest] or [longest]
    lengths = sorted(set(lengths or usual))
    filler, pick = filler or tokenizer.encode(samples.prose()), random.Random(seed)
    questions = [
        question
        for length in lengths
        for _ in range(texts)
        for question in planted(tokenizer, filler, length, pick)
    ]
    room = max(len(tokenizer.encode(f" {question.answers[0]}")) for question in questions) + 2
    settings["max_new_tokens"] = settings.get("max_new_tokens") or room
    result = asking.ask_questions(model, tokenizer, questions, settings)

    right = iter([row["right"] for row in result["results"]])
    grid = [[[next(right) for _ in DEPTHS] for _ in range(texts)] for _ in lengths]
    shares = [[mean(column) for column in zip(*rows, strict=True)] for rows in grid]
    return result | {"lengths": lengths, "depths": DEPTHS, "by_length_and_depth": shares}


def show_retrieval(result: dict[str, Any]) -> str:
    header = ["tokens", *(f"{depth:.0%} deep" for depth in result["depths"])]
    pairs = zip(result["lengths"], result["by_length_and_depth"], strict=True)
    rows = [[f"{length:,}", *(f"{share:.0%}" for share in shares)] for length, shares in pairs]
    return f"{table(header, rows)}\n\n{asking.show(result)}"
