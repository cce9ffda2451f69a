"""An estimate of training's peak memory, to refuse what cannot fit and to size a micro-batch."""

import math
from collections import Counter
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvgpt.cache.describe import measure
from kvgpt.decoding.memory import MLP_TENSORS, forward_bytes, head_widths, workspace_bytes
from kvgpt.decoding.prefill import MASK_BUDGET
from kvgpt.evaluate import rows_per_chunk, tokens_per_batch
from kvgpt.model import GPT
from kvgpt.storage.weights import count_parameters
from kvgpt.training.loss import Loss
from kvgpt.training.optim import block_matrices

HEADROOM = 0.8  # the share of free memory that a chosen micro-batch may take
MOST_TOKENS = 2**16  # in a chosen micro-batch. A GPU is busy long before that.


@dataclass(frozen=True)
class TrainingMemory:
    model: GPT  # only its shapes are read
    context: int
    dtype: torch.dtype  # of the products
    device: torch.device
    val_tokens: int
    builds_masks: bool
    free: int  # bytes, before the model is on the device
    asked_micro_batch: int | None
    muon: bool = True
    unforeseen: tuple[int, int] = (0, 0)  # bytes that an edit keeps: in all, and for each row

    def peak(self, rows: int, compiled: bool) -> int:
        """With `rows` sequences in each pass. A compiled run is checked by a plain pass."""
        weights = count_parameters(self.model)
        with_adam = weights - sum(weight.numel() for weight in self.muon_weights())
        lasting = 4 * (2 * weights + with_adam)  # fp32 weights, and the optimiser's state
        gradients = 4 * weights
        one_pass = max(self.pass_bytes(rows, kind) for kind in {False, compiled})
        moments = [gradients + one_pass, gradients + self.muon_bytes(), self.validation_bytes()]
        return workspace_bytes(self.device) + lasting + max(moments)

    def kept_bytes(self, rows: int, compiled: bool) -> int:
        """What the blocks keep for the backward pass."""
        config, itemsize, tokens = self.model.config, self.dtype.itemsize, rows * self.context
        queries, keys = head_widths(config)
        mlp_tensors = MLP_TENSORS[config.mlp] - compiled  # compiled code makes one of them again
        numbers = 2 * config.n_embd + 3 * queries + 3 * keys + mlp_tensors * config.mlp_dim
        per_layer = 8 * config.n_embd + itemsize * numbers  # the residual stream is in fp32
        if config.qk_norm and not compiled:
            per_layer += 5 * (queries + keys)
        if config.dropout:
            per_layer += 2 * config.n_embd
        kept = tokens * config.n_layer * per_layer
        if self.builds_masks:
            kept += config.n_layer * itemsize * self.mask_entries()
        if self.dtype != torch.float32:
            kept += 2 * count_parameters(self.model)  # 16-bit copies of the weights
        return kept + self.unforeseen[0] + rows * self.unforeseen[1]

    def pass_bytes(self, rows: int, compiled: bool) -> int:
        """That, and what the loss and the backward pass make on top of it."""
        config, itemsize, tokens = self.model.config, self.dtype.itemsize, rows * self.context
        if compiled:
            logits = itemsize * tokens * config.vocab_size
        else:
            logits = 12 * min(tokens, rows_per_chunk(config, self.device)) * config.vocab_size
        mlp_gradients = 2 * itemsize * tokens * config.mlp_dim
        passing = max(logits, mlp_gradients) + 4 * tokens * config.n_embd
        return self.kept_bytes(rows, compiled) + passing

    def corrected(self, loss: Loss, batch: Tensor) -> "TrainingMemory":
        """With what the model really keeps on a GPU. A variant may keep its scores, say."""

        def beyond_estimate(rows: int) -> int:
            tokens, before = batch[:rows, :-1].to(self.device), torch.cuda.memory_allocated()
            with loss.autocast(self.device), loss.kernels():
                features = loss.model.features(tokens)
            kept = torch.cuda.memory_allocated() - before - features.nbytes
            return kept - self.kept_bytes(rows, compiled=False)

        if self.micro_batch(len(batch), compiled=False) == 1:
            return self
        one, two = beyond_estimate(1), beyond_estimate(2)
        return replace(self, unforeseen=(max(0, 2 * one - two), max(0, two - one)))

    def mask_entries(self) -> int:
        config = self.model.config
        return config.n_head // config.n_kv_head * self.context**2

    def muon_weights(self) -> list[torch.nn.Parameter]:
        return block_matrices(self.model) if self.muon else []

    def muon_bytes(self) -> int:
        """It stacks the matrices of one shape, and makes a few copies of the stack."""
        stacks: Counter[torch.Size] = Counter()
        for weight in self.muon_weights():
            stacks[weight.shape] += weight.numel()
        return 14 * max(stacks.values(), default=0)

    def validation_bytes(self) -> int:
        config = self.model.config
        tokens = max(self.context, min(self.val_tokens, tokens_per_batch(self.device)))
        logits = 8 * min(tokens, rows_per_chunk(config, self.device)) * config.vocab_size
        rows = tokens // self.context
        masks = min(5 * rows * self.mask_entries(), MASK_BUDGET) * self.builds_masks
        cache = measure(self.model, rows, self.context, dtype=torch.float32)
        reading = cache + forward_bytes(config, 4, tokens, masks)
        return max(reading, logits) + 4 * tokens * config.n_embd

    def micro_batch(self, rows: int, compiled: bool) -> int:
        """The most of `rows` sequences that one pass should take. A CPU takes them all."""
        if self.asked_micro_batch:
            return min(rows, self.asked_micro_batch)
        if self.device.type == "cpu":  # so that a run does not depend on what else is running
            return rows
        most = max(1, min(rows, MOST_TOKENS // self.context))
        while most > 1 and self.peak(most, compiled) > HEADROOM * self.free:
            most -= 1
        # Passes of one size need only one compiled step.
        even = next(size for size in range(most, 0, -1) if rows % size == 0)
        return even if 2 * even >= most else math.ceil(rows / math.ceil(rows / most))
