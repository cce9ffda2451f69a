"""`python -m kvgpt`."""

from kvgpt.cli.main import script

script()
