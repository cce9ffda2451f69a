"""When two runs should agree and do not, find the layer at fault, and see what it uses."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kvgpt.cache.describe import borrowing
from kvgpt.model import GPT, Attention, State, keepers, score

STATE = (
    "A state is carried wrongly. Start from what `read` gives, and `write` the state as it is "
    "after the last token. If one token and many take different code, the two disagree."
)
BORROWED = (
    "It borrows something other than what the lender's `remember` returned. Pass on all S "
    "tokens' streams and their `key_pos`, and give both layers the same window."
)
SCORES = (
    "The change to the scores depends on other keys, or on S. Scores include hidden keys and "
    "empty slots, in any order: change each one alone, or mask them first."
)


class _Watcher(TorchFunctionMode):
    """Keeps each attention layer's outputs, and notes those that call `score`."""

    def __init__(self) -> None:
        super().__init__()
        self.outputs: dict[nn.Module, list[Tensor]] = defaultdict(list)  # innermost first
        self.running: list[nn.Module] = []
        self.scoring: set[nn.Module] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is score:
            self.scoring.update(self.running[-1:])
        return func(*args, **kwargs or {})

    def entered(self, attn: nn.Module, inputs: Any) -> None:
        self.running.append(attn)

    def left(self, attn: nn.Module, inputs: Any, output: Tensor) -> None:
        self.outputs[self.running.pop()].append(output)


def _watch(model: GPT, run: Callable[[], object]) -> _Watcher:
    watcher = _Watcher()
    with ExitStack() as stack, watcher:
        for attn in model.attentions():
            stack.enter_context(attn.register_forward_pre_hook(watcher.entered))
            stack.enter_context(attn.register_forward_hook(watcher.left))
        run()
    return watcher


def first_to_differ(
    model: GPT, one: Callable[[], object], other: Callable[[], object], tokens: int
) -> tuple[Attention, bool] | None:
    """The first layer whose output differs in its first `tokens`, and whether it calls `score`."""
    ours, theirs = _watch(model, one), _watch(model, other)
    for attn in ours.outputs:
        a, b = (torch.cat(x.outputs[attn], dim=1)[:, :tokens] for x in (ours, theirs))
        if isinstance(attn, Attention) and not torch.allclose(a, b, atol=1e-4, rtol=1e-4):
            return attn, attn in ours.scoring
    return None


def explain(model: GPT, found: tuple[Attention, bool] | None, usual: str, cached: bool) -> str:
    """`usual` is the check's own cause. Only a `cached` run can go wrong in what it keeps."""
    if found is None:
        return usual
    attn, scores = found
    causes = [SCORES] if scores else []
    if cached and any(isinstance(keeper, State) for keeper in keepers(attn)):
        causes.append(STATE)
    if cached and attn in borrowing(model):
        causes.append(BORROWED)
    if attn.streams or not causes:
        causes.append(usual)
    layer = next(i for i, block in enumerate(model.blocks) if attn in keepers(block))
    return f"It starts in layer {layer}. " + " Or: ".join(causes)
