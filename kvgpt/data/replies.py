"""Chats as rows of tokens, in which only the replies are to be predicted.

A token that is read but not scored is kept as ~token, which is negative. So one array holds both
the ids and the loss mask, in the token file and in a batch. Each chat has a row to itself, and the
padding comes after it, so no chat sees another.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from kvgpt.common.errors import UserError
from kvgpt.data.chats import Chat
from kvgpt.tokens.tokenizer import Ids, Tokenizer, require_unicode

T = TypeVar("T")  # a NumPy array or a tensor
PADDING = ~0


def plain(marked: T) -> T:
    """The ids, without the mask."""
    x: Any = marked
    ids: T = x ^ -1 * (x < 0)
    return ids


def is_scored(marked: T) -> T:
    x: Any = marked
    mask: T = x >= 0
    return mask


def chat_encoder(tokenizer: Tokenizer, special_tokens: bool | None) -> Callable[[Chat], Ids]:
    from kvgpt.tokens.chat import ChatEncoder, with_a_template

    template = ChatEncoder(with_a_template(tokenizer))

    def encode(chat: Chat) -> Ids:
        try:
            if chat.from_plain_text and is_templated(chat, tokenizer, special_tokens):
                ids, scored = _as_it_is(chat, tokenizer)
            else:
                ids, scored = template.with_replies(chat.messages, chat.tools, chat.replies)
            if not any(scored[1:]):
                raise UserError("the model's chat template leaves its replies out")
        except UserError as error:
            raise UserError(f"{chat.name}: {error}") from None
        return np.where(scored, ids, np.invert(ids))

    return encode


def prompt_encoder(
    tokenizer: Tokenizer, special_tokens: bool | None
) -> Callable[[str | Chat], list[int]]:
    """For a text that is to be continued, or a chat whose last reply is to be written."""

    @functools.cache
    def template() -> Any:
        from kvgpt.tokens.chat import ChatEncoder

        return ChatEncoder(tokenizer)

    def encode(prompt: str | Chat) -> list[int]:
        if isinstance(prompt, str):
            return tokenizer.encode_prompt(prompt, special_tokens)
        messages, _ = prompt.question()
        if prompt.from_plain_text and is_templated(prompt, tokenizer, special_tokens):
            return encode("".join(message["content"] for message in messages))
        return list(template()(messages, prompt.tools))

    return encode


def is_templated(chat: Chat, tokenizer: Tokenizer, special_tokens: bool | None) -> bool:
    """Whether a prompt with its completion has been through the template already."""
    text = "".join(message["content"] for message in chat.messages)
    if special_tokens is None:
        tokenizer.require_no_markers(text, "it")
    holds_markers = any(marker in text for marker in tokenizer.chat_markers)
    if special_tokens and holds_markers and chat.messages[0]["role"] == "system":
        raise UserError("it holds the chat template already, so its system message has no place")
    return bool(special_tokens and holds_markers)


def _as_it_is(chat: Chat, tokenizer: Tokenizer) -> tuple[list[int], list[bool]]:
    *before, last = (require_unicode(message["content"], "it") for message in chat.messages)
    prompt = tokenizer.encode_prompt("".join(before), special_tokens=True)
    reply = tokenizer.with_special_tokens.encode(last)
    if not set(reply) & set(tokenizer.eos_ids):
        reply.append(tokenizer.eos_ids[0])
    return prompt + reply, [False] * len(prompt) + [True] * len(reply)
