"""The GPU targets, on random weights and with no network. `make gpu` runs this after the tests.

python -m benchmarks.gpu [TINY_SHAKESPEARE.txt]
"""

import argparse
import gc
import json
import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.common import against
from kvgpt.console import note, table
from kvgpt.device import device_name, free_memory
from kvgpt.lab.bench import SHAPES, bandwidth, rates
from kvgpt.options import TrainOptions
from kvgpt.train import train
from kvgpt.weights import random_model

CUDA = torch.device("cuda")
Row = tuple[str, str, str]


def small_decode() -> list[Row]:
    model = random_model(replace(SHAPES["smollm2"], context=1024), CUDA, torch.bfloat16)
    r = rates(model, 128, 1, 256, compile=True)
    ours = r["decode_tokens_per_second"]
    rows = [("SmolLM2's shape, 1 row", against(ours, 1200, " tokens/s"), r["path"])]
    if not find_spec("transformers"):
        return [*rows, ("to compiled transformers", "not measured: it is not installed", "")]
    from benchmarks.peer_transformers import decode_rate, twin

    theirs = decode_rate(twin(model, torch.bfloat16), model.new_cache(1, 128), 256, static=True)
    return [*rows, ("to compiled transformers", against(ours / theirs, 2), "")]


def large_decode() -> list[Row]:
    name = "Llama 3.1 8B's shape, 14 rows of 32,000"
    if free_memory(CUDA) < 79e9:
        return [(name, "not measured: it needs 80 GB", "")]
    limit = bandwidth(CUDA)
    model = random_model(replace(SHAPES["llama-8b"], context=32_768), CUDA, torch.bfloat16)
    r = rates(model, 32_000, 14, 64, compile=True)
    share = 100 * r["bytes_per_step"] * r["decode_tokens_per_second"] / 14 / limit
    return [(name, f"{against(share, 80, '%')} of {limit / 1e12:.2f} TB/s", r["path"])]


def training(text: Path | None) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        # The rate does not depend on the text, so bytes stand in for GPT-2's tokens.
        offline = {"data": [], "tokenizer": "bytes", "set": ["vocab_size=50304"], "plot": False}
        options = TrainOptions.from_file(
            "gpt2-124m", out=f"{folder}/a", steps=12, val_tokens=1, **offline
        )
        r = train(options)
        rows = [
            ("training at 124M", against(r["tokens_per_second"], 450_000, " tokens/s"), r["path"])
        ]
        if not (text and text.exists()):
            return [*rows, ("Shakespeare", "not measured: name the text", "")]
        options = TrainOptions.from_file("shakespeare", out=f"{folder}/b", data=text, plot=False)
        r = train(options)
        log = map(json.loads, Path(folder, "b", "metrics.jsonl").read_text().splitlines())
        loss, step = min((row["val_loss"], row["step"]) for row in log if "val_loss" in row)
        seconds = step * options.batch_size * options.shape()["context"] / r["tokens_per_second"]
        both = f"{against(loss, 1.47, '', lower=True)} in {against(seconds, 20, ' s', lower=True)}"
        return [*rows, ("Shakespeare", both, r["path"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path)
    text = parser.parse_args().text
    if not torch.cuda.is_available():
        raise SystemExit("there is no CUDA GPU here")
    rows: list[Row] = []
    for part in (large_decode, small_decode, lambda: training(text)):
        rows += part()
        note(str(rows[-1]))
        gc.collect()
        torch.cuda.empty_cache()
    print(table([f"{device_name(CUDA)}, torch {torch.__version__}", "measured", "path"], rows))


if __name__ == "__main__":
    main()
