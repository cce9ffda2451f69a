"""Run by test_triton.py as a process, since Triton chooses its interpreter at import."""

import sys
from contextlib import nullcontext
from itertools import product

import pytest
import torch
from conftest import random_tokens, tiny
from edits import SHAPES, VARIANT_SHAPES, LearnedSinks, biased_scores, paged_cache, without_inductor

from kvgpt.cache import nibbles
from kvgpt.cache.describe import borrowing, caching
from kvgpt.cache.paged import scattered
from kvgpt.cache.parts import Spans
from kvgpt.decoding.prefill import choose_precision
from kvgpt.decoding.session import Session
from kvgpt.fast.compiler import compile_blocks, use_decode_kernel
from kvgpt.fast.coverage import Coverage, counting
from kvgpt.fast.gpu import triton_attention as kernels
from kvgpt.fast.gpu import triton_packing, triton_product
from kvgpt.fast.gpu.steer import steering
from kvgpt.fast.packed import Packed
from kvgpt.fast.sharing import storage
from kvgpt.generate import decode_step
from kvgpt.model import VARIANTS, read_stream
from kvgpt.options import Generating
from kvgpt.storage import int8_weights
from kvgpt.storage.int8_weights import padded_width, quantise
from kvgpt.storage.weights import copied
from kvgpt.tokens.tokenizer import Tokenizer


