"""Many requests in fixed memory: a paged cache, with continuous batching."""

from kvgpt.batch.engine import batch

__all__ = ["batch"]
