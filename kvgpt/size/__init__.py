"""Size any model's cache from its config, with no need of torch."""

from kvgpt.size.answer import size

__all__ = ["size"]
