"""Recognise the shapes in which chats are saved, and turn each into a list of messages."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from kvgpt.common.errors import UserError
from kvgpt.tokens.tokenizer import Message

# The columns of each shape: one with a list of turns, or a question and its reply.
SHAPES = [
    ("messages",), ("conversations",), ("conversation",), ("prompt", "completion"),
    ("instruction", "output"), ("instruction", "response"),
]  # fmt: skip
# What may stand beside those. An instruction's material is its `input`, or its `context`.
EXTRAS = ("system", "tools", "history", "input", "context")
ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}
KNOWN_ROLES = ("system", "user", "assistant", "tool", "developer")
EXAMPLE = '[{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]'


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    name: str  # for errors, such as "chats.jsonl record 7"
    tools: Any = None
    replies: int | None = None  # how many of the last replies are to be learned; None is all
    from_plain_text: bool = False  # two columns of text, which may already hold a template

    def __iter__(self) -> Iterator[str]:
        """As a document, it is the words of its messages. A tokenizer can be learned from those."""
        return (f"{message['role']}:\n{message['content']}\n" for message in self.messages)

    @property
    def has_a_reply(self) -> bool:
        return self.replies != 0 and any(x["role"] == "assistant" for x in self.messages)

    def question(self) -> tuple[list[Message], str | None]:
        """The messages that ask for the last reply, and that reply if it is there."""
        *before, last = self.messages
        if last["role"] != "assistant":
            return self.messages, None
        if not before:
            raise UserError("it has a reply, and no message before it")
        return before, last["content"]


def fold(name: object) -> str:
    return str(name).strip().lower()


def chat_shape(columns: Iterable[str], asked: str | None = None) -> tuple[str, ...] | None:
    """The columns that hold a chat, in lower case. `asked` is --column."""
    names = set(map(fold, columns))
    shapes: list[tuple[str, ...]] = SHAPES
    if asked:
        wanted = tuple(map(fold, asked.split("+")))
        is_pair = len(wanted) == 2 and fold(asked) not in names
        shapes = [wanted] if is_pair or wanted in SHAPES else []
    return next((shape for shape in shapes if names.issuperset(shape)), None)


def asking_shape(row: Mapping[str, Any]) -> tuple[str, ...] | None:
    """The same for a row that is to be answered, and so needs no reply. A lone prompt is text."""
    filled = [key for key, value in row.items() if value is not None]
    if isinstance(row.get("prompt"), list):
        return "prompt", "completion"
    return chat_shape(filled) or (("instruction", "output") if "instruction" in filled else None)


def read_chat(row: Mapping[str, Any], shape: tuple[str, ...], name: str) -> Chat:
    """A pair's reply may be missing. An error does not name the row."""
    cells = {fold(key): value for key, value in row.items() if value not in (None, "", [])}
    if shape[0] not in cells:
        raise UserError(f"its {shape[0]!r} is empty")
    first, tools = _turns_or_text(cells[shape[0]]), _parsed(cells.get("tools"))
    reply = _turns_or_text(cells.get(shape[1])) if len(shape) == 2 else None
    from_plain_text = len(shape) == 2 and not isinstance(first, list)
    if from_plain_text:
        material = [cells[key] for key in ("input", "context") if key in cells and key not in shape]
        content = "\n\n".join(_text(part, shape[0]) for part in [first, *material])
        messages = [*_history(cells), {"role": "user", "content": content}]
    else:
        messages = _messages(_parsed(first), shape[0])
        if "context" in cells:  # as in a file of questions, it opens the user's first message
            opening = next((x for x in messages if x["role"] == "user"), messages[0])
            context = _text(cells["context"], "context").rstrip()
            opening["content"] = f"{context}\n\n{opening['content']}"
        for key in sorted({"history", "input"} & cells.keys()):
            raise UserError(f"its {key!r} would not be read: put it in {shape[0]!r}, or remove it")

    replies = 0 if len(shape) == 2 else None
    if isinstance(reply, list):
        answer = _messages(reply, shape[1])
        replies = sum(message["role"] == "assistant" for message in answer)
        messages += answer
    elif reply is not None:
        replies = 1
        messages.append({"role": "assistant", "content": _text(reply, shape[1])})
    if "system" in cells and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(cells["system"], "system")})
    return Chat(messages, name, tools, replies, from_plain_text)


def _parsed(value: Any) -> Any:
    """A table keeps a list in a cell as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _turns_or_text(value: Any) -> Any:
    turns = _parsed(value)
    has_roles = isinstance(turns, list) and all(isinstance(x, dict) and "role" in x for x in turns)
    return turns if turns and has_roles else value


def _text(value: Any, key: str) -> str:
    if isinstance(value, list) and all(isinstance(x, dict) and x.get("text") for x in value):
        return "".join(_text(part["text"], key) for part in value)  # OpenAI's parts
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise UserError(f"its {key!r} must be text")
    return str(value).removeprefix("\ufeff").replace("\r\n", "\n")


def _history(cells: dict[str, Any]) -> list[Message]:
    pairs = _parsed(cells.get("history", []))
    if not isinstance(pairs, list) or not all(isinstance(x, list) and len(x) == 2 for x in pairs):
        raise UserError("its 'history' must be a list of [question, reply] pairs")
    return [
        {"role": role, "content": _text(content, "history")}
        for pair in pairs
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _messages(turns: Any, key: str) -> list[Message]:
    if not (isinstance(turns, list) and turns and all(isinstance(x, dict) for x in turns)):
        raise UserError(f'"{key}" must be a list like {EXAMPLE}')
    return [_message(turn, key) for turn in turns]


def _message(turn: dict[str, Any], key: str) -> Message:
    """ShareGPT says `from` and `value`, where the others say `role` and `content`."""
    rest = {fold(name): value for name, value in turn.items() if value is not None}
    role = rest.pop("role", None) or rest.pop("from", None)
    content = rest.pop("content" if "content" in rest else "value", None)
    if role is None or (content is None and "tool_calls" not in rest):
        raise UserError(f'"{key}" must be a list like {EXAMPLE}')
    role = ROLES.get(fold(role), fold(role))
    if role not in KNOWN_ROLES:
        raise UserError(f"{role!r:.40} is not a role: use one of {', '.join(KNOWN_ROLES)}")
    if rest.pop("weight", 1) not in (1, "1"):
        raise UserError("a message has a weight, and all replies count alike here: remove it")
    return rest | {"role": role, "content": "" if content is None else _text(content, "content")}
