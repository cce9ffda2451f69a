"""Run by torchrun: many `generate` commands in one set of processes, which start slowly."""

import json
import sys
from pathlib import Path

import torch.distributed as dist

from kvgpt.cli import main
from kvgpt.common.errors import UserError
from kvgpt.model import VARIANTS, GroupedAttention


class Mixing(GroupedAttention):
    """Each head is centred on the mean of them all."""

    def join_heads(self, y):
        return super().join_heads(y - y.mean(dim=1, keepdim=True))


if __name__ == "__main__":
    VARIANTS["mixing"], main.SECONDS_FOR_THE_FIRST = Mixing, 0
    dist.init_process_group("gloo")
    dist.init_process_group = dist.destroy_process_group = lambda *args, **kwargs: None
    results = []
    for args in json.loads(sys.argv[1]):
        try:
            results.append(main.COMMANDS["generate"][0](args, False))
        except UserError as error:
            results.append(str(error))
    if dist.get_rank() == 0:
        Path("results.json").write_text(json.dumps(results))
    dist.barrier()
