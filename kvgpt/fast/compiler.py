"""torch.compile for model.py's blocks, with one primitive swapped in the traced graph.

All layers share one compiled block, which is far quicker to build than the whole model.
"""

import copy
import operator
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from kvgpt.files import cache_dir
from kvgpt.model import GPT

Rewrite = Callable[[fx.Node], None]  # given each call of scaled_dot_product_attention


def compile_function(function: Any, rewrite: Rewrite | None = None, inductor: bool = True) -> Any:
    # The default place is a temporary folder, which a restart empties.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_dir() / "inductor"))

    def backend(module: fx.GraphModule, inputs: list[Tensor]) -> Any:
        for node in list(module.graph.nodes):
            if rewrite and node.target is F.scaled_dot_product_attention:
                rewrite(node)
        module.recompile()
        if not inductor:
            return module
        from torch._inductor.compile_fx import compile_fx

        # On a GPU, tuning lets Inductor write one-row products as fused reductions.
        tune = rewrite is use_decode_kernel
        return compile_fx(module, inputs, config_patches={"coordinate_descent_tuning": tune})

    compiled = torch.compile(function, backend=backend, fullgraph=True)
    # Each model, batch size and kind of layer is one more version of the same function.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 128)
    return compiled


def compile_blocks(model: GPT, rewrite: Rewrite | None, inductor: bool = True) -> GPT:
    """A second handle on the same weights, whose blocks are compiled. `model` stays plain."""
    twin = copy.copy(model)
    twin._modules = dict(model._modules)
    blocks = [copy.copy(block) for block in model.blocks]
    forward = compile_function(type(blocks[0]).forward, rewrite, inductor)
    for block in blocks:
        block.forward = forward.__get__(block)
    twin.blocks = nn.ModuleList(blocks)
    return twin


def _only_masked(node: fx.Node) -> bool:
    return len(node.args) == 4 and node.args[3] is not None and set(node.kwargs) <= {"scale"}


def causal_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
    """The stacked queries unstacked again, so that flash attention can skip the future."""
    B, _, T, D = k.shape
    heads = q.reshape(B, -1, T, D)
    y = F.scaled_dot_product_attention(heads, k, v, is_causal=True, scale=scale, enable_gqa=True)
    return y.reshape(*q.shape[:3], -1)


def use_causal_kernel(node: fx.Node) -> None:
    """For training, where the caller has seen that every mask is the plain causal one."""
    if _only_masked(node):
        node.target, node.args = causal_attention, node.args[:3]


def use_decode_kernel(node: fx.Node) -> None:
    """Hand the Triton kernel the cache as it is stored. The dense copy is then dropped."""
    from kvgpt.fast.triton_attention import decode_attention

    if _only_masked(node):
        q, k, v, mask = node.args
        node.target, node.args = decode_attention, (q, mask, *_as_stored(k), *_as_stored(v))
        for other in reversed(node.graph.nodes):
            if other.target in (operator.mul, F.embedding) and not other.users:
                node.graph.erase_node(other)


def _as_stored(x: Any) -> tuple[Any, Any, Any]:
    """(data, scales, table), where x is data[table] * scales[table]."""
    if x.target is operator.mul and all(isinstance(arg, fx.Node) for arg in x.args):
        whole, scale = (arg.meta.get("example_value") for arg in x.args)
        if getattr(whole, "dtype", None) == torch.int8 and scale.shape[-1] == 1:
            (data, _, table), (scales, _, scale_table) = map(_as_stored, x.args)
            if table is scale_table:
                return data, scales, table
    if x.target is F.embedding and len(x.args) == 2 and not x.kwargs:
        return x.args[1], None, x.args[0]
    return x, None, None
