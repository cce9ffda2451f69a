"""However the threads come to share a program's work, all of it is done."""

import pytest
import torch
from conftest import process, tiny

from kvgpt import ROOT
from kvgpt.fast.tape import record
from kvgpt.storage.weights import copied

CROWD = 7  # threads: on most machines more than the cores, so that some are late or held up


@pytest.mark.parametrize("rows", [1, 3, 13, 16])
@pytest.mark.parametrize(
    ("dtype", "int8"), [(torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True)]
)
@torch.inference_mode()
def test_shared_products_equal_one_thread_s(rows, dtype, int8):
    model = copied(tiny(n_embd=384, mlp_dim=288, vocab_size=301), dtype, int8)
    x, threads = torch.zeros(rows, 384, dtype=dtype), torch.get_num_threads()
    replay = record(lambda: model.logits(model.blocks[0].mlp(x)))
    try:
        for seed in range(20):
            x.normal_(generator=torch.Generator().manual_seed(seed))
            torch.set_num_threads(threads)
            shared = replay().clone()
            torch.set_num_threads(1)
            assert torch.equal(shared, replay())
    finally:
        torch.set_num_threads(threads)


def test_with_a_crowd_of_threads_too():
    code = f"""
import pytest, sys, torch
torch.set_num_threads({CROWD})
sys.exit(pytest.main(["-q", {__file__!r}, "-k", "shared_products"]))
"""
    done = process("-c", code, cwd=ROOT, env={"NUMBA_NUM_THREADS": str(CROWD)})
    assert done.returncode == 0, done.stdout
