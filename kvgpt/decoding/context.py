"""The rule for a text that is longer than the model can read."""

from kvgpt.cache.describe import caching, has_state
from kvgpt.model import GPT
from kvgpt.tokens.tokenizer import Tokenizer


def context_limit(model: GPT, asked: int | None) -> int:
    """The most tokens that a row may hold."""
    config = model.config
    windowed = all(0 < attn.window <= config.context for attn in caching(model))
    if windowed and not has_state(model) and config.positions == "rope" and not asked:
        return 2**62  # no token looks past its window, so the text need never be cut
    return min(asked or config.context, config.context)


def last_tokens(tokens: list[int], count: int, tokenizer: Tokenizer) -> list[int]:
    """At most `count` tokens: the last ones, after the begin-of-text token if there is one."""
    if len(tokens) <= count:
        return list(tokens)
    opening = tokenizer.opening(tokens)[: max(0, count - 1)]
    return opening + tokens[len(tokens) - count + len(opening) :]


def newer_half(tokens: list[int], context: int, tokenizer: Tokenizer) -> list[int]:
    """When the context is full, its older half is dropped and the rest is read again.

    `tokens` are a full context, and then the one that has not been read yet.
    """
    return last_tokens(tokens, context // 2 + 1, tokenizer)
