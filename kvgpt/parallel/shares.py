"""Which part of each weight a process holds.

Each process builds model.py's own GPT, with fewer heads and a narrower MLP. Attention heads and MLP
units do not depend on each other, so each process computes its own, and their results add up.

    2 processes, 4 query heads     process 0     process 1
    with 2 KV heads                q0 q1, kv0    q2 q3, kv1     the cache is split
    with 1 KV head                 q0 q1, kv0    q2 q3, kv0     the cache is copied
"""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from kvgpt.cache.describe import describe, has_state
from kvgpt.common.errors import UserError
from kvgpt.model import GPTConfig
from kvgpt.storage.weights import skeleton

VOCABULARY = ("embed.weight", "head.weight")


def require_divisible(config: GPTConfig, processes: int) -> None:
    model = skeleton(config)
    if has_state(model):
        raise UserError(
            f"{config.attention} attention cannot be split: it keeps a state, and only keys and "
            "values are dealt out by head"
        )
    kv_heads = config.n_kv_head
    counts = [n for n in range(1, config.n_head + 1) if config.n_head % n == 0]
    fitting = [n for n in counts if kv_heads % n == 0 or n % kv_heads == 0]
    if processes not in fitting:
        raise UserError(
            f"{config.n_head} query heads and {kv_heads} KV heads cannot be split over "
            f"{processes} processes. The count must divide the query heads, and divide or be a "
            f"multiple of the KV heads: choose from {fitting}"
        )
    if min(config.mlp_dim, config.vocab_size) < processes**2:
        raise UserError(f"this model's MLP or vocabulary is too small for {processes} processes")
    for layer in describe(model).layers:
        layer.on_one_of(processes)


class Share:
    """This process's share of a model of this config."""

    def __init__(self, whole: GPTConfig, rank: int, processes: int) -> None:
        self.whole, self.rank, self.processes = whole, rank, processes
        self.kv_pieces = min(whole.n_kv_head, processes)
        self.config = replace(
            whole,
            n_head=whole.n_head // processes,
            n_kv_head=whole.n_kv_head // self.kv_pieces,
            mlp_dim=len(self.own(whole.mlp_dim)),
        )
        self.vocabulary = self.own(whole.vocab_size)
        self.meshes: dict[int, DeviceMesh] = {}

    def own(self, count: int) -> range:
        """This process's stretch of `count` things, as Shard deals them out."""
        each = -(-count // self.processes)
        return range(count)[self.rank * each : (self.rank + 1) * each]

    @cached_property
    def shapes(self) -> dict[str, tuple[torch.Size, torch.Size]]:
        """Of each weight: whole, and as this process's model has it."""
        whole, own = (skeleton(config).state_dict() for config in (self.whole, self.config))
        if whole.keys() != own.keys():
            raise self.refusal("it has other weights when it has fewer heads")
        return {name: (whole[name].shape, own[name].shape) for name in whole}

    def refusal(self, reason: str) -> UserError:
        return UserError(f"{self.whole.attention} attention cannot be split: {reason}")

    def piece(self, weight: Tensor, dim: int, pieces: int) -> Tensor:
        """Our piece of a weight. With fewer pieces than processes, neighbours hold the same one."""
        if pieces not in self.meshes:
            self.meshes[pieces] = init_device_mesh("cpu", (pieces, self.processes // pieces))
        # Every process has the weights' file, so nothing is sent.
        placed = distribute_tensor(
            weight, self.meshes[pieces], [Shard(dim), Replicate()], src_data_rank=None
        )
        return placed.to_local()

    def of(self, name: str, parts: list[Tensor]) -> list[Tensor]:
        """Our share of a weight. Both are lists of parts, which are stacked to make it."""
        whole, own = self.shapes[name]
        if name.endswith((".attn.out.bias", ".mlp.out.bias")) and self.rank:
            return [torch.zeros(own)]  # the processes' results are added, so one has the bias
        if name in VOCABULARY:
            return [self.piece(parts[0], 0, self.processes)]
        if whole == own:
            return parts

        # Two of model.py's matrices hold several, one above another.
        if stacked := self.stacked(name):
            rows = [rows for rows, _ in stacked]
            if len(parts) == 1 and sum(rows) == len(parts[0]):
                parts = list(parts[0].split(rows))
            if [len(part) for part in parts] == rows:
                pairs = zip(parts, stacked, strict=True)
                return [self.piece(part, 0, pieces) for part, (_, pieces) in pairs]

        # Any other is cut along the one axis that is shorter in our model.
        shorter = [dim for dim in range(len(whole)) if whole[dim] != own[dim]]
        dim, is_mlp = shorter[0], ".mlp." in name
        pieces = self.processes if is_mlp else whole[dim] // own[dim]
        is_even = pieces * own[dim] == whole[dim] and pieces in (self.processes, self.kv_pieces)
        if len(shorter) > 1 or not (is_mlp or is_even):
            raise self.refusal(f"{name} is not simply a part for each head")
        return [self.piece(torch.cat(parts) if len(parts) > 1 else parts[0], dim, pieces)]

    def stacked(self, name: str) -> list[tuple[int, int]]:
        """For each matrix in a stack, its rows, and the pieces that it is cut into."""
        config = self.whole
        if ".qkv." in name:
            keys = config.n_kv_head * config.head_dim, self.kv_pieces
            return [(config.n_head * config.head_dim, self.processes), keys, keys]
        if ".mlp.up." in name and config.mlp == "swiglu":
            return [(config.mlp_dim, self.processes)] * 2
        return []
