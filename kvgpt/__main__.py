"""`python -m kvgpt`."""

from kvgpt.cli import script

script()
