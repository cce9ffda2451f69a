"""What the benchmarks share."""

import subprocess
import sys
import time
from pathlib import Path
from typing import Any

KVGPT = [sys.executable, "-m", "kvgpt"]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"


def timed_process(command: list[Any], cwd: Path | None = None, **more: Any) -> tuple[float, str]:
    """Seconds for the whole process, and its stdout."""
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, **more)
    if done.returncode:
        raise SystemExit(f"{command} failed:\n{done.stderr[-2000:]}")
    return time.perf_counter() - start, done.stdout


def against(value: float, target: float, unit: str = "x", lower: bool = False) -> str:
    met = value <= target if lower else value >= target
    shown = f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
    return f"{shown}{unit} (target {target:,g}{unit}: {'met' if met else 'MISSED'})"
