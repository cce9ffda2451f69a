"""llama.cpp on our model's own weights. Build it natively, or it is no fair peer:

CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python
"""

import ctypes
import time
from pathlib import Path
from typing import Any

import llama_cpp as lc
import numpy as np
import torch


@lc.llama_log_callback  # type: ignore[untyped-decorator]
def _silence(*_: Any) -> None:
    pass


def quantised(path: Path, kind: str) -> Path:
    """A copy in one of llama.cpp's own formats, such as Q8_0."""
    lc.llama_log_set(_silence, None)
    out, params = path.with_stem(kind), lc.llama_model_quantize_default_params()
    params.ftype = getattr(lc, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if lc.llama_model_quantize(bytes(path), bytes(out), ctypes.byref(params)):
        raise RuntimeError(f"llama.cpp could not make {kind}")
    return out


class LlamaCpp:
    """Greedy, with no text decoding: a little less work than we do."""

    def __init__(
        self, path: Path, vocab: int, prompt: list[int], rows: int, new: int, flash: bool,
        int8_cache: bool = False,
    ) -> None:  # fmt: skip
        lc.llama_log_set(_silence, None)
        lc.llama_backend_init()
        self.model = lc.llama_model_load_from_file(bytes(path), lc.llama_model_default_params())
        params = lc.llama_context_default_params()
        params.n_ctx, params.n_seq_max = rows * (len(prompt) + new + 256), rows
        params.n_threads = params.n_threads_batch = torch.get_num_threads()
        params.flash_attn_type = int(flash)
        if int8_cache:
            params.type_k = params.type_v = lc.GGML_TYPE_Q8_0
        self.context, self.batch = (
            lc.llama_init_from_model(self.model, params),
            lc.llama_batch_init(512, 0, 1),
        )
        self.vocab, self.rows, self.length = vocab, rows, len(prompt)
        self.feed([(0, 0, prompt[0])])  # page the weights in
        self.memory = lc.llama_get_memory(self.context)
        self.prefill_rate = self.prefill(prompt)

    def prefill(self, prompt: list[int]) -> float:
        """Give every row this prompt. Returns the rate at which the first one read it."""
        lc.llama_memory_clear(self.memory, False)
        start = time.perf_counter()
        for at in range(0, len(prompt), 512):
            chunk = [(0, at + i, token) for i, token in enumerate(prompt[at : at + 512])]
            self.logits = self.feed(chunk)[0].copy()
        rate = len(prompt) / (time.perf_counter() - start)
        for row in range(1, self.rows):
            lc.llama_memory_seq_cp(self.memory, 0, row, -1, -1)
        return rate

    def feed(self, items: list[tuple[int, int, int]]) -> Any:
        last = {row: i for i, (row, _, _) in enumerate(items)}
        for i, (row, pos, token) in enumerate(items):
            self.batch.token[i], self.batch.pos[i], self.batch.logits[i] = (
                token,
                pos,
                last[row] == i,
            )
            self.batch.n_seq_id[i], self.batch.seq_id[i][0] = 1, row
        self.batch.n_tokens = len(items)
        if lc.llama_decode(self.context, self.batch):
            raise RuntimeError("llama_decode failed")
        return np.ctypeslib.as_array(lc.llama_get_logits(self.context), (len(last), self.vocab))

    def decode_rate(self, new: int) -> float:
        tokens, start = [int(self.logits.argmax())] * self.rows, 0.0
        for step in range(new + 1):
            items = [(row, self.length + step, token) for row, token in enumerate(tokens)]
            tokens, start = self.feed(items).argmax(-1).tolist(), start or time.perf_counter()
        seconds = time.perf_counter() - start
        for row in range(self.rows):
            lc.llama_memory_seq_rm(self.memory, row, self.length, -1)
        return self.rows * new / seconds

    def close(self) -> None:
        lc.llama_free(self.context)
        lc.llama_model_free(self.model)
