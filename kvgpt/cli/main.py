"""The `kvgpt` command. Each command imports what it needs only once its flags are parsed."""

import gc
import importlib
import io
import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import tyro

from kvgpt import ROOT, __version__
from kvgpt import options as o
from kvgpt.common.console import note, printable, quiet, silence
from kvgpt.common.errors import UserError
from kvgpt.common.files import read_text, require_writable
from kvgpt.storage.hub import MANIFEST, newest_run
from kvgpt.storage.manifest import read_manifest

T = TypeVar("T")
Result = dict[str, Any]
Command = Callable[[list[str], bool], Result]  # (arguments, whether to print for people)
# Flags that take several values.
LISTS = (
    "--data", "--exclude", "--set", "--variants", "--contexts", "--batches", "--kv-heads",
    "--lengths", "--shares", "--ways", "--layers", "--settings",
)  # fmt: skip
SECONDS_FOR_THE_FIRST = 5
FOR_EVERY_COMMAND = (
    "With --json, stdout is one JSON object. --variant-file FILE first runs a Python file of "
    "yours that adds an attention variant or an eviction policy."
)


def _with_variant_files(args: list[str]) -> list[str]:
    """Run each --variant-file, and return the other arguments."""
    others: list[str] = []
    remaining = iter(args)
    for arg in remaining:
        flag, equals, value = arg.partition("=")
        if flag not in ("--variant-file", "--variant_file"):
            others.append(arg)
            continue
        if not (name := value if equals else next(remaining, "")) or name.startswith("--"):
            raise UserError("--variant-file needs the name of a Python file")
        from kvgpt.eviction.policies import POLICIES
        from kvgpt.variants.registry import run_variant_file

        run_variant_file(Path(name), POLICIES)
    return others


def _gather_lists(args: list[str]) -> list[str]:
    """Read `--data a --data b` as `--data a b`; the parser would keep only b."""
    groups: list[list[str]] = [[]]
    current = groups[0]
    for arg in args:
        flag, equals, value = arg.partition("=")
        if flag in LISTS:
            current = next((group for group in groups[1:] if group[0] == flag), [])
            if not current:
                groups.append(current := [flag])
            current += [value] * bool(equals)
        else:
            current = groups[0] if arg.startswith("--") else current
            current.append(arg)
    return [arg for group in groups for arg in group]


def _command_name(kind: type) -> str:
    return kind.__name__.removesuffix("Options").lower()


def parse(kind: type[T], args: list[str], default: T | None = None) -> T:

    options = tyro.cli(
        kind,
        prog=f"kvgpt {_command_name(kind)}",
        args=_gather_lists(args),
        description=f"{kind.__doc__}\n\n{FOR_EVERY_COMMAND}",
        default=tyro.MISSING_NONPROP if default is None else default,
        config=(tyro.conf.DisallowNone,),
    )
    given = vars(options)
    if len(given.get("data", [])) > 1 and not (given.get("model") or given.get("config")):
        last = Path(given["data"][-1])
        if last.suffix == ".toml" or any((last / f).exists() for f in (MANIFEST, "config.json")):
            raise UserError(f"{last} would be read as more --data: put it before --data")
    if given.get("model", "") is None and kind is not o.BenchOptions:
        options = replace(options, model=_newest_run())  # type: ignore[type-var]
    return options


def _newest_run() -> str:
    note(f"using the newest run, {(found := newest_run())}")
    return str(found)


def _train(args: list[str], show: bool) -> Result:
    given = parse(o.TrainOptions, args)
    if given.budget and given.steps and not given.resume:
        raise UserError("--budget and --steps both set the run's length: drop one")
    if given.init and given.tokenizer != o.TrainOptions.tokenizer and not given.resume:
        raise UserError("--tokenizer has no effect, as --init brings the model's own. Drop it")
    saved = Path(given.out or "") / MANIFEST
    base = o.TrainOptions()
    if given.config is None and given.resume and given.out and saved.exists():
        base = o.build(o.TrainOptions, read_manifest(saved.parent).training.get("options", {}))
        if base.data and not given.data:
            note(f"the run's own data is {' '.join(base.data)}")
    elif given.config or not given.init:
        deciding = {key: x for key in ("init", "data", "optimizer") if (x := getattr(given, key))}
        base = o.TrainOptions.from_file(given.config or "default", **deciding)
    options = parse(o.TrainOptions, args, base)
    from kvgpt.train import train

    return train(options)


def _generate(args: list[str], show: bool) -> Result:
    is_follower = os.environ.get("WORLD_SIZE", "1") != "1" and os.environ.get("RANK", "0") != "0"
    try:
        with quiet(is_follower):
            options = parse(o.GenerateOptions, args)
            from kvgpt.cli.generate import run_generate

            return run_generate(options, show)
    except UserError:
        # The first process has most likely met the same error. When it ends, torchrun ends us.
        time.sleep(SECONDS_FOR_THE_FIRST if is_follower else 0)
        raise


def _eval(args: list[str], show: bool) -> Result:
    options = parse(o.EvalOptions, args)
    from kvgpt.cli.eval import run_eval

    return run_eval(options, show)


def _export(args: list[str], show: bool) -> Result:
    options = parse(o.ExportOptions, args)
    from kvgpt.cli.export import run_export

    return run_export(options)


def _size(args: list[str], show: bool) -> Result:
    options = parse(o.SizeOptions, args)
    from kvgpt.cli.size import run_size

    return run_size(options, show)


def _batch(args: list[str], show: bool) -> Result:
    options = parse(o.BatchOptions, args)
    if not options.requests and Path(options.model or "").is_file():  # no model was named
        options = replace(options, requests=options.model, model=_newest_run())
    from kvgpt.cli.batch import run_batch

    return run_batch(options, show)


