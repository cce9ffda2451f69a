"""`kvgpt batch`: files in and out, and the live view."""

import json
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from kvgpt.batch.engine import Engine
from kvgpt.batch.requests import Request, append_result, fingerprint, read_requests, read_results
from kvgpt.batch.stats import summary
from kvgpt.common.console import LiveText, note
from kvgpt.common.errors import UserError
from kvgpt.common.files import cache_dir, digest
from kvgpt.common.tidy import leaving_no_trace
from kvgpt.load import load_source, run_folder
from kvgpt.options import BatchOptions
from kvgpt.storage.hub import locate, new_run_path

UNSHOWN = ("token_ids", "request")


def run_batch(options: BatchOptions, echo: bool) -> dict[str, Any]:
    if not options.requests:
        raise UserError("name a model and a file of requests: kvgpt batch MODEL requests.jsonl")
    if options.resume and not options.out:
        raise UserError("--resume needs --out, the results file to continue")
    requests = read_requests(Path(options.requests), options)
    out = Path(options.out) if options.out else new_run_path("batch-", ".jsonl")
    try:
        lock = FileLock(cache_dir() / f"results-{digest(out.resolve())}.lock", timeout=0).acquire()
    except Timeout:
        raise UserError(f"another batch is writing to {out}: choose another --out") from None
    with lock:
        return _serve(options, requests, out, echo)


def _identity(options: BatchOptions) -> list[object]:
    """All that decides an answer, beside its request."""
    path = locate(options.model).resolve()
    files = sorted((run_folder(path) or path).glob("*.safetensors"))
    weights = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    identity = [path, weights, options.dtype, options.int8_cache, options.context]
    changes = [options.int4_cache, options.changes(), options.special_tokens and "special tokens"]
    changes.append(options.int8_weights and "8-bit weights")
    return [*identity, *filter(None, changes)]


def _serve(options: BatchOptions, requests: list[Request], out: Path, echo: bool) -> dict[str, Any]:
    if out.exists() and not options.resume:
        raise UserError(f"{out} exists: add --resume, or choose another --out")
    model = digest(_identity(options))
    finished = read_results(out, model, requests) if out.exists() else []
    gpt, tokenizer = load_source(options)
    with leaving_no_trace(gpt), LiveText(echo) as live:
        engine = Engine(gpt, tokenizer, requests, options, finished)
        out.parent.mkdir(parents=True, exist_ok=True)
        out.touch(exist_ok=options.resume)
        note(f"results go to {out} as they finish")

        def deliver(result: dict[str, Any]) -> None:
            result["request"] = fingerprint(model, requests[result["index"]])
            append_result(out, result)
            live.write(json.dumps({k: x for k, x in result.items() if k not in UNSHOWN}) + "\n")

        report = engine.run(deliver, lambda stats: live.meter(stats.meter))
    note(summary(report))
    return report | {"out": str(out)}
