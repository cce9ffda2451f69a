"""Every command as a whole process and as a Python call, on a usual input and one ten times it.

python -m benchmarks.commands
"""

import contextlib
import io
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.common import KVGPT, SMOLLM2, against, timed_process
from benchmarks.variants import VARIANTS
from kvgpt.cli import main as cli
from kvgpt.common.console import facts, note, table
from kvgpt.data.sources import find_sources
from kvgpt.options import Data

TRANSFORMERS = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
model = AutoModelForCausalLM.from_pretrained("{SMOLLM2}")
tokenizer = AutoTokenizer.from_pretrained("{SMOLLM2}")
prompt = tokenizer("Once upon a time", return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, min_new_tokens=50, max_new_tokens=50)[0]))
"""


def write_inputs(text: str, n: int) -> None:
    def write_rows(name: str, rows: list[dict[str, object]]) -> None:
        Path(f"{name}{n}.jsonl").write_text("\n".join(map(json.dumps, rows)))

    for tag in "ab":
        Path(f"big{n}{tag}.txt").write_text(text * n, encoding="utf-8")
    Path(f"small{n}.txt").write_text(text[: 100_000 * n], encoding="utf-8")
    prompts = list(enumerate(text[30 * i :][:20] for i in range(100 * n)))
    write_rows("requests", [{"prompt": x, "max_new_tokens": 10 + i % 30} for i, x in prompts])
    write_rows("chats", [{"prompt": f"Say {i}: {x}", "completion": str(i)} for i, x in prompts])
    questions: list[dict[str, object]] = [
        {"context": text[300 * (i // 10) :][:300], "prompt": f"{i} is", "answer": i}
        for i in range(50 * n)
    ]
    write_rows("questions", questions)


def jobs(n: int, tag: str) -> dict[str, str]:
    """Command lines whose work is in proportion to n."""
    answer, wide = f"--ignore-eos --max-new-tokens {1000 * n}", f"wide-{n}{tag}"
    return {
        "prepare 4 MB, train a step": f"train quick --data big{n}{tag}.txt --steps 1 --no-plot",
        "train 30 steps": f"train quick --steps {30 * n} --no-plot",
        "eval 100 KB": f"eval grouped --data small{n}.txt",
        "save 3M parameters": f"train llama --steps 1 --batch-size 1 --val-tokens 1 --no-plot "
        f"--n-embd 512 --n-layer {2 * n} --out {wide}",
        "load and export them": f"export {wide} --out {wide}-hf",
        "stream 1,000 tokens": f"generate grouped {answer}",
        "the same, latent": f"generate latent {answer}",
        "the same, window": f"generate window {answer}",
        "the same, 8-bit": f"generate grouped {answer} --int8-cache",
        **{f"the same, {name}": f"generate {name} {answer}" for name in VARIANTS},
        "the same, 4-bit": f"generate grouped {answer} --int4-cache",
        "the same, 8-bit weights": f"generate grouped {answer} --int8-weights",
        "the same, bound": f"generate long {answer} --bound 128",
        "eval 10 KB, keep 0.25": f"eval long --data small{n}.txt --keep 0.25 "
        f"--max-tokens {10_000 * n}",
        "score 3 caches on 5 KB": f"score long --data small{n}.txt --settings whole int8 int4 "
        f"--max-tokens {5000 * n}",
        "ask 50 questions": f"eval long --questions questions{n}.jsonl",
        "plant 12 facts": f"eval long --retrieval --lengths 450 --texts {2 * n}",
        "look at 48 tokens": f"look long --prompt {'x=y+1;' * 8 * n}",
        "overlay 2 curves": f"curves {'grouped latent ' * n}",
        "tune on 100 chats": f"train --init long --data chats{n}.jsonl --steps {20 * n} --no-plot",
        "export 3M parameters as GGUF": f"export {wide} --out {wide}.gguf",
        "top-p, 200 of 50,257": f"generate gpt2 --top-p 0.9 --ignore-eos "
        f"--max-new-tokens {200 * n}",
        "convert on 8,192 tokens": f"convert grouped --n-kv-head 1 --data small1.txt "
        f"--calibration-tokens {8192 * n} --out kv{n}{tag}",
        "batch 100 requests": f"batch grouped requests{n}.jsonl --cache-memory 2MB "
        f"--out {n}{tag}.jsonl",
    }


def main() -> None:
    text = "".join(Path(path).read_text(encoding="utf-8") for path in find_sources(Data()))
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for n in (1, 10):
            write_inputs(text, n)
        models = {
            "grouped": "",
            "latent": "--attention latent",
            "window": "--window 16",
            "gpt2": "--tokenizer gpt2",
            "long": "--context 512",
            **{name: f"--attention {name} --n-layer 4" for name in VARIANTS},
        }
        for name, flags in models.items():
            timed_process(
                [
                    *KVGPT,
                    *f"train quick --steps 20 --val-tokens 999 --out {name} {flags}".split(),
                ]
            )

        def usual(*command: object) -> float:
            return median(timed_process(list(command))[0] for _ in range(3))

        cold = os.environ | {"NUMBA_CACHE_DIR": folder}
        forced = [
            *KVGPT,
            "generate",
            SMOLLM2,
            "--max-new-tokens",
            3,
            "--ignore-eos",
            "--compile",
            "--json",
        ]
        compiling = json.loads(timed_process(forced, env=cold)[1])["warmup_seconds"]
        answer = [*KVGPT, "generate", SMOLLM2, "--prompt", "Once upon a time", "--ignore-eos"]
        answer += ["--max-new-tokens", "50"]
        ours = usual(*answer)
        plain = usual(*answer, "--no-compile")  # what a machine with nothing compiled yet gets
        theirs = usual(sys.executable, "-c", TRANSFORMERS)
        headlines = [
            ("--help", against(usual(*KVGPT, "train", "--help"), 0.5, " s", lower=True)),
            ("size", against(usual(*KVGPT, "size", "grouped"), 0.3, " s", lower=True)),
            ("check", against(timed_process([*KVGPT, "check"])[0], 30, " s", lower=True)),
            ("compiling, cold", against(compiling, 20, " s", lower=True)),
            (
                "50 tokens",
                f"{ours:.1f} s to transformers' {theirs:.1f}: "
                f"{against(ours / theirs, 0.5, lower=True)}",
            ),
            ("before any compiling", f"{plain:.1f} s: {against(plain / theirs, 0.5, lower=True)}"),
        ]
        print(facts(headlines), flush=True)
        seconds: dict[str, list[str]] = {name: [] for name in jobs(1, "")}
        for n in (1, 10):
            for name, line in jobs(n, "a").items():
                seconds[name].append(f"{timed_process([*KVGPT, *line.split()])[0]:.1f}")
        for n in (1, 1, 10):  # the first round pays for the imports
            for name, line in jobs(
                n, "b" if len(seconds["batch 100 requests"]) > 2 else "c"
            ).items():
                start = time.perf_counter()
                with (
                    contextlib.redirect_stdout(io.StringIO()),
                    contextlib.redirect_stderr(io.StringIO()),
                ):
                    code = cli.run(line.replace("big1c", "big1a").split())
                seconds[name].append(f"{time.perf_counter() - start:.2f}" if not code else "failed")
            note(f"finished a round at {n}x")
    rows = ([name, *times[:2], *times[3:]] for name, times in seconds.items())
    print(table(["seconds", "process", "10x", "in Python", "10x"], rows))


if __name__ == "__main__":
    main()
