"""A conversation through a model's own chat template, with one cache for all its turns."""

import json
import re
from collections.abc import Callable
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvgpt.common.errors import UserError
from kvgpt.tokens.tokenizer import Tokenizer, require_unicode

Message = dict[str, str]
ESCAPE = "\ufdd0"  # a code point that Unicode keeps out of real text


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's words for training. It leaves the text as it is."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    layout: dict[str, Any] = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _sandbox() -> jinja2.Environment:
    """What transformers gives a template. It comes with the model, so it is not trusted."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    return sandbox


class ChatEncoder:
    """Call it with messages, for the prompt of the assistant's next turn.

    `switches` are the template's own settings, such as enable_thinking.
    """

    def __init__(self, tokenizer: Tokenizer, switches: dict[str, Any] | None = None) -> None:
        if not tokenizer.chat_template:
            raise UserError(
                "this model has no chat template: use an instruct model, such as "
                "HuggingFaceTB/SmolLM2-135M-Instruct, or --prompt instead of --chat"
            )
        sandbox, switches = _sandbox(), switches or {}
        try:
            self.template = sandbox.from_string(tokenizer.chat_template)
            read = jinja2.meta.find_undeclared_variables(sandbox.parse(tokenizer.chat_template))
        except jinja2.TemplateError as error:
            raise UserError(f"the model's chat template failed: {error}") from None
        if unused := switches.keys() - (read - {"messages"}):
            own = sorted(read - {"messages", "add_generation_prompt", *tokenizer.special_names})
            raise UserError(
                f"the chat template has no switch {min(unused)!r}: "
                + (f"it reads {', '.join(own)}" if own else "it has none")
            )
        usual = {"add_generation_prompt": True, "tools": None, "documents": None}
        self.given: dict[str, Any] = usual | tokenizer.special_names | switches
        self.tokenizer = tokenizer
        names = sorted(tokenizer.special_tokens.values(), key=len, reverse=True)
        self.marker = re.compile("|".join(map(re.escape, names)) or "(?!)")

    def __call__(self, messages: list[Message]) -> list[int]:
        safe = [message | {"content": self.as_text(message["content"])} for message in messages]
        try:
            text = self.template.render(self.given, messages=safe)
        except Exception as error:  # a template can make any of Python's mistakes
            raise UserError(f"the model's chat template failed: {error}") from None
        if ESCAPE not in text:
            return self.tokenizer.encode_with_special_tokens(text)
        # The markers that are still whole are the template's. Only they get an alias.
        backend, originals = self.with_aliases
        parts = self.marker.split(text)
        aliases = [f"{ESCAPE}{marker}" for marker in self.marker.findall(text)]
        pairs = zip(parts, [*aliases, ""], strict=True)
        text = "".join(part.replace(ESCAPE, "") + alias for part, alias in pairs)
        ids = self.tokenizer.spelled_out(backend.encode(text, add_special_tokens=False).ids)
        return [originals.get(token, token) for token in ids]

    def as_text(self, content: str) -> str:
        """Break up any special token's name, so that a message cannot end its own turn."""
        content = require_unicode(content, "the message")
        return self.marker.sub(lambda marker: ESCAPE.join(marker[0]), content)

    @cached_property
    def with_aliases(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer that reads special tokens only by their aliases, and the ids behind those."""
        from tokenizers import AddedToken

        backend, originals = self.tokenizer.new_backend(), {}
        for token_id, token in backend.get_added_tokens_decoder().items():
            if token.special:
                alias = f"{ESCAPE}{token.content}"
                edges = {"lstrip": token.lstrip, "rstrip": token.rstrip}
                backend.add_tokens([AddedToken(alias, normalized=token.normalized, **edges)])
                originals[backend.token_to_id(alias)] = token_id
        return backend, originals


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
