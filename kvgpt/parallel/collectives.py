"""Join the processes' results: two sums in each block, one for the embedding, and the logits."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from kvgpt.model import GPT


# As custom operations, these two are replayed and compiled like any of PyTorch's own.
@torch.library.custom_op("kvgpt::sum_over_processes", mutates_args=())
def sum_over_processes(x: Tensor) -> Tensor:
    total = x.to(torch.float32 if x.is_cpu else x.dtype, copy=True).contiguous()
    dist.all_reduce(total)
    return total.to(x.dtype)


@torch.library.custom_op("kvgpt::side_by_side", mutates_args=())
def side_by_side(x: Tensor, width: int) -> Tensor:
    """Every process's x, joined along the last axis. Only the last one's may be narrower."""
    own = F.pad(x, (0, -(-width // dist.get_world_size()) - x.shape[-1])).contiguous()
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, own)
    return torch.cat(parts, dim=-1)[..., :width].contiguous()


sum_over_processes.register_fake(lambda x: x.new_empty(x.shape))
side_by_side.register_fake(lambda x, width: x.new_empty(*x.shape[:-1], width))


def _summed(module: nn.Module, inputs: Any, output: Tensor) -> Any:
    return sum_over_processes(output)


def _embed(table: nn.Embedding, vocabulary: range, tokens: Tensor) -> Any:
    """Each token's vector is with one process. The others add zeros."""
    rows = tokens - vocabulary.start
    within = rows.clamp(0, len(vocabulary) - 1)
    return sum_over_processes(F.embedding(within, table.weight) * (rows == within)[..., None])


def _logits(model: GPT, features: Tensor) -> Any:
    return side_by_side(GPT.logits(model, features), model.config.vocab_size)


def join(model: GPT, vocabulary: range) -> GPT:
    """Make one process's share of a model compute the whole model's results."""
    for block in model.blocks:
        for part in ("attn", "mlp"):
            block.get_submodule(part).register_forward_hook(_summed)
    vars(model.embed)["forward"] = partial(_embed, model.embed, vocabulary)
    vars(model)["logits"] = partial(_logits, model)
    return model
