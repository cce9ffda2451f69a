"""The contract that every attention variant must keep.

Each check's docstring is the likely cause when it fails.
"""

import copy
import re
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvgpt.cache.describe import caching
from kvgpt.cache.paged import scattered
from kvgpt.cache.precision import Precision
from kvgpt.common.console import quiet
from kvgpt.common.errors import first_line
from kvgpt.common.tidy import leaving_no_trace
from kvgpt.fast.coverage import Coverage
from kvgpt.fast.eager import good_kernels
from kvgpt.fast.packed import tensors_in
from kvgpt.fast.paths import PLAIN, choose_paths
from kvgpt.fast.stepper import Stepper
from kvgpt.lab.causes import explain, first_to_differ
from kvgpt.model import GPT, Attention, KVCache, LayerCache, State, keepers
from kvgpt.options import TrainOptions
from kvgpt.storage import checkpoint
from kvgpt.tokens.tokenizer import Tokenizer
from kvgpt.train import batch_loss
from kvgpt.training.loss import Loss
from kvgpt.training.optim import Optimizer

ROWS, LENGTH, WINDOW = 3, 24, 7
CHUNKS = [5, 1, 10, 8]
# How the recorders and Dynamo say that a step looks at a tensor's value.
READS_A_VALUE = re.compile(r"(?i)\.item\b|tolist|data.dependent|depends on the data|gives Python")
REPLAYED = "A step is recorded once and replayed: it cannot use .item(), or branch on a tensor."
NOT_SUPPORTED = (
    "That message is the recorder's or the compiler's own. If `--attention grouped` fails in the "
    "same way on an unedited model.py, the fault is in this machine's compiler."
)


class BrokenError(Exception):
    def __init__(self, problem: str, cause: str | None = None) -> None:
        super().__init__(problem)
        self.cause = cause  # if it is not the check's usual one


def require(condition: object, what: str) -> None:
    if not condition:
        raise BrokenError(what)


def same(actual: Tensor, expected: Tensor, what: str, tolerance: float = 1e-3) -> None:
    error = float((actual - expected).abs().max())
    require(error <= tolerance, f"{what} differ by {error:.2g}")


def alike(
    model: GPT,
    runs: tuple[Callable[[], Tensor], Callable[[], Tensor]],
    what: str,
    check: Callable[..., Any],
    tokens: int = LENGTH,
) -> None:
    """Like `same`, for the first logits of two runs. It finds the layer where they part."""
    cached = check is not causality
    try:
        same(runs[0]()[:, :tokens], runs[1]()[:, :tokens], what, 1e-3 if cached else 1e-5)
    except BrokenError as error:
        found = first_to_differ(model, *runs, tokens)
        raise BrokenError(str(error), explain(model, found, str(check.__doc__), cached)) from None


@torch.no_grad()
def in_chunks(
    model: GPT, tokens: Tensor, sizes: list[int], cache: Callable[[int], KVCache] | None = None
) -> Tensor:
    """`cache` gives the cache, cut to a length. By default it is a new one."""
    cache = cache or model.new_cache(ROWS, LENGTH).view
    pos = torch.arange(tokens.shape[1], device=tokens.device)[None]
    chunks = zip(tokens.split(sizes, 1), pos.split(sizes, 1), accumulate(sizes), strict=True)
    return torch.cat([model(x, at, cache(end)) for x, at, end in chunks], dim=1)


