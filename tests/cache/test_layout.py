"""The description of a cache, against the tensors that are really allocated."""

import pytest
import torch
from conftest import tiny
from edits import SHAPES

from kvgpt.cache.describe import measure


@pytest.mark.parametrize("length", [1, 8, 40])
@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_described_bytes_are_the_allocated_bytes(shape, dtype, int8, length):
    model = tiny(dtype, **shape)
    assert measure(model, 3, length, int8) == model.new_cache(3, length, int8=int8).nbytes
