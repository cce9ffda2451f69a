"""Record a step as a CUDA graph, so that the GPU replays it with no help from Python."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def new_pool() -> Any:
    """Graphs share their scratch memory if they are captured in one pool, on one stream."""
    return torch.cuda.graph_pool_handle(), torch.cuda.Stream()


def capture(step: Callable[[], Tensor], shared: Any) -> Callable[[], Tensor]:
    # Compiling, tuning and first-use allocations cannot be captured: get them done first, on a
    # side stream as capture requires.
    pool, side = shared
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
        step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool, stream=side):
        out = step()

    def replay() -> Tensor:
        graph.replay()
        return out

    return replay
