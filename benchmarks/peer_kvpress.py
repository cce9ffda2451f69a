"""kvpress's side of benchmarks.shrinking. It needs an older transformers, so it runs on its own.

It reads a JSON request on stdin, and prints its decode rate for each press.
"""

import json
import sys
import time
from typing import Any

import kvpress
import torch
import transformers


@torch.inference_mode()
def decode_rate(model: Any, press: Any, prompt: list[int], rows: int, steps: int) -> float:
    """One row is read and pressed, and then copied."""
    cache = transformers.DynamicCache()
    with press(model):
        model.model(input_ids=torch.tensor([prompt]), past_key_values=cache)
    cache.batch_repeat_interleave(rows)
    for layer in model.model.layers:  # a press that only masks keys has listed them by row
        if (masked := getattr(layer.self_attn, "masked_key_indices", None)) is not None:
            row = torch.arange(rows).repeat_interleave(len(masked[0]))
            layer.self_attn.masked_key_indices = row, masked[1].repeat(rows), masked[2].repeat(rows)
    tokens, seconds = torch.full((rows, 1), prompt[-1]), []
    for step in range(steps):
        start, pos = time.perf_counter(), torch.full((rows, 1), len(prompt) + step)
        logits = model(input_ids=tokens, position_ids=pos, past_key_values=cache).logits
        tokens = logits.argmax(dim=-1)
        seconds.append(time.perf_counter() - start)
    return rows / sorted(seconds)[steps // 2]


def main() -> None:
    asked = json.load(sys.stdin)
    dropped, rates = 1 - asked["keep"], {}
    presses = {
        "KeyDiff, which frees memory": kvpress.KeyDiffPress(dropped),
        "KeyDiff with uneven heads, which masks": kvpress.AdaKVPress(kvpress.KeyDiffPress(dropped)),
    }
    for dtype in ("bfloat16", "float32"):
        model = transformers.AutoModelForCausalLM.from_pretrained(asked["model"], dtype=dtype)
        for name, press in presses.items():
            rate = decode_rate(model, press, asked["prompt"], asked["rows"], 12)
            rates[f"{name}, {dtype}"] = rate
    print(json.dumps(rates))


if __name__ == "__main__":
    main()
