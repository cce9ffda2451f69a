"""Measure and test a GPU in under 8 minutes, and write a report to send us. This is `make gpu`.

    python -m benchmarks.gpu [TINY_SHAKESPEARE.txt]

Each part is a process of its own, so that one failure cannot spoil the others. The report is
rewritten after each. It holds the card, the software's versions, the figures and any errors.
"""

import argparse
import json
import platform
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from kvgpt import ROOT, __version__
from kvgpt.common.console import note, table
from kvgpt.common.files import write_json

TOTAL_SECONDS = 465
# The parts of gpu_parts.py, each with the most seconds that it may take. The tests get the rest.
PARTS = {
    "machine": 30,
    "first_run": 60,
    "small_decode": 90,
    "large_decode": 120,
    "training": 120,
    "shakespeare": 90,
    "transformers": 120,
    "smaller_caches": 60,
    "smaller_weights": 40,
    "variants": 60,
}
LEAST_FOR_TESTS = 45


def run(command: list[str], seconds: float) -> tuple[str | None, str]:
    """What went wrong, if anything, and the output. Paths are left out: the report is shared."""
    problem = None
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        child = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=subprocess.STDOUT)
        try:
            if code := child.wait(max(0, seconds)):
                problem = f"failed with exit code {code}"
        except subprocess.TimeoutExpired:
            problem = f"stopped after {max(0, seconds):.0f} s"
        finally:
            if child.poll() is None:
                parent = psutil.Process(child.pid)
                for process in [*parent.children(recursive=True), parent]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
                child.wait()
        log.seek(0)
        output = log.read()
    for path, name in [(sys.prefix, "PYTHON"), (ROOT, "KVGPT"), (Path.home(), "HOME")]:
        output = output.replace(str(path), name)
    return problem, output[-20_000:]


def measure(part: str, text: Path | None, seconds: float) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [sys.executable, "-m", "benchmarks.gpu_parts", part, str(result)]
        problem, output = run([*command, str(text.resolve())] if text else command, seconds)
        rows = json.loads(result.read_text()) if result.exists() else []
    return {"rows": rows, "problem": problem, "output": output}


def test(seconds: float) -> dict[str, Any]:
    pytest = [sys.executable, "-u", "-m", "pytest", "-v", "--tb=line", "--show-capture=no"]
    problem, output = run([*pytest, "tests/fast/test_cuda.py"], seconds)
    counts = {word: output.count(f" {word.upper()} ") for word in ("passed", "failed", "skipped")}
    measured = ", ".join(f"{count} {word}" for word, count in counts.items())
    rows = [{"name": "the CUDA tests", "measured": measured, "path": ""}]
    return {"rows": rows, "problem": problem, "output": output}


def versions() -> dict[str, str]:
    wanted = {"torch", "triton", "triton-windows", "transformers"}
    found = {d.name: d.version for d in metadata.distributions() if d.name in wanted}
    system = f"{platform.system()} {platform.machine()}"
    return {"kvgpt": __version__, "python": platform.python_version(), "system": system} | found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="Default: it is downloaded.")
    parser.add_argument("--out", type=Path, default=Path("gpu-report.json"))
    args, deadline = parser.parse_args(), time.monotonic() + TOTAL_SECONDS
    parts: dict[str, dict[str, Any]] = {}
    for part in [*PARTS, "tests"]:
        note(f"running {part}")
        start = time.monotonic()
        if part == "tests":
            parts[part] = test(deadline - start)
        else:
            seconds = min(PARTS[part], deadline - start - LEAST_FOR_TESTS)
            parts[part] = measure(part, args.text, seconds)
        parts[part]["seconds"] = round(time.monotonic() - start, 1)
        if part == "machine" and parts[part]["problem"]:
            raise SystemExit(parts[part]["output"].strip() or parts[part]["problem"])
        write_json(args.out, {"versions": versions(), "parts": parts})

    rows = []
    for part, result in parts.items():
        rows += [[row["name"], row["measured"], row["path"]] for row in result["rows"]]
        if result["problem"]:
            rows.append([part, result["problem"], ""])
    print(table(["", "measured", "path"], rows))
    note(f"\nthe report is {args.out}")
    raise SystemExit(any(result["problem"] for result in parts.values()))


if __name__ == "__main__":
    main()
