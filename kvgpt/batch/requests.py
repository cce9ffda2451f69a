"""The requests file and the results file: one JSON object a line in each."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvgpt.common.errors import UserError
from kvgpt.common.files import digest, parse_object, read_text
from kvgpt.options import Decoding, build
from kvgpt.tokens.tokenizer import require_unicode

REQUESTS_LIMIT = 1_000_000_000  # characters


@dataclass(frozen=True)
class Request:
    prompt: str
    settings: Decoding
    name: str  # for messages, such as "requests.jsonl line 7"
    id: Any = None


def parse_requests(rows: Iterable[tuple[str, dict[str, Any]]], defaults: Decoding) -> list[Request]:
    shared = defaults.only(Decoding)
    requests = []
    for name, row in rows:
        row = {key.strip().lower(): value for key, value in row.items()}
        prompt, label = row.pop("prompt", None), row.pop("id", None)
        try:
            if not isinstance(prompt, str):
                raise UserError('it needs a "prompt", which is text')
            own = {key: value for key, value in row.items() if value is not None}
            settings = build(Decoding, shared | own)
            if settings.num_beams > 1 and settings.num_samples > 1:
                raise UserError("beam search gives one answer: drop num_samples or num_beams")
            requests.append(Request(require_unicode(prompt, "its prompt"), settings, name, label))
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
    return digest([str(model), request.prompt, vars(request.settings)])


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
