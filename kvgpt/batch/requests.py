"""The requests file and the results file: one JSON object a line in each."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvgpt.common.errors import UserError
from kvgpt.common.files import digest, parse_object, read_text
from kvgpt.data.chats import EXTRAS, Chat, asking_shape, read_chat
from kvgpt.options import Decoding, build
from kvgpt.tokens.tokenizer import require_unicode

REQUESTS_LIMIT = 1_000_000_000  # characters


@dataclass(frozen=True)
class Request:
    prompt: str | Chat
    settings: Decoding
    name: str  # for messages, such as "requests.jsonl line 7"
    id: Any = None

    def as_json(self) -> dict[str, Any]:
        """What a result repeats of it. A reply that came with a chat is there for comparison."""
        if isinstance(self.prompt, str):
            return {"id": self.id, "prompt": self.prompt}
        messages, reply = self.prompt.question()
        return {"id": self.id, "messages": messages} | ({"expected": reply} if reply else {})


def _take_prompt(row: dict[str, Any], name: str) -> str | Chat:
    """Remove the keys that say what is asked. The others are settings."""
    if shape := asking_shape(row):
        chat = read_chat(row, shape, name)
        for key in (*shape, *EXTRAS):
            row.pop(key, None)
        if "prompt" in row:
            raise UserError(f'it has both a "prompt" and "{shape[0]}": keep one')
        return chat
    prompt = row.pop("prompt", None)
    if not isinstance(prompt, str):
        raise UserError('it needs a "prompt", which is text, or "messages"')
    return require_unicode(prompt, "its prompt")


def parse_requests(rows: Iterable[tuple[str, dict[str, Any]]], defaults: Decoding) -> list[Request]:
    shared = defaults.only(Decoding)
    requests = []
    for name, row in rows:
        row = {key.strip().lower(): value for key, value in row.items()}
        label = row.pop("id", None)
        try:
            prompt = _take_prompt(row, name)
            own = {key: value for key, value in row.items() if value is not None}
            settings = build(Decoding, shared | own)
            if settings.num_beams > 1 and settings.num_samples > 1:
                raise UserError("beam search gives one answer: drop num_samples or num_beams")
            requests.append(Request(prompt, settings, name, label))
        except UserError as error:
            raise UserError(f"{name}: {error}") from None
    if not requests:
        raise UserError('there are no requests: write lines like {"prompt": "Hello"}')
    return requests


def read_requests(path: Path, defaults: Decoding) -> list[Request]:
    lines = enumerate(read_text(path, REQUESTS_LIMIT).split("\n"), 1)
    named = ((f"{path} line {number}", line) for number, line in lines if line.strip())
    return parse_requests(((name, parse_object(line, name)) for name, line in named), defaults)


def fingerprint(model: object, request: Request) -> str:
    prompt = request.prompt
    asked = prompt if isinstance(prompt, str) else [prompt.messages, prompt.tools]
    return digest([str(model), asked, vars(request.settings)])


def read_results(path: Path, model: object, requests: list[Request]) -> list[dict[str, Any]]:
    """What an interrupted run finished. A last line that was cut short is removed."""
    *lines, cut = path.read_bytes().split(b"\n")
    rows = [parse_object(line.decode("utf-8-sig", "replace"), path) for line in lines]
    expected = {index: fingerprint(model, request) for index, request in enumerate(requests)}
    ours = all(
        "token_ids" in r and expected.get(r.get("index", -1)) == r.get("request", "") for r in rows
    )
    if not ours or not b'{"index"'.startswith(cut[:8]):
        raise UserError(
            f"{path} does not hold results of these weights, flags and requests: "
            "choose another --out"
        )
    os.truncate(path, path.stat().st_size - len(cut))
    return rows


def append_result(path: Path, result: dict[str, Any]) -> None:
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(result) + "\n")
    except OSError as error:
        remedy = f"free some disk space, and go on with --out {path} --resume"
        raise UserError(f"cannot write {path} ({error.strerror}): {remedy}") from None