@torch.no_grad()
def causality(model: GPT, tokens: Tensor) -> None:
    """Something looks ahead: the mask is missing or reversed, or an operation mixes along T."""
    for cut in (1, LENGTH // 2, LENGTH - 1):
        other = torch.cat([tokens[:, :cut], (tokens[:, cut:] + 1) % 256], dim=1)
        what = f"after changing the tokens from {cut} on, the earlier logits"
        alike(model, (partial(model, other), partial(model, tokens)), what, causality, cut)


@torch.no_grad()
def spelled_out(model: GPT, tokens: Tensor) -> None:
    """An edit to `attend_by_steps` is not running: set FUSED_ATTENTION to False in model.py."""
    found = []
    with model.norm.register_forward_hook(lambda _, __, features: found.append(features)):
        model.attention_weights(tokens)
        model.features(tokens)
    same(found[0], found[1], "the results of attention by steps and of the fused call")


def _ring_contents(attn: Attention, last: int) -> Tensor:
    """The position in each slot, by following `slot` from the first token. -1 is empty."""
    pos = torch.arange(last + 1)
    return torch.full((attn.window,), -1).scatter_reduce(0, attn.slot(pos), pos, "amax")


def _some_positions(end: int) -> list[int]:
    return sorted({*range(min(end, LENGTH)), *range(end - 1, 0, -max(1, end // 50))})


def slot_rule(model: GPT, tokens: Tensor) -> None:
    """`occupant` must undo `slot`. If a variant overrides one of them, it needs both."""
    for attn in (attn for attn in caching(model) if attn.window):
        end, slots = 3 * attn.window + LENGTH, torch.arange(attn.window)
        places = attn.slot(torch.arange(end))
        if not (
            places[: attn.window].equal(slots) and 0 <= places.min() <= places.max() < len(slots)
        ):
            raise BrokenError(
                f"`slot` gives {places[:LENGTH].tolist()} for a cache of {attn.window} slots",
                "`self.window` is the number of slots. `slot` must stay below it, and fill them "
                "in order before it reuses any.",
            )
        for last in _some_positions(end):
            true = _ring_contents(attn, last)[: last + 1].tolist()
            said = attn.occupant(slots, torch.tensor([[last]])).flatten()[: last + 1].tolist()
            what = f"after token {last} the slots hold {true[:16]}, and `occupant` says {said[:16]}"
            require(said == true, what)


def window_kept(model: GPT, tokens: Tensor) -> None:
    """The cache has `self.window` slots. To keep other tokens there, see `slot` and `occupant`."""
    for attn in (attn for attn in caching(model) if attn.window):
        end = min(model.config.context, 3 * attn.window + LENGTH)
        keys = torch.arange(end, device=tokens.device)[None]
        for last in _some_positions(end):
            mask = attn.visible(keys[:, last : last + 1], keys[:, : last + 1])
            hidden = ~mask if mask.dtype == torch.bool else mask <= -1e4
            shown = (~hidden).flatten(0, -2).any(dim=0).nonzero().flatten().tolist()
            if gone := set(shown) - set(_ring_contents(attn, last).tolist()):
                what = f"`visible` shows key {min(gone)} to token {last}, but it has been dropped"
                raise BrokenError(what)


class _Spy(LayerCache):
    """Sees what a layer stores."""

    def __init__(self, inner: LayerCache) -> None:
        super().__init__(inner.buffers)
        self.inner, self.updates = inner, 0

    def update(self, pos: Tensor, *new: Tensor) -> tuple[list[Tensor], Tensor]:
        shapes = [[(x.shape[1], x.shape[3]) for x in xs] for xs in (new, self.buffers)]
        require(shapes[0] == shapes[1], f"it stores {shapes[0]} and declares {shapes[1]}")
        self.updates += 1
        return self.inner.update(pos, *new)


@torch.no_grad()
def declared_bytes(model: GPT, tokens: Tensor) -> None:
    """`streams` must list what goes to `remember`, in order. One that stores nothing has `{}`."""
    pairs = zip(keepers(model), model.new_cache(ROWS, LENGTH).layers, strict=True)
    layers = [_Spy(layer) if isinstance(keeper, Attention) else layer for keeper, layer in pairs]
    model(tokens, 0, KVCache(layers))
    for spy in (layer for layer in layers if isinstance(layer, _Spy) and layer.buffers):
        require(spy.updates == 1, f"a layer declares streams, and stores them {spy.updates} times")


@torch.no_grad()
def nothing_on_self(model: GPT, tokens: Tensor) -> None:
    """What passes between steps belongs in a stream or a State; between layers, in `rope.notes`."""

    def kept() -> dict[str, list[Tensor]]:
        return {
            f"{path}.{name}": [x.clone() for x in tensors_in(value)]
            for path, module in model.named_modules()
            for name, value in (vars(type(module)) | vars(module) | module._buffers).items()
            if name not in ("_parameters", "_buffers")
        }

    # A table that is made once, on first use, is the same for any text.
    in_chunks(model, tokens, [LENGTH])
    before = kept()
    in_chunks(model, tokens.flip(1), [LENGTH])
    for name, now in kept().items():
        then = before.get(name, [])
        unchanged = len(now) == len(then) and all(map(torch.equal, now, then))
        require(unchanged, f"it keeps {name} outside the cache")


@torch.no_grad()
def states_carried(model: GPT, tokens: Tensor) -> None:
    """Each pass must `read` a State once, and then `write` it once, in the shape it declares."""
    calls: dict[str, list[str]] = {}

    def watch(name: str, state: State) -> None:
        read, write, calls[name] = state.read, state.write, []

        def reading(*args: Any, **kwargs: Any) -> Tensor:
            calls[name].append("read")
            return read(*args, **kwargs)

        def writing(cache: LayerCache | None, pos: Tensor, value: Tensor) -> None:
            calls[name].append("write")
            declared = (ROWS, *state.shape)
            require(value.shape == declared, f"{name} is given {(*value.shape,)}, not {declared}")
            write(cache, pos, value)

        vars(state).update(read=reading, write=writing)

    for name, module in model.named_modules():
        if isinstance(module, State):
            watch(name, module)
    cache = model.new_cache(ROWS, LENGTH)
    for start, end in [(0, 5), (5, 6)] if calls else []:
        model(tokens[:, start:end], start, cache)
        for name, made in calls.items():
            in_order = made[-1:] == ["write"] and set(made[:-1]) == {"read"}
            require(in_order, f"{name} gets the calls {made} in a pass of {end - start} tokens")
            made.clear()


@torch.no_grad()
def repeated_step(model: GPT, tokens: Tensor) -> None:
    """Warm-up runs a step several times. Count by `pos`, and never change the cache in place."""
    cache = model.new_cache(ROWS, LENGTH)
    model(tokens[:, :-2], 0, cache)
    for at in (LENGTH - 2, LENGTH - 1):
        logits, stored = [], []
        for _ in range(2):
            logits.append(model(tokens[:, at : at + 1], at, cache))
            stored.append([x.clone() for layer in cache.layers for x in layer.buffers])
        same(logits[0], logits[1], "the logits of a step and of its repeat", 1e-5)
        for once, twice in zip(*stored, strict=True):
            same(once, twice, "the caches after a step and after its repeat", 1e-5)


@torch.no_grad()
def cached_whole(model: GPT, tokens: Tensor) -> None:
    """The cache holds something other than what attention uses without one."""
    runs = partial(in_chunks, model, tokens, [LENGTH]), partial(model, tokens)
    alike(model, runs, "cached and uncached logits", cached_whole)


@torch.no_grad()
def cached_chunks(model: GPT, tokens: Tensor) -> None:
    """A wrong position offset: count from `pos` and `key_pos`, not from 0 or a tensor's length."""
    for sizes in (CHUNKS, [1] * LENGTH):
        runs = partial(in_chunks, model, tokens, sizes), partial(model, tokens)
        alike(model, runs, f"uncached logits and those of chunks of {sizes[:4]}", cached_chunks)


def cached_paged(model: GPT, tokens: Tensor) -> None:
    """It reaches into `cache`. Only `remember`, and a State's methods, know where a row is."""
    pool, tables = scattered(model, ROWS, LENGTH, block_size=4)
    for sizes in (CHUNKS, [1] * LENGTH):
        try:
            paged = in_chunks(model, tokens, sizes, lambda length: pool.view(length, *tables))
        except (RuntimeError, IndexError) as error:
            in_chunks(model, tokens, sizes)  # if this fails too, paging is not the cause
            raise BrokenError(f"only with a paged cache: {first_line(error)}") from None
        same(paged, in_chunks(model, tokens, sizes), "paged and contiguous logits")


@torch.no_grad()
def cached_ragged(model: GPT, tokens: Tensor) -> None:
    """Rows get mixed up, or one row's position is used for them all."""
    cache, lengths = model.new_cache(ROWS, LENGTH), [3, LENGTH - 1, 11]
    for row, n in enumerate(lengths):
        model(tokens[row : row + 1, :n], 0, cache.view(n, slice(row, row + 1)))
    pos = tokens.new_tensor(lengths)[:, None]
    expected = model(tokens)[range(ROWS), lengths]
    same(model(tokens.gather(1, pos), pos, cache)[:, 0], expected, "ragged and solo logits")


@torch.no_grad()
def stale_slots(model: GPT, tokens: Tensor) -> None:
    """A stale slot is visible: pass `key_pos` to `visible`, and use its mask on every path."""
    clean, used = model.new_cache(ROWS, LENGTH), model.new_cache(ROWS, LENGTH)
    in_chunks(model, tokens.flip(1), [LENGTH], used.view)
    for start, end in [(0, 3), (3, 4), (4, 5)]:
        pos = torch.arange(start, end, device=tokens.device)[None]
        fresh, again = (model(tokens[:, start:end], pos, cache) for cache in (clean, used))
        same(again, fresh, "logits from a reused cache and a new one")


def fixed_buffers(model: GPT, tokens: Tensor) -> None:
    """The cache must be written in place, through `remember`, and never replaced or grown."""
    cache = model.new_cache(ROWS, LENGTH)

    def places() -> list[object]:
        return [(x.data_ptr(), x.shape) for layer in cache.layers for x in layer.buffers]

    before = places()
    with torch.no_grad():
        model(tokens, 0, cache)
    require(places() == before, "a buffer moved")
    require(all(x.any() for layer in cache.layers for x in layer.buffers), "a buffer is unwritten")


@torch.no_grad()
def sixteen_bits(model: GPT, tokens: Tensor) -> None:
    """A State, `score` and RoPE's angles are fp32. Cast what comes of them with `.to(x.dtype)`."""
    in_chunks(model, tokens, CHUNKS)  # an error here is not one of dtypes
    narrow = copy.deepcopy(model).to(torch.bfloat16)
    try:
        with good_kernels(narrow) if tokens.is_cuda else nullcontext():
            logits = in_chunks(narrow, tokens, CHUNKS)
    except RuntimeError as error:
        raise BrokenError(f"only in bfloat16: {first_line(error)}") from None
    require(logits.dtype == torch.bfloat16, f"a bfloat16 model gives {logits.dtype} logits")


def gradients(model: GPT, tokens: Tensor) -> None:
    """A parameter is unused, or is cut off by detach, rounding, no_grad or a change in place."""
    model = copy.deepcopy(model)
    loss = Loss(model, torch.float32, batch_loss)(tokens)
    try:
        loss.backward()
    except RuntimeError as error:
        raise BrokenError(first_line(error)) from None
    for name, weight in model.named_parameters():
        grad = weight.grad
        require(grad is not None and grad.any(), f"no gradient reaches {name}")
        require(grad is not None and grad.isfinite().all(), f"the gradient of {name} is not finite")


def memorises(model: GPT, tokens: Tensor) -> None:
    """Attention passes nothing useful along: look at its scale, its mask and how it starts."""
    torch.manual_seed(0)
    window = model.config.window and max(model.config.window, WINDOW)  # the task needs that much
    model = GPT(replace(model.config, window=window)).to(tokens.device)
    text = tokens % 4  # too few to learn as pairs
    text[:, 0] = torch.arange(ROWS) + 4
    optimizer = Optimizer(model, TrainOptions(muon_lr=0.03, adam_lr=0.03), torch.float32)
    for _ in range(200):
        (loss := Loss(model, torch.float32, batch_loss)(text)).backward()
        torch.nn.utils.clip_grad_norm_(optimizer.weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if loss < 0.1:
            return
    raise BrokenError(f"after 200 steps on one tiny batch, the loss is still {loss:.2f}")


@torch.no_grad()
def round_trip(model: GPT, tokens: Tensor) -> None:
    """Some state is not saved: make it an nn.Parameter, or use register_buffer."""
    with tempfile.TemporaryDirectory() as folder:
        checkpoint.save(Path(folder), model, Tokenizer())
        loaded = checkpoint.read_model(Path(folder), allow_edited=True).to(tokens.device)
        same(loaded(tokens), model(tokens), "logits before saving and after loading", 1e-5)


@torch.inference_mode()
def fast_paths(model: GPT, tokens: Tensor) -> dict[str, Any] | None:
    """The variant uses something that this path gets wrong. --no-compile runs it plainly."""
    with quiet():
        fastest = choose_paths(model, True, 0)[0]
        usual = choose_paths(model, None, 0, paged=True)[0]
    cases = [(usual, bits, paged) for bits in (0, 8) for paged in (False, True)]
    # Compiling for a GPU is slow, so that path is tried with one kind of cache.
    with leaving_no_trace(model):
        covered = [
            _decodes_alike(model, tokens, *case)
            for case in dict.fromkeys([*cases, (fastest, 0, False)])
        ]
    if usual == PLAIN:
        return None
    return min(covered, key=lambda x: (x.kernel_layers, x.layers_read_in_place)).as_json()


def _decodes_alike(model: GPT, tokens: Tensor, path: str, bits: int, paged: bool) -> Coverage:
    precision = Precision(bits)
    expected = in_chunks(model, tokens, [LENGTH], precision.new_cache(model, ROWS, LENGTH).view)
    cache, prompt = precision.new_cache(model, ROWS, LENGTH), LENGTH - 5
    if paged:
        pool, tables = scattered(model, ROWS, LENGTH, 8, precision)
        cache = pool.view(LENGTH, *tables)
    model(tokens[:, :prompt], 0, cache)
    step = Stepper(model, lambda m, _, x, pos: m(x, pos, cache), [path, PLAIN], LENGTH, cache, bits)
    kind = ("an 8-bit " if bits else "a ") + ("paged" if paged else "contiguous")
    for at in range(prompt, LENGTH):
        with quiet():
            logits = step(LENGTH, tokens[:, at : at + 1], torch.full_like(tokens[:, :1], at))
        if step.path != path:
            cause = REPLAYED if READS_A_VALUE.search(step.reason) else NOT_SUPPORTED
            raise BrokenError(f"{path} cannot run it: {step.reason}", cause)
        what = f"plain logits and {path}'s, with {kind} cache,"
        same(logits[:, 0], expected[:, at], what, 0.1 if bits else 1e-3)
    return step.coverage


CHECKS: list[Callable[[GPT, Tensor], Any]] = [
    slot_rule, states_carried, declared_bytes, nothing_on_self, causality, spelled_out,
    window_kept, repeated_step, cached_whole, cached_chunks, cached_ragged, cached_paged,
    stale_slots, fixed_buffers, sixteen_bits, gradients, memorises, round_trip, fast_paths,
]  # fmt: skip
