"""`kvgpt generate` as a person sees it: streamed text, the meter, and the chat loop."""

import secrets
import select
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from kvgpt.common.console import LiveText, facts, note, printable
from kvgpt.common.errors import UserError
from kvgpt.common.files import read_text
from kvgpt.common.processes import Processes
from kvgpt.common.tidy import leaving_no_trace
from kvgpt.common.units import counted
from kvgpt.decoding.report import Report
from kvgpt.decoding.session import Session
from kvgpt.decoding.texts import Texts, Watcher
from kvgpt.fast.paths import cpu_kernels_are_compiled
from kvgpt.generate import decode_step, generate, generation_loop
from kvgpt.load import load_source
from kvgpt.model import GPT
from kvgpt.options import GenerateOptions, Generating, parse_settings
from kvgpt.tokens.tokenizer import Tokenizer

CHAT_CONTEXT = 8192
LONGEST_WAIT = timedelta(days=7)  # for the next message, by the processes that do not read it
PASTE_SECONDS = 0.03
CHAT_HELP = "Type a message. Ctrl-C stops a reply; /reset starts again; /quit or Ctrl-D ends."


def streaming(live: LiveText) -> Watcher:
    def watch(report: Report, row: int, text: str) -> None:
        if row == 0:
            live.write(text)
        live.meter(report.meter)

    return watch


@dataclass(frozen=True)
class Speaker:
    """A model as one process has it. Under torchrun, that is a share of the `whole` model."""

    model: GPT
    tokenizer: Tokenizer
    processes: Processes
    whole: GPT | None = None

    def summary(self, report: Report) -> tuple[dict[str, Any], str]:
        """The report as JSON, and for people."""
        if self.whole is None:
            return report.as_json(), str(report)
        from kvgpt.parallel.report import over_processes, process_rows

        result = over_processes(report, self.whole)
        return result, facts([*report.rows(result), *process_rows(result)])


def run_generate(options: GenerateOptions, echo: bool) -> dict[str, Any]:
    for flag in ("system", "template"):
        if getattr(options, flag) and not options.chat:
            raise UserError(f"--{flag} belongs to a chat: add --chat")
    if options.chat and options.special_tokens:
        raise UserError("a message is always text: drop --special-tokens, or --chat")
    processes = Processes(options.device)
    if processes.size == 1:
        prompts = _prompts(options)
        return _generate(Speaker(*load_source(options), processes), options, prompts, echo)

    from kvgpt.parallel.loading import load_share

    if options.evicts:
        raise UserError(
            "--keep and --bound have one budget for all heads, so they need one process"
        )
    with processes.joined(LONGEST_WAIT if options.chat else None), leaving_no_trace():
        prompts = processes.from_lead(lambda: _prompts(options))
        options = processes.from_lead(lambda: _decided(options, processes))
        model, tokenizer, whole = load_share(options, processes)
        speaker = Speaker(model, tokenizer, processes, whole)
        result = _generate(speaker, options, prompts, echo and processes.lead)
    return result if processes.lead else {}


def _prompts(options: GenerateOptions) -> list[str]:
    if not options.prompt_file:
        return options.prompt
    return [*options.prompt, read_text(Path(options.prompt_file), stdin=options.prompt_file == "-")]


def _decided(options: GenerateOptions, processes: Processes) -> GenerateOptions:
    """Processes that share a model must take the same steps, so none may choose for itself."""
    if options.seed is None:
        options = replace(options, seed=secrets.randbits(62))
    if options.compile is None and processes.device.type == "cpu":
        options = replace(options, compile=cpu_kernels_are_compiled())
    return options


def _generate(
    speaker: Speaker, options: GenerateOptions, prompts: list[str], echo: bool
) -> dict[str, Any]:
    model, tokenizer = speaker.model, speaker.tokenizer
    if options.chat:
        with leaving_no_trace(model):
            return _chat(speaker, options, prompts, echo)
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
    result, shown_to_people = speaker.summary(report)
    note(f"\n{shown_to_people}")
    return result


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
    speaker: Speaker, options: GenerateOptions, given: list[str], echo: bool
) -> dict[str, Any]:
    from kvgpt.tokens.chat import ChatEncoder, fit

    model, tokenizer, processes = speaker.model, speaker.tokenizer, speaker.processes
    if options.num_samples > 1:
        raise UserError("a chat has one answer a turn: drop --num-samples")
    encode = ChatEncoder(tokenizer, parse_settings(options.template))
    context = min(options.context or CHAT_CONTEXT, model.config.context)
    options = replace(options, context=context)
    length = context + options.max_new_tokens  # a prompt may fill nearly all of the context
    session = Session(model, tokenizer, options, 1, length, decode_step, is_chat=True)
    system = [{"role": "system", "content": options.system}] if options.system else []
    messages, turns, shown_to_people = list(system), [], ""
    typed = processes.from_lead(lambda: not given and sys.stdin.isatty())
    lines = iter(given or _messages())
    while (line := processes.from_lead(lambda: next(lines, None))) is not None:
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
        if not (answer := _reply(session, prompt, echo, typed and processes.size == 1)):
            messages.pop()
            continue
        report, reused = answer, len(prompt) - answer.prefill_tokens
        ending = {"length": " | cut by --max-new-tokens", None: " | stopped"}
        cut = ending.get(report.completions[0].finish_reason, "")
        note(f"[{report.meter()} | read {report.prefill_tokens:,}, reused {reused:,}{cut}]")
        messages.append({"role": "assistant", "content": report.completions[0].text})
        turn, shown_to_people = speaker.summary(report)
        turns.append(turn)
    if not turns:
        return {"completions": [], "turns": []}
    note(f"\n{shown_to_people}")
    return turns[-1] | {"completions": [turn["completions"][0] for turn in turns], "turns": turns}