def _reporting(kind: type, module: str) -> Command:
    """A command whose module has a function with its name, and `show` for its result."""

    def command(args: list[str], show: bool) -> Result:
        options: object = parse(kind, args)
        if plot := getattr(options, "plot", None):
            require_writable(Path(plot))
        code = importlib.import_module(f"kvgpt.{module}")
        from kvgpt.common.tidy import leaving_no_trace

        with leaving_no_trace():
            result: Result = getattr(code, _command_name(kind))(options)
        if show:
            print(printable(code.show(result)))
        if "plot" in result:
            note(f"\nthe figure is {result['plot']}")
        return result

    return command


def _demo(args: list[str], show: bool) -> Result:
    options = parse(o.DemoOptions, args)
    from kvgpt.cli.demo import run_demo

    return run_demo(options, show)


def _score(args: list[str], show: bool) -> Result:
    options = parse(o.ScoreOptions, args)
    from kvgpt.cli.score import run_score

    return run_score(replace(options, models=options.models or [_newest_run()]), show)


def _look(args: list[str], show: bool) -> Result:
    options = parse(o.LookOptions, args)
    require_writable(Path(options.plot))
    prompt = options.prompt
    if options.prompt_file:
        prompt = read_text(Path(options.prompt_file), stdin=options.prompt_file == "-")
    from kvgpt.lab import look
    from kvgpt.load import load_source

    result = look.look(*load_source(options), prompt, **options.only(o.Looking))
    if show:
        print(look.show(result))
    note(f"\nthe figure is {result['plot']}")
    return result


# By the heading that --help lists them under.
GROUPS: dict[str, dict[str, tuple[Command, str]]] = {
    "start here": {
        "demo": (_demo, "see it all in a minute"),
        "train": (_train, "train a GPT, or fine-tune one"),
        "generate": (_generate, "generate text or chat, and watch the cache grow"),
        "compare": (_reporting(o.CompareOptions, "lab.compare"), "see what KV heads cost and buy"),
        "check": (_reporting(o.CheckOptions, "lab.check"), "test your own attention"),
    },
    "measure a model": {
        "eval": (_eval, "measure perplexity, or ask questions with known answers"),
        "score": (_score, "eval for several models or cache settings, in one table"),
        "look": (_look, "draw what each head attends to"),
        "curves": (_reporting(o.CurvesOptions, "lab.curves"), "overlay some runs' loss curves"),
        "size": (_size, "size any model's cache, and see how many chats fit"),
        "bench": (_reporting(o.BenchOptions, "lab.bench"), "time prefill and decode"),
    },
    "shrink its cache": {
        "shrink": (_reporting(o.ShrinkOptions, "lab.shrink"), "plot what each way costs"),
        "convert": (_reporting(o.ConvertOptions, "convert.command"), "give it fewer KV heads"),
        "paper": (_reporting(o.PaperOptions, "lab.paper"), "rerun the GQA paper's experiment"),
    },
    "serve it": {
        "batch": (_batch, "run many requests in fixed memory"),
        "rush": (_reporting(o.RushOptions, "lab.rush"), "stage a rush of chats, for each design"),
        "export": (_export, "write it for transformers or llama.cpp"),
    },
}
COMMANDS = {name: command for group in GROUPS.values() for name, command in group.items()}


def _listing() -> str:
    return "\n\n".join(
        "\n".join([heading, *(f"  {name:<10}{text}" for name, (_, text) in group.items())])
        for heading, group in GROUPS.items()
    )


def run(args: list[str]) -> int:
    if args == ["--version"]:
        print(f"kvgpt {__version__}, with {ROOT / 'model.py'}")
        return 0
    if not args or args[0] not in COMMANDS:
        asked = not args or args[0] in ("-h", "--help")
        first = "usage: kvgpt COMMAND [--help]" if asked else f"there is no command {args[0]!r}"
        print(f"{first}\n\n{_listing()}", file=sys.stdout if asked else sys.stderr)
        return 0 if asked else 2
    as_json = "--json" in args
    try:
        own = _with_variant_files([arg for arg in args[1:] if arg != "--json"])
        result = COMMANDS[args[0]][0](own, not as_json)
        if as_json and result:
            print(json.dumps(result))
        sys.stdout.flush()
    except KeyboardInterrupt:
        note("")  # so that the shell's prompt starts a line
        return 130
    except BrokenPipeError:  # as in `kvgpt generate | head`
        silence(sys.stdout)
        return 141
    except (UserError, OSError) as error:
        named = isinstance(error, OSError) and error.filename
        text = f"{error.filename}: {error.strerror}" if named else str(error)  # type: ignore[union-attr]
        print(f"error: {printable(text)}", file=sys.stderr)
        return 2
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(
            words in str(error) for words in ("out of memory", "can't allocate memory")
        ):
            raise
        print("error: out of memory: use fewer rows or tokens, or a smaller model", file=sys.stderr)
        return 2
    return 128 + result["signal"] if result.get("signal") else int(result.get("ok") is False)


def script(*command: str) -> NoReturn:
    """The entry point of `kvgpt`, train.py and generate.py."""
    for stream, errors in ((sys.stdin, "surrogateescape"), (sys.stdout, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=errors)
    gc.set_threshold(50_000)  # importing torch makes many objects, and next to no garbage
    code = run([*command, *sys.argv[1:]])
    # Collecting torch's objects at exit takes a noticeable moment, for nothing. But Triton's
    # bindings would report theirs as leaks.
    if "triton" not in sys.modules:
        gc.freeze()
    sys.exit(code)
