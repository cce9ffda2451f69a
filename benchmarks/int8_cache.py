"""What the 8-bit cache costs and saves for SmolLM2-135M in bf16.

python -m benchmarks.int8_cache TEXT.txt
"""

import argparse
import gc
from statistics import median

from benchmarks.common import SMOLLM2, against
from benchmarks.generator import Generator
from kvgpt.common.console import facts
from kvgpt.common.device import peak_memory, reset_peak_memory
from kvgpt.data.corpus import prepare
from kvgpt.evaluate import evaluate
from kvgpt.load import load
from kvgpt.options import Data, GenerateOptions

CONTEXT, NEW = 4096, 32


def footprint(generator: Generator, prompt: list[int]) -> tuple[int, int, int]:
    """The cache's bytes; with the process's growth in a prefill of one token; and in decoding."""
    sizes: list[int] = []

    def mark() -> None:
        sizes.append(peak_memory(generator.session.device))
        reset_peak_memory(generator.session.device)
        sizes.append(peak_memory(generator.session.device))

    mark()
    report = generator.run([prompt], lambda r, *_: None if r.decode_tokens else mark())
    mark()
    held = report.cache_bytes_allocated
    return held, held + sizes[2] - sizes[1], held + sizes[4] - sizes[3]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    model, tokenizer = load(SMOLLM2, "cpu", "bfloat16")
    text = prepare(Data(data=[parser.parse_args().text]), tokenizer).split()[1]
    plain, packed = (
        evaluate(model, tokenizer, text, 1024, 8192, int8_cache=on).perplexity
        for on in (False, True)
    )
    prompt, generators, extra = text.windows([0], CONTEXT)[0].tolist(), [], []
    for on in (False, True):
        options = GenerateOptions(max_new_tokens=NEW, ignore_eos=True, compile=True, int8_cache=on)
        generators.append(generator := Generator(model, tokenizer, options, 1, CONTEXT + NEW))
        generator.run([prompt])
        gc.collect()
        extra.append(footprint(generator, prompt))
    turns = [[g.run([prompt]).decode_tokens_per_second for g in generators] for _ in range(15)]
    slow, fast = map(median, zip(*turns, strict=True))
    rows = [
        (
            "perplexity",
            f"{plain:.3f} to {packed:.3f}: "
            f"{against(100 * (packed / plain - 1), 1, '%', lower=True)}",
        ),
        ("allocated", f"{100 * extra[1][0] / extra[0][0]:.1f}%"),
        ("peak in prefill", against(100 * extra[1][1] / extra[0][0], 55, "%", lower=True)),
        ("peak in decode", against(100 * extra[1][2] / extra[0][0], 55, "%", lower=True)),
        ("decode", f"{slow:.1f} to {fast:.1f} tokens/s: {against(fast / slow, 1)}"),
    ]
    print(facts(rows))


if __name__ == "__main__":
    main()
