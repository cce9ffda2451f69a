"""A CUDA graph for the CPU: record one step's tensor operations, then replay them natively.

A decode step is thousands of tiny operations, and Python spends longer dispatching them than
the processor spends on the weights. The recorder watches model.py run once, and keeps every
tensor at its address. Operations that the kernels in `cpu/` know become instructions; any other is
replayed through PyTorch, so whatever an edit uses still works.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from kvgpt.cache import nibbles
from kvgpt.cache.parts import Coded, InParts, Part, attend_to_parts, call_in_parts
from kvgpt.common.allocation import in_one_block
from kvgpt.common.deferred import Deferred, all_real
from kvgpt.common.device import free_memory
from kvgpt.common.errors import PeekError
from kvgpt.fast import scores
from kvgpt.fast.calls import attention_call, put_off
from kvgpt.fast.constants import Constants, is_random
from kvgpt.fast.coverage import count_kernel_call
from kvgpt.fast.cpu import instructions as ops
from kvgpt.fast.cpu import simd
from kvgpt.fast.cpu.attention import AHEAD, TILE
from kvgpt.fast.cpu.buffers import share_buffers
from kvgpt.fast.cpu.launch import (
    Instruction,
    encode,
    fits_int8_kernel,
    floats,
    int8_instructions,
    number,
    pair_product,
    product_shares,
    simple,
    thread_count,
)
from kvgpt.fast.cpu.products import in_streams
from kvgpt.fast.indices import IndexStep, check_bounds, index_step
from kvgpt.fast.masks import without_repeats
from kvgpt.fast.packed import Packed, Unexpanded, as_stored, coded_as_stored, tensors_in
from kvgpt.fast.sharing import SharedResultChangedError, SharedResults, storage
from kvgpt.storage.int8_weights import Int8Weight, int8_product

aten = torch.ops.aten
POINTWISE = {
    aten.add.Tensor: ops.ADD, aten.sub.Tensor: ops.SUB, aten.mul.Tensor: ops.MUL,
    aten.div.Tensor: ops.DIV, aten.abs.default: ops.ABS, aten.round.default: ops.ROUND,
    aten.silu.default: ops.SILU, aten.sigmoid.default: ops.SIGMOID, aten.exp.default: ops.EXP,
}  # fmt: skip
MAX_ROWS = 64  # beyond this many rows, PyTorch's fp32 products are as fast
SHARED_FROM = 8000  # numbers, for the operations that go row by row


class _Watcher(TorchFunctionMode):
    """Sees calls before PyTorch takes them apart into the operations that the recorder gets."""

    def __init__(self, recorder: "Recorder") -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__):  # these pass no recorder
            raise PeekError
        if (product := int8_product(func, args, kwargs)) and fits_int8_kernel(*product[:2]):
            with _disable_current_modes():
                return self.recorder.int8_linear(*product)
        if call := call_in_parts(func, args, kwargs):
            with self:
                return call()
        if func is attend_to_parts:
            with _disable_current_modes():
                y = self.recorder.attention_to(*args)
            if y is None and any(part.spans for part in args[1]):
                raise NotImplementedError(
                    "a cut cache's widths must be multiples of 8, or 16 in 4 bits"
                )
            return func(*args) if y is None else y
        if func is nibbles.pack and args[0].is_contiguous() and args[0].shape[-1] % 16 == 0:
            with _disable_current_modes():
                return self.recorder.pack(*args)
        # A dense copy of a paged or 8-bit cache is put off. If only attention reads it, it is
        # never made.
        if (stand_in := put_off(func, args, kwargs, only_large=False)) is not None:
            self.recorder.remember_state(stand_in)
            return stand_in
        if whole := scores.whole_call(func, args, kwargs):
            with _disable_current_modes():  # as it is when the recorder is given an operation
                y = self.recorder.attention(*whole.call, whole.cap, whole.sink)
            if y is not None:
                return y.reshape(whole.shape)
        if (stand_in := scores.follow(func, args, kwargs)) is not None:
            return stand_in
        return func(*args, **kwargs)


class Recorder(TorchDispatchMode):
    def __init__(self, share: bool, narrow: dict[int, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Instruction | Callable[[], object]] = []
        self.narrow = narrow
        self.shared = SharedResults(share)
        self.constants = Constants()
        self.prefilled: list[Tensor] = []  # outputs that the program writes only in part
        self.scratch: dict[int, Tensor] = {}
        self.read_at: dict[int, tuple[Tensor, Any]] = {}  # each stand-in, and its cache's state

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports the compiler, which takes a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (call := attention_call(func, args, kwargs)) and (
            y := self.attention(*call)
        ) is not None:
            return y
        args, kwargs = self.made_real(args), self.made_real(kwargs)
        if func not in self.WHOLE and func.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if func.is_view or func is aten._unsafe_view.default:
            return func(*args, **kwargs)
        if torch.Tag.data_dependent_output in func.tags:
            raise PeekError
        if func._schema.is_mutable:
            return self.mutate(func, args, kwargs)
        return self.once(func, args, kwargs)

    def once(self, func: Any, args: Any, kwargs: Any) -> Any:
        if is_random(func) and func not in self.WHOLE:
            return self.compute(func, args, kwargs)
        return self.shared.once(func, args, kwargs, lambda: self.compute(func, args, kwargs))

    def compute(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is aten.linear.default and (out := self.linear(*args)) is not None:
            return out
        out = func(*args, **kwargs)
        if not list(tensors_in(out)):
            raise NotImplementedError(f"{func} gives Python a value that a replay would not update")
        if self.constants.adopt(func, (args, kwargs), out):
            return out
        if isinstance(out, Tensor) and (step := index_step(func, args, kwargs, out)):
            self.steps.append(step)
        elif not (isinstance(out, Tensor) and self.translate(func, out, args, kwargs)):
            self.steps.append(partial(_into, list(tensors_in(out)), func, args, kwargs))
        return out

    def mutate(self, func: Any, args: Any, kwargs: Any) -> Any:
        self.steps[:0] = self.constants.before_writing(func, args, kwargs)
        out = func(*args, **kwargs)
        if torch.Tag.inplace_view in func.tags:
            raise NotImplementedError(f"{func} changes a tensor's shape in place")
        self.shared.written(args[0] if out is None else out)
        match args:
            case (buffer, [Tensor() as rows, None, Tensor() as slots], x) if (
                func is aten.index_put_.default
                and simple(buffer, x)
                and (buffer.ndim, rows.ndim, slots.ndim) == (4, 2, 2)
                and rows.dtype == slots.dtype == torch.int64
                and not kwargs
            ):  # a cache write
                places = torch.broadcast_tensors(rows, slots)[0].shape
                x = x.expand(*places, buffer.shape[1], buffer.shape[3])  # one row comes squeezed
                checked = self.in_bounds(rows, len(buffer)), self.in_bounds(slots, buffer.shape[2])
                indices = [i[:, :, None, None].expand(x.shape) for i in checked]
                shared = x.numel() >= SHARED_FROM
                self.emit(ops.PUT, x.shape, buffer, x, None, *indices, splits=shared)
            case _:
                self.steps.append(partial(func, *args, **kwargs))
        return out

    def remember_state(self, stand_in: Tensor) -> None:
        self.read_at.setdefault(id(stand_in), (stand_in, self.shared.identify(as_stored(stand_in))))

    def stored(self, x: Tensor) -> Packed:
        """A stream as the cache has it, which must be as it was when model.py read it."""
        packed = as_stored(self.made_real(x) if isinstance(x, InParts) else x)
        unexpanded = isinstance(x, Unexpanded) and x.dense is None
        if unexpanded and self.read_at[id(x)][1] != self.shared.identify(packed):
            raise NotImplementedError("the cache is written between a read and its use")
        return packed

    def made_real(self, value: Any) -> Any:
        """Something other than our kernel reads these, so their copies are recorded after all."""
        stand_ins = [x for x in tensors_in(value) if isinstance(x, Deferred)]
        if not stand_ins:
            return value
        for x in stand_ins:
            if isinstance(x, Unexpanded):
                self.stored(x)
        with self:
            return all_real(value)

    # From PyTorch's operations to instructions.

    WHOLE = frozenset([
        aten.linear.default, aten.scaled_dot_product_attention.default, aten.rms_norm.default,
        aten.layer_norm.default,
    ])  # fmt: skip

    def emit(self, op: int, sizes: Any, *operands: Tensor | None, splits: int = 0) -> None:
        header = [op, splits, *[1] * (4 - len(sizes)), *sizes]
        self.steps.append(Instruction(header, list(operands)))

    def rowwise(self, op: int, out: Tensor, *inputs: Tensor | float | None) -> Tensor:
        tensors = [
            x if x is None or isinstance(x, Tensor) else floats(out.shape[-1:]).fill_(x)
            for x in inputs
        ]
        operands = [out, *(x if x is None else x.expand(out.shape) for x in tensors)]
        self.emit(op, out.shape, *operands, splits=out.numel() >= SHARED_FROM)
        return out

    def in_bounds(self, index: Tensor, size: int) -> Tensor:
        """The kernels follow an index blindly, so each replay checks it first."""

        def checked() -> Tensor:
            out = torch.empty(index.shape, dtype=torch.int64, device="cpu")
            self.steps.append(step := IndexStep(check_bounds, index, size, out))
            step()
            return out

        result: Tensor = self.shared.once(check_bounds, (index, size), {}, checked)
        return result

    def bias(self, mask: Tensor) -> Tensor:
        """The mask in the order that the kernel reads: (B, KV, fours of queries, numbers)."""

        def interleaved() -> Tensor:
            rows = without_repeats(mask[(None,) * (4 - mask.ndim)])
            rows = rows.view(torch.int8) if rows.dtype == torch.bool else rows
            B, KV, G, S = rows.shape
            out = floats(B, KV, -(-G // 4), 4 * (S + -S % TILE)).fill_(-math.inf)
            self.emit(ops.BIAS, rows.shape, out, rows)
            return out

        result: Tensor = self.shared.once(ops.BIAS, (mask,), {}, interleaved)
        return result

    def run_from(self, start: int) -> None:
        """The recording needs values too, and PyTorch's 16-bit products can be very slow."""
        encode([step for step in self.steps[start:] if isinstance(step, Instruction)])()

    def translate(self, func: Any, out: Tensor, args: Any, kwargs: Any) -> bool:
        if func is aten.embedding.default and len(args) == 2 and simple(out, args[0]):
            table, index = args
            if index.dtype != torch.int64:
                return False
            rows = self.in_bounds(index, len(table))[..., None]
            shared = out.numel() >= SHARED_FROM
            self.emit(ops.GET, out.shape, out, table, None, rows, splits=shared)
            return True
        if not args or not simple(out, args):
            return False
        x = args[0]
        if func in POINTWISE and out.is_floating_point() and not kwargs:
            self.rowwise(POINTWISE[func], out, *args)
        elif func in (aten._to_copy.default, aten.clone.default):
            self.rowwise(ops.COPY, out, x)
        elif func is aten.neg.default and out.is_floating_point():
            self.rowwise(ops.MUL, out, x, -1)
        elif func is aten.relu.default:
            self.rowwise(ops.MAX, out, x, 0)
        elif func is aten.gelu.default and kwargs == {"approximate": "tanh"}:
            self.rowwise(ops.GELU, out, x)
        elif func is aten.clamp.default:
            for op, bound in zip((ops.MAX, ops.MIN), args[1:], strict=False):
                x = x if bound is None else self.rowwise(op, out, x, bound)
        elif func is aten.amax.default and args[1:] == ([-1], True):
            self.emit(ops.ROW_MAX, x.shape, out, x)
        elif func is aten.cat.default and all(part.ndim == out.ndim for part in x):
            dim = args[1] if len(args) > 1 else 0
            for to, part in zip(out.split([p.shape[dim] for p in x], dim), x, strict=True):
                self.rowwise(ops.COPY, to, part)
        elif func is aten.roll.default and args[2:] == ([-1],) and 0 < args[1][0] < x.shape[-1]:
            (shift,) = args[1]
            self.rowwise(ops.COPY, out[..., shift:], x[..., :-shift])
            self.rowwise(ops.COPY, out[..., :shift], x[..., -shift:])
        elif func is aten.rms_norm.default and len(args[1]) == 1 and len(args) == 4:
            self.rowwise(ops.RMS_NORM, out, x, 1 if args[2] is None else args[2], None, args[3])
        elif func is aten.layer_norm.default and len(args[1]) == 1:
            weight, bias, eps = [*args[2:], *[None, None, 1e-5][len(args) - 2 :]][:3]
            self.rowwise(ops.LAYER_NORM, out, x, 1 if weight is None else weight, bias, eps or 0)
        elif func is aten.bmm.default and (x.shape[1] <= 8 or x.numel() * out.shape[2] < 2**21):
            self.emit(ops.BMM, (*x.shape, out.shape[2]), out, x, args[1], splits=x.numel() >= 512)
        else:
            return False
        return True

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if not simple(x, weight, bias) or weight.ndim != 2 or not weight.is_contiguous():
            return None
        (N, K), M, start = weight.shape, math.prod(x.shape[:-1]), len(self.steps)
        if (
            K % 8
            or x.shape[-1] != K
            or (M > MAX_ROWS and x.dtype == torch.float32 and N * K > 2**14)
        ):
            return None
        if N < 8:  # the kernel takes eight rows of weights at once
            self.prefilled.append(eight := weight.new_zeros(8, K))
            self.rowwise(ops.COPY, eight[:N], weight)
            self.run_from(start)
            y = cast(Tensor, self.linear(x, eight))[..., :N]
            out = torch.empty(y.shape, dtype=y.dtype)
            self.rowwise(ops.COPY if bias is None else ops.ADD, out, y, bias)
            self.run_from(len(self.steps) - 1)
            return out
        shape, dtype = (*x.shape[:-1], N), x.dtype
        y = torch.empty(shape, dtype=dtype if bias is None else torch.float32, device="cpu")
        twin = self.narrow.get(weight.data_ptr())
        weight = twin if twin is not None and twin.shape == weight.shape else weight
        if simd.MULTIPLIES_PAIRS and dtype == weight.dtype == torch.bfloat16 and K % 32 == 0:
            x = x if x.is_contiguous() else self.rowwise(ops.COPY, x.new_empty(x.shape), x)
            self.steps += pair_product(y, x.view(M, K), weight)
        else:
            if weight.dtype == torch.bfloat16 and not in_streams(M):
                x = self.rowwise(ops.UNZIP, floats(x.shape), x)
            elif x.dtype != torch.float32 or not x.is_contiguous():
                x = self.rowwise(ops.COPY, floats(x.shape), x)
            self.emit(ops.LINEAR, (M, N, K), y, x, weight, splits=product_shares(M, N, K))
        if bias is not None:
            y = self.rowwise(ops.ADD, torch.empty(shape, dtype=dtype), y, bias)
        self.run_from(start)
        return y

    def int8_linear(self, x: Tensor, weight: Int8Weight, bias: Tensor | None) -> Tensor:
        x, (N, width), start = self.made_real(x), weight.padded.shape, len(self.steps)
        shape, dtype = (*x.shape[:-1], N), x.dtype
        if width != x.shape[-1] or not x.is_contiguous():
            self.prefilled.append(padded := floats(*x.shape[:-1], width).zero_())
            self.rowwise(ops.COPY, padded[..., : x.shape[-1]], x)
            x = padded
        y = torch.empty(shape, dtype=dtype if bias is None else torch.float32, device="cpu")
        self.steps += int8_instructions(y, x.view(-1, width), weight)
        if bias is not None:
            y = self.rowwise(ops.ADD, torch.empty(shape, dtype=dtype), y, bias)
        self.run_from(start)
        return y

    def pack(self, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        data, scales = nibbles.pack(x, dtype)
        operands = [each.view(-1, each.shape[-1]) for each in (data, scales, x)]
        self.emit(ops.PACK, operands[2].shape, *operands)
        return data, scales

    def table(self, table: Tensor, data: Tensor) -> Tensor:
        return self.in_bounds(table, len(data))[..., None]

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None,
        cap: float | None = None, sink: Tensor | None = None,
    ) -> Tensor | None:  # fmt: skip
        if not (simple(k, v) and k.shape[:3] == v.shape[:3] and k.shape[3] == q.shape[3]):
            return None
        return self.attention_to(q, [Part(Coded(k), Coded(v), mask)], scale, cap, sink)

    def attention_to(
        self, q: Tensor, parts: list[Part], scale: float | None,
        cap: float | None = None, sink: Tensor | None = None,
    ) -> Tensor | None:  # fmt: skip
        """Each part is one instruction, whose results are merged as those of its splits are."""
        streams = [[coded_as_stored(x, self.stored) for x in (p.k, p.v)] for p in parts]
        (B, KV, G, D), DV = q.shape, streams[0][1].width
        masks = [part.mask for part in parts if part.mask is not None]
        readable = all(x.is_cpu and (x.dtype == torch.bool or simple(x)) for x in masks)
        data = [x.data for pair in streams for x in pair]
        in_eights = all(x.stride(-1) == 1 and x.shape[-1] % 8 == 0 for x in data)
        if not (simple(q) and readable and in_eights):
            return None
        q = self.made_real(q)
        masks = [self.made_real(part.mask) for part in parts]
        count_kernel_call(*data)

        start, threads, fours = len(self.steps), thread_count(), -(-G // 4)
        scale = D**-0.5 if scale is None else scale
        scaled = self.rowwise(ops.MUL, floats(q.shape), q, scale)
        lengths = [
            part.spans.longest if part.spans else keys.shape[2]
            for part, (keys, _) in zip(parts, streams, strict=True)
        ]
        # With few heads, or uneven ones, the threads share each.
        few = 8 * threads > B * KV or (B % threads != 0 and KV % threads != 0)
        uneven = [few or (part.spans is not None and B % threads != 0) for part in parts]
        counts = [threads if shared else 1 for shared in uneven]
        results = floats(B, KV, sum(counts), 4 * fours * (16 + DV))
        each = zip(parts, streams, masks, lengths, counts, results.split(counts, 2), strict=True)
        for part, pair, mask, S, count, out in each:
            if mask is None:
                bias = self.no_bias(S).expand(B, KV, fours, -1)
            else:
                bias = self.bias(mask.expand(*mask.shape[:-1], S)).expand(B, KV, fours, -1)
            rounded_queries = 4 * fours * (D + 2)  # with their scales
            size = (2 + fours) * bias.shape[-1] + 8 * AHEAD + rounded_queries
            if size not in self.scratch:
                self.scratch[size] = floats(threads, size)
            stored = [
                x for data, scales, table in pair
                for x in (data, scales, None if table is None else self.table(table, data))
            ]  # fmt: skip
            bounds = part.spans.bounds if part.spans else None
            operands = out, scaled, bias, *stored, self.scratch[size], number(cap), bounds
            self.emit(ops.ATTEND, (B * KV, G, S, D), *operands, splits=count)

        if sink is not None:
            sink = self.rowwise(ops.COPY, floats(sink.shape), sink).flatten(0, 1)
        self.emit(
            ops.MERGE,
            (B * KV, G, sum(counts), DV),
            results,
            sink,
            splits=results.numel() >= SHARED_FROM,
        )
        merged = results[:, :, 0].unflatten(-1, (-1, 16 + DV))[:, :, :G, 16:]
        out = self.rowwise(ops.COPY, torch.empty(merged.shape, dtype=q.dtype), merged)
        self.run_from(start)
        return out

    def no_bias(self, S: int) -> Tensor:
        zeros: Tensor = self.shared.once(torch.zeros, (4 * (S + TILE),))
        return zeros


def _into(outs: list[Tensor], func: Any, args: Any, kwargs: Any) -> None:
    result = func(*args, **kwargs)
    for out, x in zip(outs, [result] if isinstance(result, Tensor) else result, strict=True):
        if out.shape != x.shape:
            raise NotImplementedError(f"the shape that {func} returns depends on the data")
        out.copy_(x)


def narrow_copies(model: torch.nn.Module) -> dict[int, Tensor]:
    """bf16 copies, by address, of the fp32 matrices that bf16 holds exactly.

    Most published weights are bf16. Reading them so gives the same results from half the bytes.
    """

    def exact(weight: Tensor) -> bool:
        bits = weight.detach().numpy().view(np.uint32)
        return not any(np.bitwise_or.reduce(x, axis=None) & 0xFFFF for x in (bits[0], bits))

    matrices = [w for w in model.parameters() if w.ndim == 2 and not isinstance(w, Int8Weight)]
    found = [w for w in matrices if w.dtype == torch.float32 and exact(w)]
    if sum(weight.nbytes for weight in found) > free_memory(torch.device("cpu")):
        return {}
    copies = in_one_block(list(found), torch.bfloat16)
    return {weight.data_ptr(): copy for weight, copy in zip(found, copies, strict=True)}


def record(
    step: Callable[[], Tensor], narrow: dict[int, Tensor] | None = None, share: bool = True
) -> Callable[[], Tensor]:
    """Run `step` once, and return a function that repeats it on its inputs' current values."""
    recorder = Recorder(share, narrow or {})
    try:
        with recorder, _Watcher(recorder):
            out = step()
    except SharedResultChangedError:
        return record(step, narrow, share=False)
    except Exception:
        torch.compiler.reset()  # it remembers code that it met under the recorder as untraceable
        raise
    others = [(step.args, step.keywords) for step in recorder.steps if isinstance(step, partial)]
    kept = set(map(storage, tensors_in([out, recorder.prefilled, others])))
    share_buffers([step for step in recorder.steps if isinstance(step, Instruction)], kept)
    calls: list[Any] = []
    for native, group in groupby(recorder.steps, lambda step: isinstance(step, Instruction)):
        steps: list[Any] = list(group)
        calls += [encode(steps)] if native else steps

    def replay() -> Tensor:
        for call in calls:
            call()
        return out

    replay.pytorch_calls = sum(not isinstance(s, Instruction | IndexStep) for s in recorder.steps)  # type: ignore[attr-defined]
    return replay
