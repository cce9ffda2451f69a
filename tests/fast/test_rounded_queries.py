"""The CPU kernel's scores against 8-bit and 4-bit keys, for which it may round the queries."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvgpt.cache.nibbles import pack
from kvgpt.cache.parts import Coded, Part, attend_to_parts
from kvgpt.fast.tape import record


def coded(x, bits):
    if bits == 4:
        return Coded(*pack(x, torch.float32), True)
    scales = x.abs().amax(-1, keepdim=True) / 127
    return Coded((x / scales).round().to(torch.int8), scales)


@torch.inference_mode()
def kernel_and_exact(q, k, v):
    mask = torch.ones(1, 1, 1, k.data.shape[2], dtype=torch.bool)
    replay = record(lambda: attend_to_parts(q, [Part(k, v, mask)], None))
    assert replay.pytorch_calls == 0
    scores = q.double() @ k.decoded(torch.float64).mT / q.shape[-1] ** 0.5
    return replay().double(), scores.softmax(-1) @ v.decoded(torch.float64)


@given(st.sampled_from([4, 8]), st.integers(1, 9), st.integers(1, 11), st.integers(1, 70))
def test_any_group_width_and_length_is_right(bits, G, eights, S):
    torch.manual_seed(0)
    D = 64 * eights // bits
    k, v = (coded(torch.randn(2, 2, S, D), bits) for _ in range(2))
    q = torch.randn(2, 2, G, D) * torch.logspace(0, -6, G)[:, None]  # each has a scale of its own
    torch.testing.assert_close(*kernel_and_exact(q, k, v), atol=2e-4, rtol=0)


@pytest.mark.parametrize("D", [512, 576, 2048])
def test_the_largest_scores_do_not_overflow(D):
    torch.manual_seed(0)
    data = torch.tensor([-128, 127, 0], dtype=torch.int8)[:, None].repeat(1, 1, 1, D)
    k, v = Coded(data, torch.full((1, 1, 3, 1), 1e-3)), coded(torch.randn(1, 1, 3, D), 8)
    q = torch.tensor([1.0, -1.0])[:, None].repeat(1, 1, 1, D)
    torch.testing.assert_close(*kernel_and_exact(q, k, v), atol=1e-5, rtol=0)


def test_a_query_with_an_outlier_loses_far_less_than_8_bit_keys_do():
    torch.manual_seed(0)
    q, keys, v = torch.randn(4, 2, 3, 64), torch.randn(4, 2, 99, 64), torch.randn(4, 2, 99, 64)
    q[..., 0], keys[..., 0] = 100, 0
    found, exact = kernel_and_exact(q, coded(keys, 8), Coded(v))
    _, with_whole_keys = kernel_and_exact(q, Coded(keys), Coded(v))
    # The queries' step is 100 / 32,767, and the keys' is about 2.6 / 127: a ratio of 0.15.
    assert (found - exact).norm() < 0.2 * (exact - with_whole_keys).norm()


@pytest.mark.parametrize("bits", [4, 8])
def test_a_query_of_zeros_averages_and_a_nan_spoils_only_its_own_query(bits):
    torch.manual_seed(0)
    k, v = (coded(torch.randn(1, 1, 20, 32), bits) for _ in range(2))
    q = torch.randn(1, 1, 3, 32)
    q[0, 0, 0], q[0, 0, 1, 13] = 0, torch.nan
    torch.testing.assert_close(*kernel_and_exact(q, k, v), atol=1e-4, rtol=0, equal_nan=True)
