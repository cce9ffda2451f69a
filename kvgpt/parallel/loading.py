"""Load one process's share of a model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from kvgpt.common.device import HOST, choose_dtype, require_memory
from kvgpt.common.processes import Processes
from kvgpt.load import changed_config, checked_tokenizer, load_config, open_weights
from kvgpt.model import GPT, GPTConfig
from kvgpt.options import Source
from kvgpt.parallel.collectives import join
from kvgpt.parallel.shares import Share, require_divisible
from kvgpt.storage.hub import locate
from kvgpt.storage.weights import Stored, as_stored, count_parameters, fill, random_model, skeleton
from kvgpt.tokens.tokenizer import Tokenizer

TRIAL_TOKENS = 24


def build_share(
    share: Share, stored: Stored, device: torch.device, dtype: torch.dtype, int8: bool = False
) -> GPT:
    """The weights are mapped from their files, and only this process's parts are copied."""
    model = skeleton(share.config)
    for table in filter(None, (model.embed, model.head)):
        rows = torch.empty(len(share.vocabulary), share.config.n_embd, device="meta")
        table.weight = nn.Parameter(rows)

    def read(name: str) -> list[Tensor]:
        return share.of(name, stored[name]())

    own: Stored = {name: partial(read, name) for name in stored}
    return join(fill(model, own, device, dtype, int8), share.vocabulary)


@torch.no_grad()
def require_splittable(config: GPTConfig, share_of: Callable[[GPTConfig], Share]) -> None:
    """Try a small model of the same design. A variant that mixes its heads cannot be split."""
    layers, width = min(config.n_layer, 4), config.n_head**2 + 64
    full_layers = tuple(layer for layer in config.full_layers if layer < layers)
    small = replace(
        config, n_layer=layers, full_layers=full_layers, n_embd=32, mlp_dim=width,
        vocab_size=width, context=min(config.context, 256),
    )  # fmt: skip
    whole, share = random_model(small, HOST, torch.float32), share_of(small)
    tokens = torch.arange(min(TRIAL_TOKENS, small.context))[None]
    split = build_share(share, as_stored(whole), HOST, torch.float32)
    if not torch.allclose(split(tokens), whole(tokens), atol=1e-3):
        raise share.refusal("its heads depend on each other, or on how many there are")


def load_share(source: Source, processes: Processes) -> tuple[GPT, Tokenizer, GPT]:
    """This process's model, the tokenizer, and the whole model's shapes."""
    device, dtype = processes.device, choose_dtype(source.dtype, processes.device)
    share_of = partial(Share, rank=processes.rank, processes=processes.size)
    config = processes.from_lead(
        lambda: changed_config(skeleton(load_config(source.model)), source.changes())
    )
    require_divisible(config, processes.size)
    require_splittable(config, share_of)
    needed = count_parameters(skeleton(config)) * dtype.itemsize // processes.size
    require_memory(needed, device, "each share of this model", "use more GPUs")

    processes.from_lead(lambda: locate(source.model))  # one downloads, and the others wait
    path = locate(source.model)
    # One process is enough to see whether model.py has been edited since a run was saved.
    config, stored = open_weights(path, config, source.allow_edited or not processes.lead)
    model = build_share(share_of(config), stored, device, dtype, source.int8_weights)
    return model, checked_tokenizer(path, config), skeleton(config)
