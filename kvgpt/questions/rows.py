"""A file of questions: JSON Lines, JSON or CSV."""

import io
import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvgpt.common.errors import UserError
from kvgpt.common.files import parse_object, read_text
from kvgpt.data.tables import Record, read_table
from kvgpt.decoding.chat import Message
from kvgpt.tokens.tokenizer import require_unicode

LIMIT = 200_000_000  # characters
KEYS = ("context", "prompt", "messages", "answer")
# Names that a context goes by elsewhere. To pass over one would ask its questions blind.
OTHER_NAMES = {"passage", "text", "document", "article", "story", "paragraph", "background"}
EXAMPLE = '{"context": "The code is 7312.", "prompt": "The code is", "answer": "7312"}'


@dataclass(frozen=True)
class Question:
    name: str  # for messages, such as "questions.csv line 7"
    answers: tuple[str, ...]  # any one of them is right
    prompt: str | list[Message]
    context: str = ""


def read_questions(path: Path) -> list[Question]:
    text, kind = read_text(path, LIMIT), path.suffix.lower()
    if text.lstrip().startswith("[") and kind not in (".csv", ".tsv"):
        rows = parse_object(f'{{"rows": {text}}}', path, parse_float=str)["rows"]
        return parse_questions((f"{path} record {i}", row) for i, row in enumerate(rows, 1))
    if text.lstrip().startswith("{") or kind in (".jsonl", ".ndjson", ".json"):
        return parse_questions(_json_lines(text, path))
    table = read_table(
        io.StringIO(text), str(path), "answer", "\t" if kind == ".tsv" else ",", KEYS
    )
    try:
        cells = [(f"{path} line {number}", row) for number, row in table]
    except UserError as error:
        advice = "it needs a header with answer and prompt"
        raise UserError(
            str(error).replace("pass --column with a name from its header", advice)
        ) from None
    return parse_questions(cells)


def _json_lines(text: str, path: Path) -> Iterator[tuple[str, Record]]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield (
                f"{path} line {number}",
                parse_object(line, f"{path} line {number}", parse_float=str),
            )


def parse_questions(rows: Iterable[tuple[str, Any]]) -> list[Question]:
    questions = []
    for name, row in rows:
        try:
            if not isinstance(row, dict):
                raise UserError(f"it must be an object, such as {EXAMPLE}")
            cells = {str(key).strip().lower(): x for key, x in row.items() if x not in (None, "")}
            if any(str(value).strip() for value in cells.values()):
                questions.append(_question(name, cells))
        except UserError as error:
            raise UserError(f"{name}: {error}") from None
    if not questions:
        raise UserError(f"there are no questions: write lines like {EXAMPLE}")
    return questions


def _question(name: str, cells: dict[str, Any]) -> Question:
    if ("prompt" in cells) == ("messages" in cells):
        raise UserError(f'it needs either a "prompt" or "messages", and has {[*cells]!s:.200}')
    if "context" not in cells and (unread := OTHER_NAMES & cells.keys()):
        raise UserError(f'{min(unread)!r} would not be read: name it "context", or remove it')
    given = cells.get("answer")
    if isinstance(given, str) and re.match(r'\s*\[\s*"', given):  # a list, in a cell of a table
        with suppress(ValueError, RecursionError):
            given = json.loads(given, parse_float=str)
    answers = tuple(_answer(x) for x in (given if isinstance(given, list) and given else [given]))
    prompt = _text(cells, "prompt") if "prompt" in cells else _messages(cells["messages"])
    return Question(name, answers, prompt, _text(cells, "context"))


def _answer(value: Any) -> str:
    is_number = (
        isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < math.inf
    )
    if not (is_number or (isinstance(value, str) and value.strip())):
        raise UserError('it needs an "answer": text, a number, or a list of those')
    return require_unicode(str(value).strip(), "its answer")


def _text(cells: dict[str, Any], key: str) -> str:
    if not isinstance(value := cells.get(key, ""), str):
        raise UserError(f"its {key!r} must be text")
    return require_unicode(value.replace("\r\n", "\n"), f"its {key}")


def _messages(value: Any) -> list[Message]:
    if isinstance(value, str):  # from a cell of a table
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            value = None
    well_formed = isinstance(value, list) and all(
        isinstance(x, dict) and all(isinstance(x.get(key), str) for key in ("role", "content"))
        for x in value
    )
    if not well_formed or not value or value[-1]["role"] != "user":
        raise UserError(
            '"messages" must be a list like [{"role": "user", "content": "Why?"}], which ends '
            "with the user's"
        )
    return [{"role": x["role"], "content": x["content"]} for x in value]
