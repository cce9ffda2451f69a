"""What generate.py's loop stands on: prompts, stop strings, chat and the report."""
