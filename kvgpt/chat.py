"""A conversation through a model's own chat template, with one cache for all its turns."""

import json
import re
from collections.abc import Callable
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvgpt.errors import UserError
from kvgpt.tokenizer import Tokenizer, require_unicode

Message = dict[str, str]
ESCAPE = "\ufdd0"  # a code point that Unicode keeps out of real text


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def chat_encoder(tokenizer: Tokenizer) -> Callable[[list[Message]], list[int]]:
    """A function from messages to the prompt for the assistant's next turn."""
    if not tokenizer.chat_template:
        raise UserError(
            "this model has no chat template: use an instruct model, such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct, or --prompt instead of --chat"
        )
    # A template comes with the model, so it runs in a sandbox.
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda x, **options: json.dumps(
        x, **{"ensure_ascii": False} | options
    )
    helpers: dict[str, Any] = {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
    added = tokenizer.backend.get_added_tokens_decoder()
    special = {token.content: i for i, token in added.items() if token.special}
    names = "|".join(map(re.escape, sorted(special, key=len, reverse=True)))
    marker = re.compile(f"({names or '(?!)'})")

    def as_text(content: str) -> str:
        """Break up any special token's name, so that a message cannot end its own turn."""
        return marker.sub(lambda m: ESCAPE.join(m[0]), require_unicode(content, "the message"))

    def encode(messages: list[Message]) -> list[int]:
        safe = [message | {"content": as_text(message["content"])} for message in messages]
        try:
            template = sandbox.from_string(tokenizer.chat_template or "", helpers)
            text = template.render(
                messages=safe, add_generation_prompt=True, **tokenizer.special_names
            )
        except (jinja2.TemplateError, TypeError, OverflowError) as error:
            raise UserError(f"the model's chat template failed: {error}") from None
        if ESCAPE not in text:
            return tokenizer.encode_with_special_tokens(text)
        ids: list[int] = []
        for index, part in enumerate(marker.split(text)):
            ids += [special[part]] if index % 2 else tokenizer.encode(part.replace(ESCAPE, ""))
        return ids

    return encode


def fit(
    messages: list[Message], encode: Callable[[list[Message]], list[int]], room: int
) -> tuple[list[int], int]:
    """Drop the oldest exchanges until the prompt fits. Returns it, and how many were dropped."""
    first, dropped = int(messages[0]["role"] == "system"), 0
    alone = len(encode([*messages[:first], messages[-1]]))
    if alone > room:
        messages.pop()
        raise UserError(f"that message takes {alone:,} tokens, and there is room for {room:,}")
    while len(prompt := encode(messages)) > room:
        del messages[first : first + 2]
        dropped += 1
    return prompt, dropped
