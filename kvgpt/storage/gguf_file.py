"""Write a model as one GGUF file, which llama.cpp and Ollama run."""

from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from kvgpt.common.errors import UserError
from kvgpt.common.files import atomic, require_writable
from kvgpt.common.tidy import leaving_no_trace
from kvgpt.model import GPT, GPTConfig, stretch_frequencies
from kvgpt.storage.gguf_vocabulary import add_vocabulary
from kvgpt.storage.huggingface import export_config, their_weights
from kvgpt.storage.stock import require_stock
from kvgpt.tokens.tokenizer import Tokenizer

# RoPE in these pairs each number with its neighbour. Ours pairs the two halves of a head.
NEIGHBOURS_ARE_PAIRED = ("llama", "arcee")
NEED_THEIR_OWN_HEAD = ("nemotron", "stablelm")
FILE_TYPES = {
    torch.float32: gguf.LlamaFileType.ALL_F32,
    torch.float16: gguf.LlamaFileType.MOSTLY_F16,
    torch.bfloat16: gguf.LlamaFileType.MOSTLY_BF16,
}


def architecture(config: GPTConfig) -> str:
    """llama.cpp's name for this design, or an error that names what it has no place for."""
    family: str = export_config(config)["model_type"]
    family = "llama" if family == "mistral" else family
    obstacles = {
        "its head_dim": family == "qwen2" and config.n_head * config.head_dim != config.n_embd,
        "a window": 0 < config.window < config.context and len(config.full_layers) < config.n_layer,
        "rope_scaling": config.rope_scaling and family not in NEIGHBOURS_ARE_PAIRED,
        "bias='all'": config.bias == "all" and family in ("arcee", "qwen3"),
    }
    if found := [name for name, applies in obstacles.items() if applies]:
        raise UserError(f"llama.cpp's {family} would ignore {found[0]}: export a folder instead")
    return family


def _add_shape(writer: Any, config: GPTConfig, vocab_size: int) -> None:
    writer.add_vocab_size(vocab_size)
    writer.add_context_length(config.context)
    writer.add_block_count(config.n_layer)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(config.mlp_dim)
    writer.add_head_count(config.n_head)
    writer.add_head_count_kv(config.n_kv_head)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    if config.norm == "rms":
        writer.add_layer_norm_rms_eps(config.norm_eps)
    else:
        writer.add_layer_norm_eps(config.norm_eps)
    if config.positions == "rope":
        writer.add_rope_dimension_count(config.head_dim)
        writer.add_rope_freq_base(config.rope_theta)


def _tensors(model: GPT, family: str, vocab_size: int) -> dict[str, Tensor]:
    config = model.config
    (known,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(known, config.n_layer)
    tensors = {}
    for theirs, weight, _ in their_weights(model):
        name = names.get_name(theirs, try_suffixes=(".weight", ".bias"))
        if family in NEIGHBOURS_ARE_PAIRED and name.split(".")[-2] in ("attn_q", "attn_k"):
            halves = weight.unflatten(0, (-1, 2, config.head_dim // 2))
            weight = halves.transpose(1, 2).flatten(0, 2)
        if name in ("token_embd.weight", "output.weight"):
            weight = weight[:vocab_size]  # rows that pad the vocabulary must never be sampled
        tensors[name] = weight
    if family in NEED_THEIR_OWN_HEAD:
        tensors.setdefault("output.weight", tensors["token_embd.weight"])
    if config.rope_scaling:  # it stores by how much each pair is slowed down
        usual = config.rope_theta ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        tensors["rope_freqs.weight"] = usual / stretch_frequencies(usual, *config.rope_scaling)
    return tensors


def _add_tensor(writer: Any, name: str, weight: Tensor, dtype: torch.dtype) -> None:
    if weight.ndim == 1 or name.startswith("position_embd"):  # llama.cpp needs these in fp32
        dtype = torch.float32
    weight = weight.detach().to("cpu", dtype).contiguous()
    if dtype == torch.bfloat16:  # NumPy has no such type
        raw = weight.view(torch.uint8).numpy()
        writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    else:
        writer.add_tensor(name, weight.numpy())


def require_no_file(out: Path) -> None:
    require_writable(out)
    if out.exists():
        raise UserError(f"{out} exists: choose another --out")


@leaving_no_trace()
def export_gguf(
    model: GPT, tokenizer: Tokenizer, out: Path, dtype: torch.dtype = torch.float32
) -> None:
    family = architecture(model.config)
    require_no_file(out)
    require_stock(model, "llama.cpp")
    with atomic(out) as scratch:
        writer = gguf.GGUFWriter(scratch, family)
        writer.add_name(out.stem)
        writer.add_file_type(FILE_TYPES[dtype])
        _add_shape(writer, model.config, tokenizer.vocab_size)
        add_vocabulary(writer, tokenizer)
        for name, weight in _tensors(model, family, tokenizer.vocab_size).items():
            _add_tensor(writer, name, weight, dtype)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
