"""`make gpu`'s own bookkeeping, with stand-ins for its parts."""

import json
import sys
from pathlib import Path

import pytest

from benchmarks import gpu
from kvgpt import ROOT


def test_it_goes_on_after_a_crash_and_a_hang_and_reports_both(monkeypatch, capsys):
    row = json.dumps([{"name": "a rate", "measured": "7 tokens/s", "path": "plain"}])
    writes = f"import sys; open(sys.argv[1], 'w').write({row!r})"
    parts = {
        "crash": f"{writes}; raise OSError({str(ROOT / 'model.py')!r})",
        "hang": "import time; time.sleep(60)",
        "fine": writes,
    }
    run = gpu.run

    def stand_in(command, seconds):
        code = parts.get(command[3], "print('a PASSED b')")
        return run([sys.executable, "-c", code, command[4]], seconds)

    monkeypatch.setattr(gpu, "run", stand_in)
    monkeypatch.setattr(gpu, "PARTS", {"crash": 30, "hang": 0.2, "fine": 30})
    monkeypatch.setattr(sys, "argv", ["gpu"])
    with pytest.raises(SystemExit) as exit_:
        gpu.main()
    text = Path("gpu-report.json").read_text()
    report = json.loads(text)["parts"]
    problems = [part["problem"] for part in report.values()]
    assert problems == ["failed with exit code 1", "stopped after 0 s", None, None]
    assert report["crash"]["rows"] == report["fine"]["rows"] == json.loads(row)
    assert ("KVGPT" in text, str(ROOT) in text) == (True, False)
    assert (exit_.value.code, "1 passed, 0 failed" in capsys.readouterr().out) == (1, True)
