"""`kvgpt check`: the contract that every attention variant must keep.

Each check's docstring is the likely cause when it fails.
"""

import copy
import inspect
import re
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvgpt.cache.describe import measure
from kvgpt.cache.paged import Pool
from kvgpt.common.console import quiet
from kvgpt.common.device import choose_device
from kvgpt.common.errors import UserError
from kvgpt.common.tidy import leaving_no_trace
from kvgpt.fast.coverage import Coverage, in_words
from kvgpt.fast.paths import PLAIN, choose_paths
from kvgpt.fast.stepper import Stepper
from kvgpt.model import GPT, VARIANTS, GPTConfig, KVCache, LayerCache
from kvgpt.options import CheckOptions, TrainOptions, build
from kvgpt.storage import checkpoint
from kvgpt.storage.weights import random_model, skeleton
from kvgpt.tokens.tokenizer import Tokenizer
from kvgpt.train import batch_loss
from kvgpt.training.loss import Loss
from kvgpt.training.optim import Optimizer

# Head counts and group size all differ, as equal ones would hide a mix-up.
SHAPE = {"n_layer": 2, "n_embd": 48, "n_head": 6, "n_kv_head": 2, "head_dim": 16, "context": 64}
ROWS, LENGTH, WINDOW = 3, 24, 7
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


@torch.no_grad()
def in_chunks(model: GPT, tokens: Tensor, cache: KVCache, sizes: list[int]) -> Tensor:
    pos = torch.arange(tokens.shape[1], device=tokens.device)[None]
    chunks = zip(tokens.split(sizes, 1), pos.split(sizes, 1), accumulate(sizes), strict=True)
    return torch.cat([model(x, at, cache.view(end)) for x, at, end in chunks], dim=1)


