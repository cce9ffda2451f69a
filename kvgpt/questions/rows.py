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
from kvgpt.data.chats import Chat, asking_shape, chat_shape, fold, read_chat
from kvgpt.data.tables import TOP, Record, read_table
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
    prompt: str | Chat
    context: str = ""

    @property
    def asked(self) -> str | list[dict[str, Any]]:
        return self.prompt if isinstance(self.prompt, str) else self.prompt.question()[0]


def read_questions(path: Path) -> list[Question]:
    text, kind = read_text(path, LIMIT), path.suffix.lower()
    if text.lstrip().startswith("[") and kind not in (".csv", ".tsv"):
        rows = parse_object(f'{{"rows": {text}}}', path, parse_float=str)["rows"]
        return parse_questions((f"{path} record {i}", row) for i, row in enumerate(rows, 1))
    if text.lstrip().startswith("{") or kind in (".jsonl", ".ndjson", ".json"):
        return parse_questions(_json_lines(text, path))
    # With no answers of their own, the rows are chats, whose last replies are the answers.
    top = ([fold(x) for x in re.split(r'[,;|\t"]', line)] for line in text.split("\n", TOP)[:TOP])
    header = next((cells for cells in top if "answer" in cells or chat_shape(cells)), [])
    has_answers = "answer" in header
    column, separator = "answer" if has_answers else None, "\t" if kind == ".tsv" else ","
    table = read_table(io.StringIO(text), str(path), column, separator, KEYS)
    try:
        cells = [(f"{path} line {number}", row) for number, row in table]
    except UserError as error:
        advice = "it needs a header with answer and prompt"
        raise UserError(
            str(error)
            .replace("pass --column with a name from its header", advice)
            .replace("no column 'text'", "no column 'answer'")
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
    # A prompt with an answer is a text to continue, whatever else the row has.
    unused = ("completion", "instruction") if {"prompt", "answer"} <= cells.keys() else ()
    shape = asking_shape({key: x for key, x in cells.items() if key not in unused})
    has_prompt = "prompt" in cells and "prompt" not in (shape or ())
    if has_prompt == bool(shape):
        raise UserError(f'it needs either a "prompt" or "messages", and has {[*cells]!s:.200}')
    if "context" not in cells and (unread := OTHER_NAMES & cells.keys()):
        raise UserError(f'{min(unread)!r} would not be read: name it "context", or remove it')
    given = cells.get("answer")
    prompt: str | Chat
    if shape:
        # An instruction's context comes after it, as in training, so it cannot be read first.
        context = cells.pop("context", None) if shape[0] == "instruction" else None
        prompt = read_chat(cells | {"context": context}, shape, name)
        messages, reply = prompt.question()
        if messages[-1]["role"] != "user" or (reply and given is not None and len(shape) == 1):
            raise UserError(f'beside an "answer", its "{shape[0]}" must end with the user\'s')
        given = reply if given is None else given
    else:
        prompt = _text(cells, "prompt")
    if isinstance(given, str) and re.match(r'\s*\[\s*"', given):  # a list, in a cell of a table
        with suppress(ValueError, RecursionError):
            given = json.loads(given, parse_float=str)
    answers = tuple(_answer(x) for x in (given if isinstance(given, list) and given else [given]))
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
