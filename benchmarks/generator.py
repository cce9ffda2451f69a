"""Our side of the decode benchmarks."""

from typing import Any

from kvgpt.decoding.report import Report
from kvgpt.decoding.session import Session
from kvgpt.decoding.texts import Texts, Watcher
from kvgpt.generate import decode_step, generation_loop


class Generator:
    """generate.py's loop on one lasting cache, so that a second run needs no warm-up."""

    def __init__(self, model: Any, tokenizer: Any, options: Any, rows: int, length: int) -> None:
        self.session = Session(model, tokenizer, options, rows, length, decode_step)

    def run(self, prompts: list[list[int]], watch: Watcher | None = None) -> Report:
        report = generation_loop(self.session, Texts(self.session, prompts, watch))
        if reason := self.session.runner.stepper.reason:
            raise SystemExit(f"a fast path was given up, so there is nothing to time: {reason}")
        return report
