"""Recognise the two calls that the fast paths stand in for, however their arguments are given.

They are PyTorch's fused attention, and model.py's `read_stream`. Every path reads them here.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kvgpt import model
from kvgpt.common.deferred import CAN_DEFER
from kvgpt.common.device import scratch_budget
from kvgpt.fast.packed import Packed, Unexpanded, as_stored, tensors_in

ATTENTION = {F.scaled_dot_product_attention, torch.ops.aten.scaled_dot_product_attention.default}
# On a stream that already has the dtype, these change no number.
HARMLESS = {
    Tensor.contiguous,
    Tensor.to,
    Tensor.type_as,
    Tensor.float,
    Tensor.half,
    Tensor.bfloat16,
}
IN_PLACE_OPERATORS = {
    "__setitem__", "__iadd__", "__isub__", "__imul__", "__imod__", "__itruediv__", "__idiv__",
    "__ifloordiv__", "__ipow__",
    "__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__",
}  # fmt: skip


def writes_in_place(func: Any, kwargs: Any) -> bool:
    name = getattr(func, "__name__", "")
    by_name = name in IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    return by_name or "out" in kwargs or bool(kwargs.get("inplace"))


class AttentionCall(NamedTuple):
    """Of tensors, or in a traced graph, of the nodes that make them."""

    q: Any
    k: Any
    v: Any
    mask: Any
    scale: float | None


def attention_call(func: Any, args: Any, kwargs: Any) -> AttentionCall | None:
    """If this is PyTorch's attention, with a mask and nothing that our kernels lack."""
    if func not in ATTENTION:
        return None
    names = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
    given = dict(zip(names, args, strict=False)) | kwargs
    q, k, v, mask, scale = (given.pop(name, None) for name in (*names[:4], "scale"))
    given.pop("enable_gqa", None)  # `_one_head_for_each` sees whether it does anything
    if mask is None or any(given.values()) or not _one_head_for_each(q, k, v):
        return None
    return AttentionCall(q, k, v, mask, scale)


def _one_head_for_each(*inputs: Any) -> bool:
    """Whether the queries are stacked by group, as `attend` leaves them."""
    q, k, v = (x if isinstance(x, Tensor) else x.meta["example_value"] for x in inputs)
    return bool(q.ndim == k.ndim == v.ndim == 4 and q.shape[:2] == k.shape[:2] == v.shape[:2])


def stream_call(func: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any] | None:
    """(data, scales, table), if this is `read_stream` and it still does what our kernels do."""
    if func is not model.read_stream or not _is_unedited(func):
        return None
    given = dict(zip(("data", "scales", "table"), args, strict=False)) | kwargs
    return given["data"], given.get("scales"), given.get("table")


@functools.cache
def _is_unedited(read_stream: Any) -> bool:
    def same_results() -> bool:
        data = torch.arange(-127, 128).to(torch.int8).view(15, 17)
        scales = torch.linspace(1e-3, 9, 15)[:, None]
        table = torch.arange(15).flip(0).view(1, 1, 15)
        scaled = read_stream(data[None, None], scales=scales[None, None])
        gathered = read_stream(data, table=table)
        return bool(scaled.equal(data[None, None] * scales) and gathered.equal(data[table]))

    with ThreadPoolExecutor(1) as pool:  # in another thread, no recorder or compiler is watching
        return pool.submit(same_results).result()


def merged(data: Packed, scales: Packed | None, table: Any) -> Packed | None:
    """One read, for a `read_stream` of what earlier ones gave. An 8-bit paged cache makes three."""
    if data.scales is not None:
        return None
    if scales is None:
        return Packed(data.data, None, table) if data.table is None and table is not None else None
    if table is not None or scales.scales is not None or data.table is not scales.table:
        return None
    return Packed(data.data, scales.data, data.table)


def put_off(func: Any, args: Any, kwargs: Any, only_large: bool) -> Tensor | None:
    """If this call would make a dense copy of a cache, a stand-in for the copy."""
    if func in HARMLESS and isinstance(args[0], Unexpanded) and args[0].dense is None:
        tiny = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
        return args[0] if func(tiny, *args[1:], **kwargs) is tiny else None
    if func is Tensor.__getitem__ and isinstance(args[0], Unexpanded) and args[0].dense is None:
        index = args[1] if isinstance(args[1], tuple) else (args[1],)
        whole_vectors = len(index) <= 3 and all(isinstance(x, slice) for x in index)
        return Unexpanded.standing_for(args[0].packed.part(index)) if whole_vectors else None
    if not (CAN_DEFER and (found := stream_call(func, args, kwargs))):
        return None
    data, scales, table = found
    packed = merged(as_stored(data), None if scales is None else as_stored(scales), table)
    if packed is None or not packed.fits_the_kernels():
        return None
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(packed)):
        return None
    # Size is judged by the count of vectors, so that 8-bit data and its scales get one answer.
    vectors = torch.Size(packed.shape[:-1]).numel()
    if only_large and vectors * 1024 <= scratch_budget(packed.data.device):
        return None
    return Unexpanded.standing_for(packed)
