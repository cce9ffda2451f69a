"""Our configs against nanoGPT's CPU recipe, each as a whole process, on the same text.

    python -m benchmarks.training TEXT.txt --nanogpt PATH_TO_A_NANOGPT_CHECKOUT

The checkout is only read. Both sides are scored on the whole last tenth, in nats per byte.
"""

import argparse
import json
import os
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import KVGPT, against, timed_process
from kvgpt.common.console import table

RECIPE = """config/train_shakespeare_char.py --device=cpu --compile=False --eval_iters=20
    --log_interval=1 --block_size=64 --batch_size=12 --n_layer=4 --n_head=4 --n_embd=128
    --max_iters=2000 --lr_decay_iters=2000 --dropout=0.0""".split()  # noqa: SIM905
SCORE = """
import sys, numpy, torch, model
saved = torch.load(sys.argv[1])
gpt = model.GPT(model.GPTConfig(**saved["model_args"])).eval()
gpt.load_state_dict(saved["model"])
text = torch.from_numpy(numpy.fromfile(sys.argv[2], "uint16").astype("int64")).unfold(0, 65, 64)
with torch.no_grad():
    parts = [gpt(x[:, :-1], x[:, 1:].contiguous())[1] * len(x) for x in text.split(64)]
print(float(sum(parts) / len(text)))
"""


def nanogpt(checkout: Path, text: Path, scratch: Path) -> tuple[float, float]:
    alphabet, ids = np.unique(np.fromfile(text, np.uint8), return_inverse=True)
    cut = len(ids) * 9 // 10
    ids[:cut].astype(np.uint16).tofile(scratch / "train.bin")
    ids[cut:].astype(np.uint16).tofile(scratch / "val.bin")
    (scratch / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": len(alphabet)}))
    places = [f"--dataset={scratch}", f"--out_dir={scratch}"]
    seconds, _ = timed_process([sys.executable, "train.py", *RECIPE, *places], checkout)
    command = [sys.executable, "-c", SCORE, scratch / "ckpt.pt", scratch / "val.bin"]
    return seconds, float(timed_process(command, checkout)[1].split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--nanogpt", type=Path, required=True)
    parser.add_argument("--configs", nargs="*", default=["quick", "default"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        peer_seconds, peer_loss = nanogpt(args.nanogpt, args.text, Path(folder))
        rows = [["nanoGPT's CPU recipe", f"{peer_seconds:.1f}", f"{peer_loss:.3f}", ""]]
        for config in args.configs:
            command = [*KVGPT, "train", config, "--data", args.text.resolve(), "--device", "cpu"]
            cold = os.environ | {"KVGPT_CACHE": f"{folder}/cache-{config}"}
            seconds, out = timed_process([*command, "--json"], Path(folder), env=cold)
            sooner = against(peer_seconds / seconds, 12 if config == "quick" else 1)
            rows.append([config, f"{seconds:.1f}", f"{json.loads(out)['val_loss']:.3f}", sooner])
    print(table(["", "seconds", "validation loss", "sooner"], rows))


if __name__ == "__main__":
    main()
