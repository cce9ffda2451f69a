"""`kvgpt generate` as a person sees it: streamed text, the meter, and the chat loop."""

import select
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvgpt.common.console import LiveText, note, printable
from kvgpt.common.errors import UserError
from kvgpt.common.files import read_text
from kvgpt.common.tidy import leaving_no_trace
from kvgpt.common.units import counted
from kvgpt.decoding.report import Report
from kvgpt.decoding.session import Session
from kvgpt.decoding.texts import Texts, Watcher
from kvgpt.generate import decode_step, generate, generation_loop
from kvgpt.load import load_source
from kvgpt.model import GPT
from kvgpt.options import GenerateOptions, Generating, parse_settings
from kvgpt.tokens.tokenizer import Tokenizer

CHAT_CONTEXT = 8192
PASTE_SECONDS = 0.03
CHAT_HELP = "Type a message. Ctrl-C stops a reply; /reset starts again; /quit or Ctrl-D ends."


def streaming(live: LiveText) -> Watcher:
    def watch(report: Report, row: int, text: str) -> None:
        if row == 0:
            live.write(text)
        live.meter(report.meter)

    return watch


def run_generate(options: GenerateOptions, echo: bool) -> dict[str, Any]:
    prompts = list(options.prompt)
    if options.prompt_file:
        prompts.append(read_text(Path(options.prompt_file), stdin=options.prompt_file == "-"))
    for flag in ("system", "template"):
        if getattr(options, flag) and not options.chat:
            raise UserError(f"--{flag} belongs to a chat: add --chat")
    if options.chat and options.special_tokens:
        raise UserError("a message is always text: drop --special-tokens, or --chat")
    model, tokenizer = load_source(options)
    if options.chat:
        with leaving_no_trace(model):
            return _chat(model, tokenizer, options, prompts, echo)
    prompts = prompts or [""]
    with LiveText(echo) as live:  # the first row streams; the others follow when all are done
        stream, shown = streaming(live), False

        def watch(report: Report, row: int, text: str) -> None:
            nonlocal shown
            stream(report, row, text if shown else prompts[0] + text)
            shown = True

        report = generate(model, tokenizer, prompts, watch, **options.only(Generating))
    for index, row in enumerate(report.completions):
        if index and echo:
            print(f"{'-' * 20}\n{printable(prompts[index // options.num_samples] + row.text)}")
    note(f"\n{report}")
    return report.as_json()


def _more_was_pasted() -> bool:
    """Nobody types a line this soon after the last. Where it cannot be told, the answer is no."""
    with suppress(OSError):
        return bool(select.select([sys.stdin], [], [], PASTE_SECONDS)[0])
    return False


def _read_message() -> str:
    """A piped line is a message. At a keyboard, so is a passage that is pasted in."""
    lines = [input("> " if sys.stdin.isatty() and sys.stdout.isatty() else "")]
    with suppress(EOFError):
        while sys.stdin.isatty() and _more_was_pasted():
            lines.append(input())
    return "\n".join(lines).replace("\r", "\n").strip()


def _messages() -> Iterator[str]:
    if sys.stdin.isatty():
        note(CHAT_HELP)
        with suppress(ImportError):
            import readline  # it gives input() line editing

            readline.parse_and_bind("set enable-bracketed-paste on")  # a paste waits for Enter
    with suppress(EOFError):
        while (message := _read_message()) != "/quit":
            if message == "/help":
                note(CHAT_HELP)
            elif message:
                yield message


def _reply(session: Session, prompt: list[int], echo: bool, stoppable: bool) -> Report | None:
    """One answer; or, after Ctrl-C, as much of it as there is."""
    so_far = None
    interruptions = [KeyboardInterrupt] if stoppable else []
    with suppress(*interruptions), LiveText(echo) as live:
        stream = streaming(live)

        def watch(report: Report, row: int, text: str) -> None:
            nonlocal so_far
            stream(so_far := report, row, text)

        return generation_loop(session, Texts(session, [prompt], watch, is_reply=True))
    session.cached = []  # it may have been stopped halfway through a write
    return so_far


def _chat(
    model: GPT, tokenizer: Tokenizer, options: GenerateOptions, given: list[str], echo: bool
) -> dict[str, Any]:
    from kvgpt.tokens.chat import ChatEncoder, fit

    if options.num_samples > 1:
        raise UserError("a chat has one answer a turn: drop --num-samples")
    encode = ChatEncoder(tokenizer, parse_settings(options.template))
    context = min(options.context or CHAT_CONTEXT, model.config.context)
    options = replace(options, context=context)
    length = context + options.max_new_tokens  # a prompt may fill nearly all of the context
    session = Session(model, tokenizer, options, 1, length, decode_step)
    system = [{"role": "system", "content": options.system}] if options.system else []
    messages, turns, report = list(system), [], None
    typed = not given and sys.stdin.isatty()
    for line in given or _messages():
        if line == "/reset":
            messages = list(system)
            note("[the conversation is forgotten]")
            continue
        messages.append({"role": "user", "content": line})
        try:
            prompt, dropped = fit(
                messages, encode, context - min(options.max_new_tokens, context // 2)
            )
        except UserError as error:
            if not typed:
                raise
            note(str(error))
            continue
        if dropped:
            note(f"[the context is full: forgetting the oldest {counted(dropped, 'exchange')}]")
        if not (answer := _reply(session, prompt, echo, typed)):
            messages.pop()
            continue
        report, reused = answer, len(prompt) - answer.prefill_tokens
        ending = {"length": " | cut by --max-new-tokens", None: " | stopped"}
        cut = ending.get(report.completions[0].finish_reason, "")
        note(f"[{report.meter()} | read {report.prefill_tokens:,}, reused {reused:,}{cut}]")
        messages.append({"role": "assistant", "content": report.completions[0].text})
        turns.append(report.as_json())
    if report is None:
        return {"completions": [], "turns": []}
    note(f"\n{report}")
    return turns[-1] | {"completions": [turn["completions"][0] for turn in turns], "turns": turns}
