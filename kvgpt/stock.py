"""Whether model.py still computes the published architectures, or has been edited."""

import torch

from kvgpt.checkpoint import probe
from kvgpt.model import GPT, GPTConfig

# Between them, these use everything that an exported model can. With each, the first numbers of
# its probe, for the weights below. The tests hold both against transformers.
DESIGNS = [
    (GPTConfig(16, 48, 2, 16, 4, mlp="gelu", norm="layer", positions="learned", bias="all"),
     [1.43315, 1.51684, -1.53785, -0.760665]),
    (GPTConfig(16, 48, 2, 16, 4, 2, mlp="swiglu", window=9, full_layers=(0,), qk_norm=True,
               rope_scaling=(4.0, 1.0, 4.0, 16)),
     [-0.584427, 0.347746, 2.02908, 1.28335]),
]  # fmt: skip


def fixed_model(config: GPTConfig) -> GPT:
    model = GPT(config).eval()
    for index, weight in enumerate(model.parameters()):
        wave = (torch.arange(weight.numel()).double() ** 2 * 0.37 + index).sin()
        weight.data = wave.view(weight.shape).float() * (1 if weight.ndim == 1 else 0.4)
    return model


def is_stock() -> bool:
    with torch.random.fork_rng(devices=[]):
        found = [probe(fixed_model(config))[:4] for config, _ in DESIGNS]
    return torch.allclose(torch.tensor(found), torch.tensor([x for _, x in DESIGNS]), atol=1e-4)
