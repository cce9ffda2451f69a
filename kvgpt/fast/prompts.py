"""The kernels for many tokens at once, and what a prompt's mask costs on them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kvgpt import model as model_py
from kvgpt.fast.calls import attention_call
from kvgpt.fast.eager import good_kernels
from kvgpt.fast.gpu.fused import has_fused_kernels
from kvgpt.fast.gpu.steer import steering
from kvgpt.fast.packed import tensors_in
from kvgpt.fast.paths import CPU_GRAPH, FUSED, PLAIN, Paths
from kvgpt.fast.sharing import storage
from kvgpt.model import GPT

PROBE = 19  # tokens. It is a prime, which no other axis of a model is likely to be.


class _PairCounter(TorchFunctionMode):
    """Adds up the tensors that have a number for each pair of a query and a key."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length, self.bytes = length, 0
        self.counted: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if torch.compiler.is_compiling():
            return result
        for x in tensors_in(result):
            per_pair = x.shape[-1:] == (self.length,) and x.numel() % self.length**2 == 0
            if per_pair and storage(x) not in self.counted:
                self.counted[storage(x)] = x
                self.bytes += x.untyped_storage().nbytes()
        if found := attention_call(func, args, kwargs or {}):
            q, _, _, mask, _ = found
            self.bytes += 2 * mask.numel() * q.itemsize  # made into numbers, and then padded
            if not q.is_cpu and not has_fused_kernels(q):
                self.bytes += 12 * q.shape[:-1].numel() * self.length  # unfused, it holds scores
        if func in (model_py.score, model_py.average):  # what they make inside is not seen here
            self.bytes += 12 * next(tensors_in([args, kwargs])).shape[:-1].numel() * self.length
        return result


class PromptPath:
    """`paths` has the CPU's prompt kernel, and counts the warm-up. `force` is --compile."""

    def __init__(self, model: GPT, paths: Paths, force: bool | None = None) -> None:
        self.model, self.paths = model, paths
        fused = force is not False and has_fused_kernels(model.embed.weight)
        self.own = Paths(model, [FUSED, PLAIN] if fused else [PLAIN])
        self.needs_mask = not fused
        self.replayed = False  # whether a recording has read a prompt

    @property
    def ran(self) -> str:
        if self.paths.attention or self.replayed:
            return CPU_GRAPH
        return FUSED if self.own.tried and not self.needs_mask else PLAIN

    def probe_tokens(self) -> Tensor:
        config, device = self.model.config, self.model.embed.weight.device
        return torch.arange(min(PROBE, config.context), device=device)[None] % config.vocab_size

    @torch.no_grad()
    def warm_up(self) -> None:
        """Start a GPU's libraries, and try its fused kernel on the end of a short made-up text."""
        if self.own.tried or self.model.embed.weight.is_cpu:
            return
        tokens = self.probe_tokens()
        length = tokens.shape[1]

        def read() -> Tensor:
            cache = self.model.new_cache(1, length)
            return self.model.forward(tokens[:, length // 2 :], length // 2, cache)

        def plain() -> Tensor:
            with good_kernels(self.model):
                return read()

        with self.own.trial(plain) as compare:
            if self.own.path == FUSED:
                with self.kernels(length):
                    found = read()
                compare(found)
        self.needs_mask |= self.own.path == PLAIN
        self.paths.warmup_seconds += self.own.warmup_seconds

    @cached_property
    @torch.no_grad()
    def bytes_per_pair(self) -> int:
        """What one layer allocates for each pair of a query and a key, if it builds its mask."""
        tokens = self.probe_tokens()
        with good_kernels(self.model), _PairCounter(tokens.shape[1]) as counter:
            self.model.features(tokens)
        return max(1, counter.bytes // (tokens.numel() ** 2 * self.model.config.n_layer))

    @contextmanager
    def kernels(self, tokens: int) -> Iterator[None]:
        """For one forward pass over this many tokens."""
        if self.own.path == PLAIN:
            with good_kernels(self.model, tokens, self.paths.attend, self.paths.multiply):
                yield
        else:
            with steering("causal") as steer:
                yield
            self.needs_mask |= not steer.built_no_mask
