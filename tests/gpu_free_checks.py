"""Run by test_triton.py as a process, since Triton chooses its interpreter at import."""

import sys

import pytest
import torch
from conftest import random_tokens, tiny
from test_fast import SHAPES, biased_scores

from kvgpt.fast import triton_attention as kernels
from kvgpt.fast.compiler import compile_blocks, use_decode_kernel
from kvgpt.serving.pool import Pool


def kernel_matches_float64(device, dtypes):
    torch.manual_seed(0)
    for dtype, (G, S, D) in [
        (t, s) for t in dtypes for s in [(1, 5, 16), (3, 200, 24), (20, 70, 64)]
    ]:
        q, k, v = (torch.randn(2, 2, n, D, device=device).to(dtype) for n in (G, S, S))
        mask = (torch.arange(S) < torch.tensor([1, S])[:, None, None, None]).to(device)
        actual = kernels.decode_attention(q, mask, k, None, None, v, None, None)
        scores = (q.double() @ k.double().mT / D**0.5).masked_fill(~mask, -torch.inf)
        tolerance = 1e-5 if dtype == torch.float32 else 0.03
        torch.testing.assert_close(
            actual.double(), scores.softmax(-1) @ v.double(), atol=tolerance, rtol=0
        )


@torch.inference_mode()
def compiled_blocks_match(shape, int8, paged):
    model, tokens, streams = tiny(**shape), random_tokens(2, 20), []
    cache = model.new_cache(2, 20, int8=int8)
    if paged:
        cache = Pool(model, 10, 4, int8).view(torch.arange(10).flip(0).view(2, 5), 20)
    model(tokens[:, :15], 0, cache)

    def rewrite(node):
        use_decode_kernel(node)
        assert not node.graph.find_nodes(op="call_function", target=torch.nn.functional.embedding)
        streams.append([x is not None for x in node.args[2:]])

    step = tokens[:, :1], torch.tensor([[15], [14]]), cache
    torch.testing.assert_close(
        compile_blocks(model, rewrite, False)(*step), model(*step), atol=5e-3, rtol=0
    )
    assert streams[0] == [True, int8, paged] * 2  # the kernel reads the cache as it is stored
    assert len(streams) == 1 + ("full_layers" in shape)  # layers of one kind share their code


@torch.inference_mode()
def inductor_never_copies_the_cache(paged):
    """The GPU's whole route but for the graph, with Inductor's CPU code in place of its Triton."""
    model, tokens = tiny(n_layer=1), random_tokens(2, 20)
    pool, whole = Pool(model, 100, 16, int8=True), model.new_cache(2, 800)
    compiled, pos = compile_blocks(model, use_decode_kernel), torch.tensor([[15], [14]])
    for length in (256, 512):  # the second makes the length symbolic
        cache = pool.view(torch.arange(100).view(2, 50), length) if paged else whole.view(length)
        model(tokens[:, :15], 0, cache)
        step, launch, seen = (tokens[:, :1], pos, cache), kernels._stream, []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(kernels, "_stream", lambda *x: seen.append(x[0].data_ptr()) or launch(*x))  # noqa: B023
            torch.testing.assert_close(compiled(*step), model(*step), atol=5e-3, rtol=0)
        assert seen == [buffer.data_ptr() for buffer in cache.layers[0].buffers[:2]]


def interpret():
    kernel_matches_float64("cpu", [torch.float32, torch.float16])
    kernels.PROGRAMS = 8  # so that a stretch has several tiles
    kernel_matches_float64("cpu", [torch.float32])
    for shape, int8, paged in zip(
        SHAPES, (True, False, True, False), (True, True, False, False), strict=True
    ):
        compiled_blocks_match(shape, int8, paged)
    with pytest.MonkeyPatch.context() as patch:
        biased_scores(patch)
        compiled_blocks_match({}, False, False)
    for paged in (False, True):
        inductor_never_copies_the_cache(paged)


def build():
    """Compile what the launcher really asks for, specialised as Triton would."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    sizes = []

    class Compiling:
        def __init__(self, kernel):
            self.kernel = kernel

        def __getitem__(self, grid):
            return self.compile

        def compile(self, *args):
            for chip in (80, 90):
                target, kernel = GPUTarget("cuda", chip, 32), self.kernel
                backend = make_backend(target)
                bound = create_function_from_signature(kernel.signature, kernel.params, backend)(
                    *args
                )
                _, *parts = kernel._pack_args(backend, {}, *bound)
                built = triton.compile(ASTSource(kernel, *parts), target=target)
                assert built.metadata.shared <= 99 * 1024  # the least that any sm_8x has
                sizes.append(len(built.asm["cubin"]))

    kernels.attend_stretch = Compiling(kernels.attend_stretch)
    kernels.join_stretches = Compiling(kernels.join_stretches)
    mask = torch.ones(14, 1, 1, 2048, dtype=torch.bool)
    for dtype, G, D in [(torch.bfloat16, 4, 128), (torch.float32, 3, 64)]:
        q, k = torch.empty(14, 2, G, D, dtype=dtype), torch.empty(14, 2, 2048, D, dtype=dtype)
        kernels.decode_attention(q, mask, k, None, None, k, None, None)
    paged = (
        torch.empty(99, 64, dtype=torch.int8),
        torch.empty(99, 1).half(),
        torch.empty(14, 2, 2048).long(),
    )
    kernels.decode_attention(q.half(), torch.zeros(14, 2, 3, 2048), *paged, *paged)
    assert len(sizes) == 12
    assert all(sizes)


if __name__ == "__main__":
    {"interpret": interpret, "build": build}[sys.argv[1]]()