def kernel_matches_float64(device, dtypes, shapes=((1, 5, 16), (3, 200, 24), (40, 70, 64))):
    torch.manual_seed(0)
    for dtype, (G, S, D), rule in product(dtypes, shapes, ("ragged", "window", "biased")):
        q = torch.randn(2, 2, G, D, device=device).to(dtype)
        # Keys as a cache's view has them, and values as part of a wider stream.
        k = torch.randn(2, 2, S + 3, D, device=device).to(dtype)[:, :, :S]
        v = torch.randn(2, 2, S, 2 * D, device=device).to(dtype)[..., :D]
        slots = torch.arange(S, device=device)
        mask = slots < torch.tensor([1, S], device=device)[:, None, None, None]
        if rule == "window":
            mask = ((slots >= S // 2) & (slots <= 3 * S // 4)).expand(2, 1, 1, S)
        bias = torch.where(mask, 0.0, -torch.inf)
        if rule == "biased":
            mask = bias = bias + torch.randn(2, G, S, device=device)
        actual = kernels.decode_attention(q, mask, k, None, None, v, None, None)
        scores = q.double() @ k.double().mT / D**0.5 + bias
        tolerance = 1e-5 if dtype == torch.float32 else 0.03
        torch.testing.assert_close(
            actual.double(), scores.softmax(-1) @ v.double(), atol=tolerance, rtol=0
        )


@torch.inference_mode()
def both_routes_match(shape, int8, paged):
    model, tokens, streams = tiny(**shape), random_tokens(2, 20), []
    cache = model.new_cache(2, 20, int8=int8)
    if paged:
        cache = paged_cache(model, 2, 20, int8)(20)
    model(tokens[:, :15], 0, cache)

    def rewrite(node):
        use_decode_kernel(node)
        assert not any(x.target is read_stream for x in node.all_input_nodes)
        streams.append([x is not None for x in node.args[3:9]])

    step = tokens[:, :1], torch.tensor([[15], [14]]), cache
    with pytest.MonkeyPatch.context() as patch:
        without_inductor(patch)
        compiled = compile_blocks(model, rewrite)(*step)
    torch.testing.assert_close(compiled, model(*step), atol=5e-3, rtol=0)
    assert streams[0] == [True, int8, paged] * 2  # the kernel reads the cache as it is stored
    assert len(streams) == 1 + ("full_layers" in shape)  # layers of one kind share their code

    with steering("triton"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Packed, "expanded", None)  # nothing may make a dense copy
        steered = model(*step)
    torch.testing.assert_close(steered, model(*step), atol=5e-3, rtol=0)


@torch.inference_mode()
def a_variant_keeps_the_kernel_on_both_routes(shape, int8, paged):
    model, tokens = tiny(**shape), random_tokens(2, 20)
    cache = paged_cache(model, 2, 20, int8)(20) if paged else model.new_cache(2, 20, int8=int8)
    model(tokens[:, :15], 0, cache)
    step = tokens[:, :1], torch.tensor([[15], [15]]), cache
    expected, layers = model(*step), len(caching(model) + borrowing(model))
    storages = {storage(x) for layer in cache.layers for x in layer.buffers}
    with pytest.MonkeyPatch.context() as patch:
        without_inductor(patch)
        compiled = compile_blocks(model, use_decode_kernel)
        for runner, kernels_of in [(compiled, nullcontext()), (model, steering("triton"))]:
            with counting(coverage := Coverage(), storages), kernels_of:
                found = runner(*step)
            torch.testing.assert_close(found, expected, atol=0.02 if int8 else 1e-4, rtol=0)
            assert coverage.layers_read_in_place == layers, (shape, coverage)


@torch.inference_mode()
def a_cache_in_parts_is_read_in_place(flags):
    model, tokens = tiny(head_dim=24), random_tokens(2, 150)
    session = Session(model, Tokenizer(), Generating(compile=False, **flags), 2, 400, decode_step)
    session.cached = [[], []]
    session.prefill([tokens[0, :120].tolist(), tokens[1, :70].tolist()])
    steps = [(tokens[:, :1], torch.tensor([[120], [70]]), session.cache.view(128))]
    if "keep" not in flags:
        precision = choose_precision(4, model, Tokenizer())
        pool, tables = scattered(model, 2, 120, 8, precision)
        model(tokens[:, :100], 0, pool.view(100, *tables))
        steps.append((tokens[:, :1], torch.tensor([[100], [100]]), pool.view(120, *tables)))
    for step in steps:
        storages = {storage(x) for layer in step[2].layers for x in layer.buffers}
        if session.evictor:
            storages |= set(map(storage, session.evictor.archive.tensors))
        with counting(coverage := Coverage(), storages), steering("triton"):
            found = model(*step)
        torch.testing.assert_close(found, model(*step), atol=1e-4, rtol=0)
        assert coverage.layers_read_in_place == 2

    x = torch.randn(3, 5, 24) * torch.tensor([0, 1, 1e3])[:, None, None]
    ours, plain = (pack(x, torch.float16) for pack in (triton_packing.pack, nibbles.pack))
    assert ours[1].equal(plain[1])
    assert ours[0][1:].equal(plain[0][1:])  # zeros lie between two levels


@torch.inference_mode()
def inductor_never_copies_the_cache(paged):
    """The GPU's whole route but for the graph, with Inductor's CPU code in place of its Triton."""
    model, tokens = tiny(n_layer=1), random_tokens(2, 20)
    pooled, whole = paged_cache(model, 2, 800, int8=True), model.new_cache(2, 800)
    compiled, pos = compile_blocks(model, use_decode_kernel), torch.tensor([[15], [14]])
    for length in (256, 512):
        cache = pooled(length) if paged else whole.view(length)
        model(tokens[:, :15], 0, cache)
        step, launch, seen = (tokens[:, :1], pos, cache), kernels._stream, []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(kernels, "_stream", lambda *x: seen.append(x[0].data_ptr()) or launch(*x))  # noqa: B023
            torch.testing.assert_close(compiled(*step), model(*step), atol=5e-3, rtol=0)
        assert seen == [buffer.data_ptr() for buffer in cache.layers[0].buffers[:2]]


def allow_run_time_loops():
    """With NumPy 2.4, Triton 3.6's interpreter cannot take a loop's bound from a tensor."""
    from triton.runtime import interpreter

    prepare = interpreter._patch_lang_tensor

    def mended(tensor, scope):
        prepare(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = mended


@torch.inference_mode()
def int8_products_match_float64(device, dtypes):
    for dtype, (M, N, K) in product(dtypes, [(1, 70, 300), (5, 16, 48), (70, 9, 64)]):
        x, matrix, bias = (torch.randn(n, device=device).to(dtype) for n in [(M, K), (N, K), N])
        weight = quantise([matrix], x.new_empty(N, padded_width(K), dtype=torch.int8), dtype)
        exact = x.double() @ (weight.numbers * weight.scales[:, None].double()).T + bias
        error = (triton_product.product(x, weight, bias) - exact).abs().max()
        assert error <= exact.abs().max() * (1e-5 if dtype == torch.float32 else 2e-2)


@torch.inference_mode()
def int8_weights_are_read_in_place():
    model, tokens = copied(tiny(), int8=True), random_tokens(2, 1)
    expected = model(tokens, 0, model.new_cache(2, 8))
    with steering("triton"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(int8_weights, "plain_product", None)
        torch.testing.assert_close(model(tokens, 0, model.new_cache(2, 8)), expected)


def interpret():
    allow_run_time_loops()
    int8_products_match_float64("cpu", [torch.float32, torch.float16])
    int8_weights_are_read_in_place()
    kernel_matches_float64("cpu", [torch.float32, torch.float16])
    # A split with more tiles than its scan of the mask takes at once.
    kernel_matches_float64("cpu", [torch.float32], [(2, 4400, 16)])
    with pytest.MonkeyPatch.context() as patch:  # more splits than the join takes at once
        patch.setattr(kernels, "multiprocessors", lambda _: 40)
        kernel_matches_float64("cpu", [torch.float32], [(1, 2500, 16)])
    for shape, int8, paged in zip(
        SHAPES, (True, False, True, False), (True, True, False, False), strict=True
    ):
        both_routes_match(shape, int8, paged)
    with pytest.MonkeyPatch.context() as patch:
        biased_scores(patch)
        both_routes_match({}, False, False)
    for flags in [{"int4_cache": True}, {"keep": 0.5}, {"keep": 0.5, "int4_cache": True}]:
        a_cache_in_parts_is_read_in_place(flags)
    VARIANTS["learned"] = LearnedSinks
    for shape in [*VARIANT_SHAPES, {"attention": "learned"}]:
        for packed in (False, True):
            a_variant_keeps_the_kernel_on_both_routes(shape, int8=packed, paged=packed)
    torch.compiler.reset()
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

        def compile(self, *args, **options):
            for chip, shared_memory in [(75, 64), (86, 99), (90, 227)]:
                if chip == 75 and args[1].dtype == torch.bfloat16:
                    continue
                target, kernel = GPUTarget("cuda", chip, 32), self.kernel
                backend = make_backend(target)
                bind = create_function_from_signature(kernel.signature, kernel.params, backend)
                chosen, *parts = kernel._pack_args(backend, options, *bind(*args, **options))
                built = triton.compile(ASTSource(kernel, *parts), target, vars(chosen))
                assert built.metadata.shared <= shared_memory * 1024
                assert "scf.for" in built.asm["ttgir"]  # it loops, over tiles or over splits
                if chip > 75 and options.get("num_stages", 1) > 1:
                    assert "cp.async" in built.asm["ptx"]  # and loads the next tile meanwhile
                sizes.append(len(built.asm["cubin"]))

    kernels.attend_split = Compiling(kernels.attend_split)
    kernels.join_splits = Compiling(kernels.join_splits)
    mask = torch.ones(2, 1, 1, 2048, dtype=torch.bool)
    for dtype, G, D in [(torch.bfloat16, 4, 128), (torch.float32, 3, 64), (torch.bfloat16, 8, 576)]:
        q, k = torch.empty(2, 2, G, D, dtype=dtype), torch.empty(2, 2, 2048, D, dtype=dtype)
        kernels.decode_attention(q, mask, k, None, None, k, None, None)
    data, scales = torch.empty(99, 64, dtype=torch.int8), torch.empty(99, 1).half()
    paged = data, scales, torch.empty(2, 2, 2048).long()
    q = torch.empty(2, 2, 3, 64).half()
    kernels.decode_attention(q, torch.zeros(2, 2, 3, 2048), *paged, *paged)
    kernels.decode_attention(q, mask, *paged, *paged, cap=50.0, sink=torch.zeros(2, 2, 3, 1))
    nibbled, spans = Packed(data[:, :32].view(torch.uint8), scales), torch.zeros(2, 2, 2).long()
    kernels.decode_attention_to(q, [kernels.Keys(nibbled, nibbled, None, Spans(spans, 99))], None)
    triton_product.multiply = Compiling(triton_product.multiply)
    for dtype, rows, N in [
        (torch.bfloat16, 1, 20_000),
        (torch.float16, 64, 576),
        (torch.float32, 8, 64),
    ]:
        weight = quantise([torch.ones(N, 576)], torch.empty(N, 576, dtype=torch.int8), dtype)
        triton_product.product(torch.empty(rows, 576, dtype=dtype), weight, None)
    assert len(sizes) == 42
    assert all(sizes)


if __name__ == "__main__":
    {"interpret": interpret, "build": build}[sys.argv[1]]()
