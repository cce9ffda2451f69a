"""A conversation as tokens, through the model's own chat template, and which are its replies."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvgpt.common.errors import UserError
from kvgpt.common.prefix import common_prefix
from kvgpt.tokens.tokenizer import Message, Tokenizer, require_unicode

Span = tuple[int, int]  # of characters
# Code points that Unicode keeps out of real text.
ESCAPE, REPLY_START, REPLY_END = "\ufdd0", "\ufdd1", "\ufdd2"
RESERVED = re.compile(f"[{ESCAPE}{REPLY_START}{REPLY_END}]")
REPLY_EDGE = re.compile(f"[{REPLY_START}{REPLY_END}]")


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's words for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        start, end = (
            jinja2.nodes.Output([jinja2.nodes.Const(edge)]) for edge in (REPLY_START, REPLY_END)
        )
        return jinja2.nodes.Scope([start, *body, end], lineno=line)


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


def with_a_template(tokenizer: Tokenizer) -> Tokenizer:
    """One that has none gets a simple template, which needs no new token.

    A turn is the role, a colon, a new line, the message, and the end-of-text token.
    """
    if tokenizer.chat_template:
        return tokenizer
    name_of = tokenizer.as_huggingface.backend.id_to_token
    start, end = (
        json.dumps("".join(map(name_of, ids)), ensure_ascii=False)
        for ids in (tokenizer.start, tokenizer.eos_ids[:1])
    )
    template = (
        "{{ START }}{% for message in messages %}"
        "{{ message['role'] + ':\\n' + message['content'] + END }}{% endfor %}"
        "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
    )
    return replace(tokenizer, chat_template=template.replace("END", end).replace("START", start, 1))


class ChatEncoder:
    """Call it with messages, for the prompt of the assistant's next turn.

    `switches` are the template's own settings, such as enable_thinking.
    """

    def __init__(self, tokenizer: Tokenizer, switches: dict[str, Any] | None = None) -> None:
        if not tokenizer.chat_template:
            raise UserError(
                "this model has no chat template: use an instruct model, such as "
                "HuggingFaceTB/SmolLM2-135M-Instruct, or tune this one on chats with `kvgpt train "
                "--init`, or give it a plain prompt"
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
        self.tokenizer = tokenizer.as_huggingface
        names = sorted(tokenizer.special_tokens.values(), key=len, reverse=True)
        self.marker = re.compile("|".join(map(re.escape, names)) or "(?!)")

    def __call__(self, messages: list[Message], tools: Any = None) -> list[int]:
        text = self.render(self.as_text(messages), self.as_text(tools), as_prompt=True)
        ids, _ = self.encode(REPLY_EDGE.sub("", text), [])
        return ids

    def with_replies(
        self, messages: list[Message], tools: Any = None, last: int | None = None
    ) -> tuple[list[int], list[bool]]:
        """A whole conversation's tokens, and whether each is in a reply, or one of the `last` few.

        A template's {% generation %} tags say what a reply is. Without them, it is all that the
        turn adds to its prompt, and so includes the token that ends the turn.
        """
        messages, tools = self.as_text(messages), self.as_text(tools)
        marked = self.render(messages, tools, as_prompt=False)
        text, spans = _without_edges(marked)
        if not spans:
            turns = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
            spans = [self.find_reply(text, messages, tools, turn) for turn in turns]
        return self.encode(text, spans[-last:] if last else spans)

    def render(self, messages: list[Message], tools: Any, as_prompt: bool) -> str:
        source, calls = self.tokenizer.chat_template or "", (x.get("tool_calls") for x in messages)
        for key, used in (("tools", tools), ("tool_calls", any(calls))):
            if used and key not in source:
                raise UserError(f"the model's chat template would leave its {key} out: remove them")
        given = self.given | ({"tools": tools} if tools else {})
        if not as_prompt:
            given["add_generation_prompt"] = False
        try:
            return self.template.render(given, messages=messages)
        except Exception as error:  # a template can make any of Python's mistakes
            raise UserError(f"the model's chat template failed: {error}") from None

    def find_reply(self, text: str, messages: list[Message], tools: Any, turn: int) -> Span:
        is_last = turn == len(messages) - 1
        answered = text if is_last else self.render(messages[: turn + 1], tools, as_prompt=False)
        if turn and text.startswith(answered):
            prompt = self.render(messages[:turn], tools, as_prompt=True)
            if answered.startswith(prompt):
                return len(prompt), len(answered)

        # Some templates write a turn differently once another follows it. Then the reply is what
        # changes with its content, and the marker after that.
        changed = [*messages[:turn], messages[turn] | {"content": ESCAPE}, *messages[turn + 1 :]]
        other = self.render(changed, tools, as_prompt=False)
        start = common_prefix(text, other)
        end = len(text) - common_prefix(text[start:][::-1], other[start:][::-1])
        marker = self.marker.search(text, end)
        return start, marker.end() if marker and not text[end : marker.start()].strip() else end

    def encode(self, text: str, spans: list[Span]) -> tuple[list[int], list[bool]]:
        """What the template has written, and which of its tokens reach into one of the spans."""
        escaped = ESCAPE in text
        backend = self.with_aliases[0] if escaped else self.tokenizer.with_special_tokens.backend
        if escaped:
            edges = [len(self.aliased(text[:edge])) for span in spans for edge in span]
            text, spans = self.aliased(text), list(zip(edges[::2], edges[1::2], strict=True))
        encoding = backend.encode(text, add_special_tokens=False)
        ids, inside = encoding.ids, tokens_in(encoding.offsets, spans)
        if not escaped:
            return ids, inside
        _, originals = self.with_aliases
        spelled = [self.tokenizer.spelled_out([token]) for token in ids]
        inside = [flag for flag, parts in zip(inside, spelled, strict=True) for _ in parts]
        return [originals.get(token, token) for parts in spelled for token in parts], inside

    def aliased(self, text: str) -> str:
        """The markers that are still whole are the template's. Only they get an alias."""
        parts = self.marker.split(text)
        aliases = [f"{ESCAPE}{marker}" for marker in self.marker.findall(text)]
        pairs = zip(parts, [*aliases, ""], strict=True)
        return "".join(part.replace(ESCAPE, "") + alias for part, alias in pairs)

    def as_text(self, value: Any) -> Any:
        """Break up any special token's name, so that a message cannot end its own turn."""
        if isinstance(value, list):
            return [self.as_text(item) for item in value]
        if isinstance(value, dict):
            return {self.as_text(key): self.as_text(item) for key, item in value.items()}
        if not isinstance(value, str):
            return value
        text = RESERVED.sub("", require_unicode(value, "the message"))
        return self.marker.sub(lambda marker: ESCAPE.join(marker[0]), text)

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


def _without_edges(marked: str) -> tuple[str, list[Span]]:
    """The text, and the spans that {% generation %} has marked in it."""
    edges = [edge.start() - before for before, edge in enumerate(REPLY_EDGE.finditer(marked))]
    return REPLY_EDGE.sub("", marked), list(zip(edges[::2], edges[1::2], strict=False))


def tokens_in(offsets: list[Span], spans: list[Span]) -> list[bool]:
    """For each token, whether it has a character in one of the spans."""
    starts, ends = [start for start, _ in offsets], [end for _, end in offsets]
    inside = [False] * len(offsets)
    for start, end in spans:
        for token in range(bisect_right(ends, start), bisect_left(starts, end)):
            inside[token] = True
    return inside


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
