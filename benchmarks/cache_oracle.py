"""What transformers itself caches for a config: a real forward pass on the meta device."""

import warnings
from typing import Any

import torch
import transformers
from torch.overrides import TorchFunctionMode
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
TOKENS = 13


class _AnyValue(TorchFunctionMode):
    """Meta tensors have no values. Shapes do not depend on these, so any answer will do."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.item, torch.Tensor.__bool__) and args[0].is_meta:
            return False
        return func(*args, **kwargs or {})


def cached_layers(config: Any) -> tuple[list[tuple[int, int]], int]:
    """(numbers per token, window or 0) for each layer that caches, and the parameter count."""
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    with warnings.catch_warnings(), torch.device("meta"), torch.no_grad(), _AnyValue():
        warnings.simplefilter("ignore")
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        for module in model.modules():  # its routing needs values, and it caches nothing
            if type(module).__name__ == "DbrxExperts":
                module.forward = lambda x, *_: x
        cache = model(torch.zeros(1, TOKENS, dtype=torch.long), use_cache=True).past_key_values
    layers = []
    for layer in getattr(cache, "self_attention_cache", cache).layers:
        held = [x for x in vars(layer).values() if isinstance(x, torch.Tensor) and x.ndim > 1]
        numbers = sum(x.numel() for x in held if TOKENS in x.shape[1:-1])
        if numbers:
            layers.append((numbers // TOKENS, int(getattr(layer, "sliding_window", 0) or 0)))
    return layers, sum(weight.numel() for weight in model.parameters())
