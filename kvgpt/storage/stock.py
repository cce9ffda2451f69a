"""Whether model.py still computes the published architectures, or has been edited."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from kvgpt.common.errors import UserError
from kvgpt.model import GPT, Block, GPTConfig
from kvgpt.storage.manifest import LongProbe
from kvgpt.storage.probe import long_probe, octaves_agree, probe

# Between them, these use everything that an exported model can. With each, the first numbers of
# its probe, for the weights below. The tests hold both against transformers.
DESIGNS = [
    (GPTConfig(16, 48, 2, 16, 4, mlp="gelu", norm="layer", positions="learned", bias="all"),
     [1.43315, 1.51684, -1.53785, -0.760665]),
    (GPTConfig(16, 48, 2, 16, 4, 2, mlp="swiglu", window=9, full_layers=(0,), qk_norm=True,
               rope_scaling=(4.0, 1.0, 4.0, 16)),
     [-0.584427, 0.347746, 2.02908, 1.28335]),
    (GPTConfig(16, 48, 2, 16, 4, 2, mlp="relu2"), [-0.628381, 1.81634, -1.41405, -0.228776]),
]  # fmt: skip
# For edits that act only on a long text. Its RoPE angles are exact on any machine.
LONG_DESIGN = GPTConfig(16, 2**17 - 1, 2, 16, 4, 2, mlp="swiglu", rope_theta=2.0**16)
LONG_NUMBERS = LongProbe(1024, [
    (-0.307463, -0.3446881), (1.374069, -0.3210967), (0.1245386, -0.4279192), (1.503874, 0.8698517),
    (2.772637, 1.565448), (5.132241, 3.938497), (10.30936, 8.489024), (22.17019, 17.37208),
    (50.68684, 31.95938), (100.0786, 40.00088), (0.7125611, 1.044154), (0.7687394, 1.603388),
    (1.069056, -0.440243), (0.5270908, 1.238016), (0.7668418, 1.598551), (1.271917, 0.9634887),
    (2.225126, 1.608488),
])  # fmt: skip


def fixed_model(config: GPTConfig) -> GPT:
    model = GPT(config).eval()
    for index, weight in enumerate(model.parameters()):
        wave = (torch.arange(weight.numel()).double() ** 2 * 0.37 + index).sin()
        weight.data = wave.view(weight.shape).float() * (1 if weight.ndim == 1 else 0.4)
    return model


def _later_layers_are_alike(config: GPTConfig, n_layer: int) -> bool:
    """The designs have two layers. Any later one must compute what their second does."""
    model = fixed_model(config)
    expected, weights = probe(model), model.blocks[1].state_dict()
    for layer in range(2, n_layer):
        model.blocks[1] = Block(replace(config, n_layer=n_layer), layer)
        if model.blocks[1].state_dict().keys() != weights.keys():
            return False
        model.blocks[1].load_state_dict(weights)
        if not torch.allclose(torch.tensor(probe(model)), torch.tensor(expected), atol=1e-4):
            return False
    return True


@torch.no_grad()
def _logits_are_a_plain_product(model: GPT) -> bool:
    head = (model.head or model.embed).weight
    features = torch.linspace(-9, 9, head.shape[1]).to(head)[None, None]
    return torch.allclose(model.logits(features), F.linear(features, head), atol=1e-3)


def is_stock(model: GPT) -> bool:
    """As far as this model's context, layers and vocabulary reach."""
    context, n_layer = model.config.context, model.config.n_layer
    found = [probe(fixed_model(config))[:4] for config, _ in DESIGNS]
    if not torch.allclose(torch.tensor(found), torch.tensor([x for _, x in DESIGNS]), atol=1e-4):
        return False
    if not all(_later_layers_are_alike(config, n_layer) for config, _ in DESIGNS):
        return False
    if not _logits_are_a_plain_product(model):
        return False
    now = long_probe(fixed_model(LONG_DESIGN), LONG_NUMBERS.run)
    agree = octaves_agree(now, LONG_NUMBERS, LONG_DESIGN.context, drift=0)
    return all(agree[: max(1, (context - 1).bit_length())])


def require_stock(model: GPT, reader: str) -> None:
    if not is_stock(model):
        raise UserError(
            f"model.py has been edited in a way that changes its results, so {reader} would "
            "compute something else from these weights"
        )
