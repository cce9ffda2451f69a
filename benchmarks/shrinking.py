"""What a 4-bit cache and eviction cost and buy, on a published model.

    python -m benchmarks.shrinking TEXT.txt [--model NAME] [--kvpress PYTHON] [--only PART ...]

PYTHON is an interpreter that has kvpress. Facts are planted in TEXT.
"""

import argparse
import json
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.common import SMOLLM2, against, timed_process
from kvgpt.cache.describe import measure
from kvgpt.common.console import facts, quiet
from kvgpt.data.corpus import Split, prepare
from kvgpt.evaluate import evaluate
from kvgpt.lab.bench import Decoder
from kvgpt.load import load
from kvgpt.model import GPT
from kvgpt.options import Data
from kvgpt.questions import retrieval
from kvgpt.questions.planting import ANSWER_ROOM
from kvgpt.tokens.tokenizer import Tokenizer

Rows = list[tuple[str, str]]
TOKENS, NEW, ROUNDS, SEED = 4096, 48, 7, 20_270


def perplexity(model: GPT, tokenizer: Tokenizer, text: Split) -> Rows:
    rows, longest = [], min(TOKENS, model.config.context)
    for context in sorted({min(1024, longest), longest}):
        whole, rounded = (
            evaluate(
                model, tokenizer, text, context, 12_288, compile=True, int4_cache=on
            ).perplexity
            for on in (False, True)
        )
        rise = against(100 * (rounded / whole - 1), 1, "%", lower=True)
        rows.append((f"4 bits, perplexity at {context:,}", f"{whole:.3f} to {rounded:.3f}: {rise}"))
    share = measure(model, 1, TOKENS, 4, torch.bfloat16) / measure(
        model, 1, TOKENS, 0, torch.bfloat16
    )
    return [*rows, (f"4 bits, bytes at {TOKENS:,}", against(100 * share, 32, "%", lower=True))]


def answers(model: GPT, tokenizer: Tokenizer, text: Split) -> Rows:
    filler = text.windows([0], min(len(text), 500_000))[0].tolist()
    lengths = [min(n, model.config.context - ANSWER_ROOM) for n in (800, 1200)]

    def asked(**settings: Any) -> dict[str, Any]:
        return retrieval(model, tokenizer, lengths, 17, SEED, filler, **settings)

    whole = asked()
    rows = [("the whole cache", f"{whole['right']} of {whole['questions']} facts")]
    for keep, int4, points in [(0.25, False, 3), (0.125, False, 10), (0.25, True, 10)]:
        found = asked(keep=keep, int4_cache=int4)
        lost = against(100 * (whole["accuracy"] - found["accuracy"]), points, " points", lower=True)
        held = found["cache_bytes_used"] / whole["cache_bytes_used"]
        label = f"keep {keep}{', 4 bits' * int4}"
        rows.append((label, f"{found['right']} facts in {held:.1%} of the bytes: loses {lost}"))
    return rows


def speed(model: GPT, tokenizer: Tokenizer, text: Split, name: str, peer: str | None) -> Rows:
    prompt = text.windows([0], min(TOKENS, model.config.context - NEW))[0].tolist()
    ways: dict[str, dict[str, Any]] = {"whole": {}, "4 bits": {"int4_cache": True}}
    rows, rates = [], {}
    for count in (1, 8):
        if count > 1:
            ways |= {"keep 0.25": {"keep": 0.25}, "both": {"keep": 0.25, "int4_cache": True}}
        decoders = {
            x: Decoder(model, tokenizer, prompt, count, NEW, compile=True, **cache)
            for x, cache in ways.items()
        }
        turns = [{x: decoder.rate() for x, decoder in decoders.items()} for _ in range(ROUNDS)]
        rates = {x: median(turn[x] for turn in turns) for x in ways}
        for way, rate in rates.items():
            ratio = median(turn[way] / turn["whole"] for turn in turns)
            judged = "" if way == "whole" else f": {against(ratio, 1 if way == '4 bits' else 2)}"
            rows.append((f"{count} x {len(prompt):,}, {way}", f"{rate:,.0f} tokens/s{judged}"))
        del decoders
    if peer:
        request = json.dumps({"model": name, "prompt": prompt, "rows": 8, "keep": 0.25})
        _, out = timed_process([peer, Path(__file__).with_name("peer_kvpress.py")], input=request)
        for press, rate in json.loads(out.splitlines()[-1]).items():
            ours = against(rates["keep 0.25"] / rate, 5)
            rows.append((f"kvpress {press}", f"{rate:,.0f} tokens/s: ours is {ours}"))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--kvpress")
    parts = ["perplexity", "answers", "speed"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    model, tokenizer = load(args.model)
    text = prepare(Data(data=[args.text]), tokenizer).whole()
    jobs = {
        "perplexity": lambda: perplexity(model, tokenizer, text),
        "answers": lambda: answers(model, tokenizer, text),
        "speed": lambda: speed(model, tokenizer, text, args.model, args.kvpress),
    }
    for part in args.only:
        with quiet():
            print(facts(jobs[part]()), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
