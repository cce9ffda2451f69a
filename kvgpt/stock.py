"""Whether model.py still computes the published architectures, or has been edited."""

import torch

from kvgpt.model import GPT, GPTConfig
from kvgpt.probe import LongProbe, long_probe, octaves_agree, probe

# Between them, these use everything that an exported model can. With each, the first numbers of
# its probe, for the weights below. The tests hold both against transformers.
DESIGNS = [
    (GPTConfig(16, 48, 2, 16, 4, mlp="gelu", norm="layer", positions="learned", bias="all"),
     [1.43315, 1.51684, -1.53785, -0.760665]),
    (GPTConfig(16, 48, 2, 16, 4, 2, mlp="swiglu", window=9, full_layers=(0,), qk_norm=True,
               rope_scaling=(4.0, 1.0, 4.0, 16)),
     [-0.584427, 0.347746, 2.02908, 1.28335]),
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


def is_stock(context: int) -> bool:
    """Over texts of up to `context` tokens."""
    found = [probe(fixed_model(config))[:4] for config, _ in DESIGNS]
    if not torch.allclose(torch.tensor(found), torch.tensor([x for _, x in DESIGNS]), atol=1e-4):
        return False
    now = long_probe(fixed_model(LONG_DESIGN), LONG_NUMBERS.run)
    agree = octaves_agree(now, LONG_NUMBERS, LONG_DESIGN.context, drift=0)
    return all(agree[: max(1, (context - 1).bit_length())])
