"""The loss that conversion adds, on held-out text and on text of another kind (Python source).

python -m benchmarks.conversion TEXT.txt
"""

import argparse
import json
import tempfile

from benchmarks.common import KVGPT, SMOLLM2, against, timed_process
from kvgpt.common.console import note, table
from kvgpt.data.corpus import prepare
from kvgpt.evaluate import evaluate
from kvgpt.load import load
from kvgpt.options import Data

GPT2 = "openai-community/gpt2"
# Model, KV heads, the most of mean pooling's added loss that may be added, and whether the
# calibration text is given or is the default mix.
CASES = [
    (GPT2, 6, 25, True), (GPT2, 4, 25, True), (GPT2, 4, 25, False), (SMOLLM2, 1, 50, True),
    (SMOLLM2, 1, 50, False),
]  # fmt: skip


def losses(name: str, text: str) -> list[float]:
    model, tokenizer = load(name, dtype="float32")
    splits = (prepare(Data(data=data), tokenizer).split()[1] for data in ([text], []))
    return [evaluate(model, tokenizer, split, 512, 3072).loss for split in splits]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    text, rows, known = parser.parse_args().text, [], {}
    for name, heads, goal, given in CASES:
        with tempfile.TemporaryDirectory() as folder:
            command = [*KVGPT, "convert", name, "--n-kv-head", heads, "--json", "--out"]
            if name not in known:
                known[name] = losses(name, text)
            if (key := f"{name} {heads}") not in known:
                timed_process([*command, f"{folder}/mean", "--method", "mean", "--data", text])
                known[key] = losses(f"{folder}/mean", text)
            seconds, out = timed_process([*command, f"{folder}/fitted", *["--data", text] * given])
            before, mean, fitted = known[name], known[key], losses(json.loads(out)["out"], text)
        for kind, a, b, c in zip(("held out", "other kind"), before, mean, fitted, strict=True):
            added = 100 * (c - a) / (b - a)  # the target is for text like the calibration text
            aimed = given and kind == "held out"
            share = against(added, goal, "%", lower=True) if aimed else f"{added:.0f}%"
            row = [
                name,
                heads,
                "given" if given else "mixed",
                kind,
                *(f"{x:.3f}" for x in (a, b, c)),
            ]
            rows.append([*row, share, f"{seconds:.0f}"])
            note(str(rows[-1]))
    header = ["", "KV", "calibration", "text", "original", "mean", "fitted", "of mean's added loss"]
    print(table([*header, "seconds"], rows))


if __name__ == "__main__":
    main()
