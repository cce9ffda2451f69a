"""Prepare a large corpus: its memory, and its rate beside the bare tokenizer's on the same cores.

python -m benchmarks.corpus [--size 1GB] [--tokenizer gpt2]
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.common import against
from kvgpt.common.console import facts
from kvgpt.common.device import peak_memory
from kvgpt.common.units import parse_bytes
from kvgpt.data.corpus import prepare
from kvgpt.data.sources import find_sources
from kvgpt.data.vocabulary import choose_tokenizer
from kvgpt.options import Data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="1GB")
    parser.add_argument("--tokenizer", default="gpt2")
    args = parser.parse_args()
    text = "".join(Path(path).read_text(encoding="utf-8") for path in find_sources(Data()))
    tokenizer, copies = (
        choose_tokenizer(args.tokenizer, Data()),
        -(-parse_bytes(args.size) // len(text)),
    )
    tokenizer.encode("warm")
    ready, start = [[piece] for piece in tokenizer.cut([text])] * 20, time.perf_counter()
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # already in memory, and nothing is kept
        sum(len(ids[0]) for ids in pool.map(tokenizer.encode_pieces, ready))
    bare = 20 * len(text) / (time.perf_counter() - start)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["KVGPT_CACHE"], path = folder, Path(folder) / "corpus.txt"
        with path.open("w", encoding="utf-8") as file:
            file.writelines([text] * copies)
        start = time.perf_counter()
        prepare(Data(data=[str(path)]), tokenizer)
        ours = copies * len(text) / (time.perf_counter() - start)
    rows = [
        ("rate", f"{ours / 1e6:.1f} MB/s; bare, {bare / 1e6:.1f} MB/s"),
        ("share of bare", against(100 * ours / bare, 80, "%")),
        ("peak memory", against(peak_memory(torch.device("cpu")) / 1e9, 1, " GB", lower=True)),
    ]
    print(facts(rows))


if __name__ == "__main__":
    main()
