"""torch.compile for model.py's blocks, with attention swapped in the traced graph.

All layers share one compiled block, which is far quicker to build than the whole model. Compiled
code lasts as long as the process, and serves every model of the same shape.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from kvgpt.cache.describe import borrowing
from kvgpt.fast import scores
from kvgpt.fast.calls import HARMLESS, attention_call, merged, stream_call
from kvgpt.fast.gpu.fused import causal_attention, masked_attention
from kvgpt.fast.masks import without_repeats
from kvgpt.fast.packed import Packed
from kvgpt.model import GPT, KVCache, LayerCache, Rotary, average, read_stream, score

Rewrite = Callable[[fx.Node], None]  # given each call of scaled_dot_product_attention
# A decode step is many tiny kernels, so their number decides its time.
FEWER_KERNELS = {
    "coordinate_descent_tuning": True,  # one-row products become reductions, which can be fused
    "combo_kernels": True,  # kernels that do not depend on each other are launched as one
}


@dataclass(frozen=True)
class Backend:
    """Dynamo reuses compiled code only for an equal backend, which is why this is no closure."""

    rewrite: Rewrite | None = None

    def __call__(self, module: fx.GraphModule, inputs: list[Tensor]) -> Any:
        from torch._inductor.compile_fx import compile_fx

        for node in list(module.graph.nodes):
            if self.rewrite and attention_call(node.target, node.args, node.kwargs):
                self.rewrite(node)
            elif self.rewrite is use_decode_kernel and node.target is average:
                _use_decode_kernel_for_both_halves(node)
        module.recompile()
        decoding = self.rewrite is use_decode_kernel and torch.cuda.is_available()
        return compile_fx(module, inputs, config_patches=FEWER_KERNELS if decoding else {})


def compile_function(function: Callable[..., Tensor], rewrite: Rewrite | None = None) -> Any:
    # Left to itself, Dynamo makes a size symbolic once it has seen two values of it. A model's
    # kernels would then depend on which models ran before it.
    compiled = torch.compile(function, backend=Backend(rewrite), fullgraph=True, dynamic=False)

    def call(*args: Any) -> Any:
        # Each model, and each kind of layer, is one more version of the same function.
        with torch._dynamo.config.patch(recompile_limit=256):
            return compiled(*args)

    return call


def _run_block(block: nn.Module, *inputs: Any) -> Any:
    return block.forward(*inputs)


class CompiledBlock(nn.Module):
    def __init__(self, block: nn.Module, run: Callable[..., Tensor]) -> None:
        super().__init__()
        self.block, self.run = block, run

    def forward(self, x: Tensor, pos: Tensor, rope: Rotary, cache: LayerCache | None) -> Tensor:
        if cache is not None:
            _mark_varying([x, pos, rope.cos, rope.sin], [cache])
        return self.run(self.block, x, pos, rope, cache)


def _mark_varying(by_row: list[Tensor], caches: list[LayerCache]) -> None:
    """One compiled step serves every length, and every number of rows above one."""
    vary = torch._dynamo.maybe_mark_dynamic
    for rows in by_row:
        vary(rows, 0)
    for cache in caches:
        _mark_varying([], list(getattr(cache, "parts", {}).values()))
        for buffer in cache.buffers:
            vary(buffer, [0, 2])
        for table in vars(getattr(cache, "inner", cache)).values():
            if isinstance(table, Tensor):
                vary(table, [0, 1])


def compile_blocks(model: GPT, rewrite: Rewrite | None) -> GPT:
    """A second handle on the same weights, whose blocks are compiled. `model` stays plain."""
    for function in (read_stream, score, average):
        torch.compiler.allow_in_graph(function)  # as one node, which a rewrite can find
    twin = copy.copy(model)
    if rewrite is use_decode_kernel and borrowing(model):
        # A stream could pass from one compiled block to the next only as a dense copy.
        twin.features = partial(_whole_stack, compile_function(GPT.features, rewrite), model)  # type: ignore[method-assign]
        return twin
    run = compile_function(_run_block, rewrite)
    twin._modules = dict(model._modules)
    twin.blocks = nn.ModuleList(CompiledBlock(block, run) for block in model.blocks)
    return twin


def _whole_stack(run: Any, model: GPT, tokens: Tensor, pos: Tensor, cache: KVCache) -> Tensor:
    _mark_varying([tokens, pos], cache.layers)
    features: Tensor = run(model, tokens, pos, cache)
    return features


def _swap(node: fx.Node, target: Callable[..., Tensor], *args: Any) -> None:
    node.target, node.args, node.kwargs = target, args, {}


def use_causal_kernel(node: fx.Node) -> None:
    """For training, where the caller has seen that every mask is the plain causal one."""
    if found := attention_call(node.target, node.args, node.kwargs):
        q, k, v, _, scale = found
        _swap(node, causal_attention, q, k, v, scale)


def use_masked_kernel(node: fx.Node) -> None:
    """For training with any other mask."""
    if found := attention_call(node.target, node.args, node.kwargs):
        _swap(node, masked_attention, *found)


def use_decode_kernel(node: fx.Node) -> None:
    """Hand the Triton kernel the cache as it is stored. Inductor then drops the copy."""
    if found := attention_call(node.target, node.args, node.kwargs):
        q, k, v, mask, scale = found
        unstacked = q.args[0] if q.target == "reshape" else q
        _swap(node, _decode_attention, q, unstacked, mask, *_as_stored(k), *_as_stored(v), scale)


def _recipe(node: Any) -> scores.Recipe | None:
    """How these scores are made, if the kernel can make them."""
    if not isinstance(node, fx.Node) or node.op not in ("call_function", "call_method"):
        return None
    if node.target is score:
        return scores.first_recipe(node.args, node.kwargs, _example)
    if getattr(_example(node), "dtype", None) != torch.float32:
        return None
    return scores.next_recipe(node.target, node.args, node.kwargs, _recipe)


def _use_decode_kernel_for_both_halves(node: fx.Node) -> None:
    made, v, mask = scores.average_call(node.args, node.kwargs)
    if (recipe := _recipe(made)) and _example(mask).ndim == 4:
        q, k, *rest = recipe
        KV = _example(v).shape[1]
        _swap(node, _both_halves, q, mask, KV, *rest, *_as_stored(k), *_as_stored(v))


def _both_halves(
    q: Tensor, mask: Tensor, KV: int, scale: float, cap: Any, extra: Any, *streams: Any
) -> Tensor:
    whole = scores.stacked(scores.Recipe(q, None, scale, cap, extra), streams[3], mask, KV)
    y = _decode_attention(whole.call.q, q, whole.call.mask, *streams, scale, cap, whole.sink)
    return y.reshape(whole.shape)


def _example(node: Any) -> Any:
    """The stand-in tensor that tracing gave a node."""
    return node and node.meta.get("example_value")


def _as_stored(node: Any) -> Packed:
    """The nodes that a stream is read from."""
    if node.op == "call_method" and _changes_no_number(node):
        inner = _as_stored(node.args[0])
        return inner if inner.data is not node.args[0] else Packed(node)
    if found := stream_call(node.target, node.args, node.kwargs):
        data, scales, table = found
        nodes = merged(_as_stored(data), scales and _as_stored(scales), table)
        if nodes and Packed(*map(_example, nodes)).fits_the_kernels():
            return nodes
    return Packed(node)


def _changes_no_number(node: Any) -> bool:
    before, after = _example(node.args[0]), _example(node)
    return getattr(Tensor, node.target, None) in HARMLESS and before.dtype == after.dtype


def _decode_attention(q: Tensor, unstacked: Tensor, mask: Tensor, *rest: Any) -> Tensor:
    mask = without_repeats(mask)
    if mask.dtype == torch.bool and mask.ndim == unstacked.ndim == 4:
        # This changes no result, as a NaN query gives NaN under any mask. It makes the mask wait
        # for what the query is made from, and Inductor then builds both in one kernel.
        mask = mask | unstacked[:, :1, :1, :1].isnan()
    out: Tensor = _opaque_kernel(q, mask, *rest)
    return out


# Any strides will do. Without that tag, Inductor may copy the cache to give it other ones.
@torch.library.custom_op(
    "kvgpt::decode_attention", mutates_args=(), tags=[torch.Tag.flexible_layout]
)
def _opaque_kernel(
    q: Tensor, mask: Tensor,
    k: Tensor, k_scales: Tensor | None, k_table: Tensor | None,
    v: Tensor, v_scales: Tensor | None, v_table: Tensor | None, scale: float | None,
    cap: float | None = None, sink: Tensor | None = None,
) -> Tensor:  # fmt: skip
    from kvgpt.fast.gpu.triton_attention import decode_attention

    return decode_attention(q, mask, k, k_scales, k_table, v, v_scales, v_table, scale, cap, sink)


@_opaque_kernel.register_fake
def _(q: Tensor, mask: Tensor, k: Tensor, scales: Any, table: Any, v: Tensor, *_: Any) -> Tensor:
    return q.new_empty(*q.shape[:3], v.shape[-1])
