"""Ask a model questions whose answers are known, through its real cache."""

from kvgpt.questions.asking import ask
from kvgpt.questions.planting import retrieval

__all__ = ["ask", "retrieval"]
