"""Estimate a model's weights from its config: what is left of a GPU is what the cache can have."""

from typing import Any

from kvgpt.cache.layout import Layer
from kvgpt.common.errors import UserError
from kvgpt.size.fields import Fields


def count(f: Fields, layers: list[Layer], matrices: int) -> int:
    """`matrices` is 3 for a gated MLP and 2 for a plain one. Norms and biases are left out."""
    width, n_layer = f.need("width"), f.need("layers")
    tied = f.get("tie_word_embeddings")
    total = f.need("vocabulary") * width * (1 if tied or tied is None else 2)
    for layer in layers:
        stored = sum(heads * size for heads, size in layer.streams)
        if layer.latent:
            plain, rotary = f.need("qk_nope_head_dim"), f.need("qk_rope_head_dim")
            value, rank = f.need("v_head_dim"), f.number("q_lora_rank")
            queries = layer.q_heads * (plain + rotary)
            total += rank * (width + queries) if rank else width * queries
            total += width * stored + layer.q_heads * (
                (stored - rotary) * (plain + value) + value * width
            )
        else:
            total += width * (stored + layer.q_heads * sum(size for _, size in layer.streams))
    total += (n_layer - len(layers)) * 6 * width**2  # about what a recurrent layer has
    dense = f.number("MLP width") or 4 * width
    experts = f.number("experts", least=0) or 0
    sparse = max(0, n_layer - (f.number("first_k_dense_replace", least=0) or 0)) if experts else 0
    experts += f.number("n_shared_experts", least=0) or 0
    hidden = (n_layer - sparse) * dense + sparse * experts * (
        f.number("moe_intermediate_size") or dense
    )
    return total + matrices * width * hidden


def estimate_weights(
    f: Fields, layers: list[Layer], outer: dict[str, Any]
) -> tuple[int | None, int | None]:
    """Parameters, and their bytes in 16 bits or as quantised. None where no estimate is sound."""
    matrices = f.known.get("mlp_matrices") if f.known else 3
    try:
        parameters = count(f, layers, matrices) if matrices else None
    except UserError:  # the cache's size does not depend on these fields
        parameters = None
    bits: Any = 16
    if isinstance(quantised := outer.get("quantization_config"), dict):
        method = {"fp8": 8, "mxfp4": 4.25}.get(str(quantised.get("quant_method")))
        bits = quantised.get("bits", method)
    if parameters is None or not isinstance(bits, int | float) or not 1 <= bits <= 32:
        return parameters, None
    return parameters, round(parameters * bits / 8)
