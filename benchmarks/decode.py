"""Decode and prefill on the CPU beside transformers and llama.cpp: SmolLM2-135M in bf16.

    python -m benchmarks.decode [--cases 1x64 4x1000] [--peers llama.cpp transformers compiled]

Ours includes sampling and text decoding. Each peer gets the best of its settings.
"""

import argparse
import inspect
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import torch

from benchmarks import peer_transformers
from benchmarks.common import SMOLLM2, against
from benchmarks.generator import Generator
from kvgpt.common.console import note, table
from kvgpt.common.device import device_name, is_native
from kvgpt.load import load
from kvgpt.options import GenerateOptions
from kvgpt.storage.gguf_file import export_gguf

TARGETS = {"1x64": (2.5, 1.0), "1x4096": (6, 1.5), "8x2048": (6, 2)}  # to transformers, llama.cpp
NEW, ROUNDS, PREFILL = 48, 3, 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=list(TARGETS), help="ROWSxTOKENS")
    parser.add_argument("--peers", nargs="*", default=["llama.cpp", "transformers", "compiled"])
    args, cpu = parser.parse_args(), torch.device("cpu")
    model, tokenizer = load(SMOLLM2, "cpu", "bfloat16")
    text = tokenizer.encode(inspect.getsource(argparse))
    peers = {
        name: peer_transformers.twin(model, getattr(torch, name))
        for name in ("bfloat16", "float32")
    }
    folder = tempfile.TemporaryDirectory()
    if "llama.cpp" in args.peers:
        from benchmarks.peer_llama_cpp import LlamaCpp

        export_gguf(model, tokenizer, weights := Path(folder.name) / "model.gguf", torch.bfloat16)
    found: dict[str, dict[str, str]] = {}
    for case in [f"1x{PREFILL}", *args.cases]:
        rows, length = map(int, case.split("x"))
        options = GenerateOptions(
            max_new_tokens=NEW + 1, num_samples=rows, ignore_eos=True, compile=True
        )
        ours, prompt = Generator(model, tokenizer, options, rows, length + NEW + 1), text[:length]
        rivals = []
        if "llama.cpp" in args.peers:
            rivals = [
                LlamaCpp(weights, model.config.vocab_size, prompt, rows, NEW, f)
                for f in (False, True)
            ]
        if not found:  # prefill, and proof that the peer runs the same model
            with torch.inference_mode():
                logits = model(torch.tensor([prompt]))[0, -1].float().numpy()
            if any(np.corrcoef(logits, rival.logits)[0, 1] < 0.99 for rival in rivals):
                raise SystemExit("llama.cpp's logits are not ours")
            rates = {"kvgpt": ours.run([prompt]).prefill_tokens_per_second}
            rates |= {"llama.cpp": max((rival.prefill_rate for rival in rivals), default=0)}
            for name, peer in peers.items():
                if is_native(cpu, peer.dtype):  # emulated, it would take minutes
                    rates[f"transformers, {name}"] = peer_transformers.prefill_rate(peer, prompt)
            case, goals = f"prefill {PREFILL}", (1.0, 1.0)
        else:
            # In turns, so that a noisy moment does not fall on one side only.
            turns = [
                [ours.run([prompt]).decode_tokens_per_second, *(r.decode_rate(NEW) for r in rivals)]
                for _ in range(ROUNDS)
            ]
            mine, *theirs = map(median, zip(*turns, strict=True))
            rates, goals = (
                {"kvgpt": mine, "llama.cpp": max(theirs, default=0)},
                TARGETS.get(case, (0, 0)),
            )
            assert ours.session.runner.stepper.path == "cpu-graph"
            runs = [(name, False) for name in peers if "transformers" in args.peers]
            for name, static in runs + [("bfloat16", True)] * ("compiled" in args.peers):
                label = f"transformers, {name}{', compiled' * static}"
                rates[label] = peer_transformers.decode_rate(
                    peers[name], ours.session.cache.view(length), NEW, static
                )
        for rival in rivals:
            rival.close()
        found[case] = {name: f"{rate:,.1f}" for name, rate in rates.items() if rate}
        # The targets are for the same dtype. An emulated one is slow, so fp32 is shown as well.
        sides = ("transformers, bfloat16", "llama.cpp", "transformers, float32")
        for side, goal in zip(sides, (*goals, 0), strict=True):
            if best := max((x for name, x in rates.items() if name.startswith(side)), default=0):
                ratio = rates["kvgpt"] / best
                found[case][f"to {side}"] = against(ratio, goal) if goal else f"{ratio:.2f}x"
        note(f"{case}: {found[case]}")
    names = sorted(
        {name for column in found.values() for name in column}, key=lambda n: n.startswith("to ")
    )
    print(f"tokens/s on {device_name(cpu)}\n")
    print(
        table(["", *found], ([name, *(c.get(name, "") for c in found.values())] for name in names))
    )


if __name__ == "__main__":
    main()