@torch.no_grad()
def causality(model: GPT, tokens: Tensor) -> None:
    """Something looks ahead: the mask is missing or reversed, or an operation mixes along T."""
    for cut in (1, LENGTH // 2, LENGTH - 1):
        other = torch.cat([tokens[:, :cut], (tokens[:, cut:] + 1) % 256], dim=1)
        what = f"after changing the tokens from {cut} on, the earlier logits"
        same(model(other)[:, :cut], model(tokens)[:, :cut], what, 1e-5)


@torch.no_grad()
def spelled_out(model: GPT, tokens: Tensor) -> None:
    """An edit to `attend_by_steps` is not running: set FUSED_ATTENTION to False in model.py."""
    found = []
    with model.norm.register_forward_hook(lambda _, __, features: found.append(features)):
        model.attention_weights(tokens)
        model.features(tokens)
    same(found[0], found[1], "the results of attention by steps and of the fused call")


def window_kept(model: GPT, tokens: Tensor) -> None:
    """The cache keeps only the last `self.window` tokens: to look further back, set that to 0."""
    pos = torch.arange(LENGTH, device=tokens.device)[None]
    for attn in (attn for attn in model.attentions() if attn.window):
        mask = attn.visible(pos, pos)
        hidden = ~mask if mask.dtype == torch.bool else mask <= -1e4
        within = pos.T - pos < attn.window
        require((hidden | within).all(), "`visible` shows a key beyond the window")


def declared_bytes(model: GPT, tokens: Tensor) -> None:
    """`streams` must list what goes to `remember`, in order, and no tensor may be kept on self."""
    require(
        all(a.streams for a in model.attentions()), "a layer declares none: caches are not shared"
    )
    written = []

    class Spy(LayerCache):
        def __init__(self, inner: LayerCache) -> None:
            super().__init__(inner.buffers)
            self.inner = inner

        def update(self, pos: Tensor, *new: Tensor) -> tuple[list[Tensor], Tensor]:
            shapes = [[(x.shape[1], x.shape[3]) for x in xs] for xs in (new, self.buffers)]
            require(shapes[0] == shapes[1], f"it stores {shapes[0]} and declares {shapes[1]}")
            written.append(sum(x[0, :, 0].nbytes for x in new))
            return self.inner.update(pos, *new)

    def state() -> set[str]:
        items = (item for m in model.modules() for item in (vars(m) | m._buffers).items())
        return {name for name, x in items if isinstance(x, Tensor) and ROWS in x.shape[:1]}

    cache, before = model.new_cache(ROWS, LENGTH), state()
    with torch.no_grad():
        model(tokens, 0, KVCache([Spy(layer) for layer in cache.layers]))
    allocated = measure(model, 1, 1)
    require(sum(written) == allocated, f"it stores {sum(written)} bytes a token of {allocated}")
    require(state() == before, f"it keeps {state() - before} outside the cache")


def cached_whole(model: GPT, tokens: Tensor) -> None:
    """The cache holds something other than what attention uses without one."""
    logits = in_chunks(model, tokens, model.new_cache(ROWS, LENGTH), [LENGTH])
    same(logits, model(tokens).detach(), "cached and uncached logits")


def cached_chunks(model: GPT, tokens: Tensor) -> None:
    """A wrong position offset: count from `pos` and `key_pos`, not from 0 or a tensor's length."""
    for sizes in ([5, 1, 10, 8], [1] * LENGTH):
        logits = in_chunks(model, tokens, model.new_cache(ROWS, LENGTH), sizes)
        same(logits, model(tokens).detach(), f"uncached logits and those of chunks of {sizes[:4]}")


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
    in_chunks(model, tokens.flip(1), used, [LENGTH])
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


def gradients(model: GPT, tokens: Tensor) -> None:
    """A parameter is unused, or is cut off by detach, rounding or no_grad."""
    model = copy.deepcopy(model)
    Loss(model, torch.float32, batch_loss)(tokens).backward()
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
    cases = [(usual, int8, paged) for int8 in (False, True) for paged in (False, True)]
    # Compiling for a GPU is slow, so that path is tried with one kind of cache.
    with leaving_no_trace(model):
        covered = [
            _decodes_alike(model, tokens, *case)
            for case in dict.fromkeys([*cases, (fastest, False, False)])
        ]
    if usual == PLAIN:
        return None
    return min(covered, key=lambda x: (x.kernel_layers, x.layers_read_in_place)).as_json()


def _decodes_alike(model: GPT, tokens: Tensor, path: str, int8: bool, paged: bool) -> Coverage:
    expected = in_chunks(model, tokens, model.new_cache(ROWS, LENGTH, int8=int8), [LENGTH])
    cache, prompt = model.new_cache(ROWS, LENGTH, int8=int8), LENGTH - 5
    if paged:
        tables = torch.arange(ROWS * 3, device=tokens.device).flip(0).view(ROWS, 3)
        cache = Pool(model, ROWS * 3, LENGTH // 3, int8).view(LENGTH, tables)
    model(tokens[:, :prompt], 0, cache)
    step = Stepper(model, lambda m, _, x, pos: m(x, pos, cache), [path, PLAIN], LENGTH, cache, int8)
    kind = ("an 8-bit " if int8 else "a ") + ("paged" if paged else "contiguous")
    for at in range(prompt, LENGTH):
        with quiet():
            logits = step(LENGTH, tokens[:, at : at + 1], torch.full_like(tokens[:, :1], at))
        if step.path != path:
            cause = REPLAYED if READS_A_VALUE.search(step.reason) else NOT_SUPPORTED
            raise BrokenError(f"{path} cannot run it: {step.reason}", cause)
        what = f"plain logits and {path}'s, with {kind} cache,"
        same(logits[:, 0], expected[:, at], what, 0.1 if int8 else 1e-3)
    return step.coverage


CHECKS: list[Callable[[GPT, Tensor], Any]] = [
    causality, spelled_out, window_kept,
    declared_bytes, cached_whole, cached_chunks, cached_ragged,
    stale_slots, fixed_buffers, gradients, memorises, round_trip, fast_paths,
]  # fmt: skip


def check(options: CheckOptions) -> dict[str, Any]:
    device, shape = choose_device(options.device), options.shape()
    if shape.get("context", LENGTH) < LENGTH or shape.get("vocab_size", 256) < 256:
        raise UserError(f"the checks need a context of {LENGTH} and a vocab_size of 256, or more")
    tokens = torch.randint(256, (ROWS, LENGTH), generator=torch.Generator().manual_seed(0))
    results, refused = [], {}
    for name in [shape["attention"]] if "attention" in shape else VARIANTS:
        config = build(GPTConfig, SHAPE | shape | {"attention": name})
        try:
            skeleton(config)
        except UserError as error:
            if options.shape().keys() - {"attention"}:  # the flags' fault, and not the variant's
                refused[name] = str(error)
                continue
        except Exception:
            pass  # each check reports it, with its line
        cases = {name: config}
        if "window" not in shape:
            cases[f"{name} with a window"] = replace(config, window=WINDOW)
        for label, case in cases.items():
            for test in CHECKS:
                problem = cause = kernels = None
                try:
                    kernels = test(random_model(case, device, torch.float32), tokens.to(device))
                except BrokenError as error:
                    problem, cause = str(error), error.cause or test.__doc__
                except Exception as error:  # the variant's own bug: say where
                    frames = traceback.extract_tb(error.__traceback__)
                    own = [f for f in frames if f.filename == inspect.getfile(VARIANTS[name])]
                    place = (own or frames)[-1]
                    problem = f"{type(error).__name__}: {error}"
                    cause = f"{Path(place.filename).name} line {place.lineno}: {place.line}"
                results.append(
                    {
                        "variant": label,
                        "check": test.__name__,
                        "problem": problem,
                        "cause": cause,
                        "kernels": kernels,
                    }
                )
    if not results:
        raise UserError(next(iter(refused.values())))
    ok = not any(result["problem"] for result in results)
    return {"ok": ok, "results": results, "skipped": refused}


def show(result: dict[str, Any]) -> str:
    lines = []
    for variant in dict.fromkeys(row["variant"] for row in result["results"]):
        failed = [row for row in result["results"] if row["variant"] == variant and row["problem"]]
        passed = f"{len(CHECKS) - len(failed)} of {len(CHECKS)} checks pass"
        lines.append(f"{'FAIL' if failed else 'ok  '}  {variant}: {passed}")
        for row in result["results"]:
            if row["variant"] == variant and row["kernels"]:
                lines.append(f"      kernels: {in_words(row['kernels'])}")
        for row in failed[:1]:  # the later checks rest on the earlier ones
            lines.append(f"      {row['check']}: {row['problem']}")
            lines.append(f"      likely cause: {row['cause']}")
        if failed[1:]:
            lines.append(f"      also failing: {', '.join(row['check'] for row in failed[1:])}")
    return "\n".join(lines + [f"skip  {name}: {why}" for name, why in result["skipped"].items()])
