"""`kvgpt check`: run contract.py's checks on each attention variant, and say what broke."""

import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvgpt.common.device import choose_device
from kvgpt.common.display import displayed
from kvgpt.common.errors import UserError
from kvgpt.common.tidy import leaving_no_trace
from kvgpt.fast.coverage import in_words
from kvgpt.lab.contract import CHECKS, LENGTH, ROWS, WINDOW, BrokenError
from kvgpt.model import GPT, VARIANTS, GPTConfig
from kvgpt.options import CheckOptions
from kvgpt.storage.weights import random_model, skeleton
from kvgpt.variants.registry import make_config, methods

# Head counts and group size all differ, as equal ones would hide a mix-up. There are four layers,
# as a variant may treat them in pairs or fours.
SHAPE = {"n_layer": 4, "n_embd": 48, "n_head": 6, "n_kv_head": 2, "head_dim": 16, "context": 64}


@displayed(lambda result: show(result))
@leaving_no_trace()
def check(options: CheckOptions) -> dict[str, Any]:
    device, shape = choose_device(options.device), options.shape()
    if shape.get("context", LENGTH) < LENGTH or shape.get("vocab_size", 256) < 256:
        raise UserError(f"the checks need a context of {LENGTH} and a vocab_size of 256, or more")
    results, refused = [], {}
    for name in [shape["attention"]] if "attention" in shape else VARIANTS:
        try:
            config = make_config(SHAPE | shape | {"attention": name})
            _require_buildable(config, blame_flags=bool(shape.keys() - {"attention"}))
        except UserError as error:
            refused[name] = str(error)
            continue
        cases = {name: config}
        if "window" not in shape:
            cases[f"{name} with a window"] = replace(config, window=WINDOW)
        for label, case in cases.items():
            results += [{"variant": label} | _run(test, case, device) for test in CHECKS]
    if not results:
        raise UserError(next(iter(refused.values())))
    ok = not any(result["problem"] for result in results)
    return {"ok": ok, "results": results, "skipped": refused}


def _require_buildable(config: GPTConfig, blame_flags: bool) -> None:
    try:
        skeleton(config)
    except UserError:
        if blame_flags:
            raise
    except Exception:
        pass  # each check reports it, with its line


def _run(
    test: Callable[[GPT, Tensor], Any], config: GPTConfig, device: torch.device
) -> dict[str, Any]:
    tokens = torch.randint(256, (ROWS, LENGTH), generator=torch.Generator().manual_seed(0))
    problem = cause = kernels = None
    try:
        kernels = test(random_model(config, device, torch.float32), tokens.to(device))
    except BrokenError as error:
        problem, cause = str(error), error.cause or test.__doc__
    except Exception as error:  # the variant's own bug: say where
        problem, cause = f"{type(error).__name__}: {error}", _own_line(error, config.attention)
    return {"check": test.__name__, "problem": problem, "cause": cause, "kernels": kernels}


def _own_line(error: Exception, variant: str) -> str:
    files = {code.co_filename for code in methods(VARIANTS[variant])}
    frames = traceback.extract_tb(error.__traceback__)
    place = ([frame for frame in frames if frame.filename in files] or frames)[-1]
    return f"{Path(place.filename).name} line {place.lineno}: {place.line}"


def show(result: dict[str, Any]) -> str:
    lines = []
    for variant in dict.fromkeys(row["variant"] for row in result["results"]):
        failed = [row for row in result["results"] if row["variant"] == variant and row["problem"]]
        passed = f"{len(CHECKS) - len(failed)} of {len(CHECKS)} checks pass"
        lines.append(f"{'FAIL' if failed else 'ok  '}  {variant}: {passed}")
        for row in result["results"]:
            if row["variant"] == variant and row["kernels"]:
                lines.append(f"      kernels: {in_words(row['kernels'])}")
        for row in failed[:1]:  # the later checks rest on the earlier ones
            lines.append(f"      {row['check']}: {row['problem']}")
            lines.append(f"      likely cause: {row['cause']}")
        if failed[1:]:
            lines.append(f"      also failing: {', '.join(row['check'] for row in failed[1:])}")
    return "\n".join(lines + [f"skip  {name}: {why}" for name, why in result["skipped"].items()])
