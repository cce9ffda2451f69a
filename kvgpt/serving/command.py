"""`kvgpt batch`: files in and out, and the live view."""

import json
from pathlib import Path
from typing import Any

from kvgpt.batch import Engine
from kvgpt.console import LiveText, note
from kvgpt.errors import UserError
from kvgpt.hub import locate, new_run_path
from kvgpt.load import load_source
from kvgpt.options import BatchOptions
from kvgpt.serving.requests import append_result, fingerprint, read_requests, read_results
from kvgpt.serving.stats import summary

UNSHOWN = ("token_ids", "request")


def run_batch(options: BatchOptions, echo: bool) -> dict[str, Any]:
    if not options.requests:
        raise UserError("name a model and a file of requests: kvgpt batch MODEL requests.jsonl")
    if options.resume and not options.out:
        raise UserError("--resume needs --out, the results file to continue")
    requests = read_requests(Path(options.requests), options)
    out = Path(options.out) if options.out else new_run_path("batch-", ".jsonl")
    if out.exists() and not options.resume:
        raise UserError(f"{out} exists: add --resume, or choose another --out")
    model = locate(options.model).resolve()
    finished = read_results(out, model, requests) if out.exists() else []
    engine = Engine(*load_source(options), requests, options, finished)
    out.parent.mkdir(parents=True, exist_ok=True)
    out.touch(exist_ok=options.resume)
    note(f"results go to {out} as they finish")
    with LiveText(echo) as live:

        def deliver(result: dict[str, Any]) -> None:
            result["request"] = fingerprint(model, requests[result["index"]])
            append_result(out, result)
            live.write(json.dumps({k: x for k, x in result.items() if k not in UNSHOWN}) + "\n")

        report = engine.run(deliver, lambda stats: live.meter(stats.meter))
    note(summary(report))
    return report | {"out": str(out)}
