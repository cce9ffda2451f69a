"""Load one process's share of a model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from kvgpt.common.device import HOST, choose_dtype, require_memory
from kvgpt.common.processes import Processes
from kvgpt.load import changed_config, checked_tokenizer, load_config, read_run, run_folder
from kvgpt.model import GPT, GPTConfig
from kvgpt.options import Source
from kvgpt.parallel.collectives import join
from kvgpt.parallel.shares import VOCABULARY, Share, require_divisible
from kvgpt.storage import huggingface
from kvgpt.storage.hub import locate
from kvgpt.storage.weights import Stored, count_parameters, random_model, skeleton
from kvgpt.tokens.tokenizer import Tokenizer

TRIAL_TOKENS = 24


def _as_stored(model: GPT) -> Stored:
    return {name: partial(list, [weight]) for name, weight in model.state_dict().items()}


def build_share(share: Share, stored: Stored, device: torch.device, dtype: torch.dtype) -> GPT:
    """The weights are mapped from their files, and only this process's parts are copied."""
    model, weights = skeleton(share.config), {}
    for name, read in stored.items():
        weights[name] = torch.cat(share.of(name, read())).to(device, dtype)
        if name in VOCABULARY:
            model.get_submodule(name.removesuffix(".weight")).weight = nn.Parameter(weights[name])
    model.load_state_dict(weights, assign=True)
    return join(model.to(device, dtype).eval(), share.vocabulary)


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
    split = build_share(share, _as_stored(whole), HOST, torch.float32)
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
    if run_folder(path):  # one is enough to see whether model.py has been edited since
        stored = _as_stored(read_run(path, source.allow_edited or not processes.lead))
    else:
        found, stored = huggingface.stored_model(path)
        config = replace(config, tie_embeddings=found.tie_embeddings)
    model = build_share(share_of(config), stored, device, dtype)
    return model, checked_tokenizer(path, config), skeleton(config)
