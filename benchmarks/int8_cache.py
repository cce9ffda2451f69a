"""What the 8-bit cache costs and saves for SmolLM2-135M in bf16.

python -m benchmarks.int8_cache TEXT.txt
"""

import argparse
import gc
from statistics import median

import psutil

from benchmarks.common import SMOLLM2, against
from kvgpt.console import facts
from kvgpt.corpus import prepare
from kvgpt.device import peak_memory, reset_peak_memory
from kvgpt.evaluate import evaluate
from kvgpt.generate import Generator
from kvgpt.load import load
from kvgpt.options import Data, GenerateOptions

CONTEXT, NEW = 4096, 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    model, tokenizer = load(SMOLLM2, "cpu", "bfloat16")
    text = prepare(Data(data=[parser.parse_args().text]), tokenizer).split()[1]
    plain, packed = (
        evaluate(model, tokenizer, text, 1024, 8192, on).perplexity for on in (False, True)
    )
    prompt, generators, extra = text.windows([0], CONTEXT)[0].tolist(), [], []
    for on in (False, True):
        options = GenerateOptions(max_new_tokens=NEW, ignore_eos=True, compile=True, int8_cache=on)
        generators.append(generator := Generator(model, tokenizer, options, 1, CONTEXT + NEW))
        generator.run([prompt])
        gc.collect()
        reset_peak_memory(generator.device)
        before = psutil.Process().memory_info().rss
        held = generator.run([prompt]).cache_bytes_allocated  # the prompt is still cached
        extra.append((held, max(0, peak_memory(generator.device) - before)))
    turns = [[g.run([prompt]).decode_tokens_per_second for g in generators] for _ in range(15)]
    slow, fast = map(median, zip(*turns, strict=True))
    rows = [
        (
            "perplexity",
            f"{plain:.3f} to {packed:.3f}: "
            f"{against(100 * (packed / plain - 1), 1, '%', lower=True)}",
        ),
        ("allocated", f"{100 * extra[1][0] / extra[0][0]:.1f}%"),
        (
            "at the peak of decoding",
            against(100 * sum(extra[1]) / extra[0][0], 55, "%", lower=True),
        ),
        ("decode", f"{slow:.1f} to {fast:.1f} tokens/s: {against(fast / slow, 1)}"),
    ]
    print(facts(rows))


if __name__ == "__main__":
    main()
