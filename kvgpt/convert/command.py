"""Give a trained model fewer KV heads. The result is an ordinary GQA or MQA model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvgpt.cache.describe import attention_kind, token_bytes
from kvgpt.common.console import facts, note
from kvgpt.common.device import choose_device
from kvgpt.common.errors import UserError
from kvgpt.common.files import require_new
from kvgpt.common.tidy import leaving_no_trace
from kvgpt.convert.calibration import HELD_OUT_TOKENS, calibration_text, unseen_text
from kvgpt.convert.fit import fitted, observe
from kvgpt.convert.heads import Heads, pooled, rebuilt
from kvgpt.convert.refit import refit
from kvgpt.data.sources import require_effect
from kvgpt.evaluate import evaluate
from kvgpt.load import load, load_config
from kvgpt.model import GPT, GPTConfig
from kvgpt.options import ConvertOptions
from kvgpt.storage import checkpoint
from kvgpt.storage.hub import locate, new_run_path
from kvgpt.training.setup import training_record

CONTEXT = 512  # of a calibration sequence, at most
OBSERVED_TOKENS = 4096  # gradients are costly, and this many give steady statistics


def target_config(config: GPTConfig, n_kv_head: int) -> GPTConfig:
    if config.attention != "grouped":
        raise UserError(f"only grouped attention can be converted; this is {config.attention}")
    if config.n_kv_head % n_kv_head:
        fits = [n for n in range(1, config.n_kv_head + 1) if config.n_kv_head % n == 0]
        raise UserError(f"--n-kv-head must divide the model's {config.n_kv_head}: one of {fits}")
    return replace(config, n_kv_head=n_kv_head)


@torch.no_grad()
def merge_heads(model: GPT, n_kv_head: int, method: str, text: Tensor, seed: int = 0) -> GPT:
    """A new model; `model` is left as it is. `text` (rows, T + 1) is for the fitted method."""
    config = target_config(model.config, n_kv_head)
    layers = [Heads.of(model, layer) for layer in range(config.n_layer)]
    if config == model.config:
        return rebuilt(model, config, layers)
    if method != "fitted":
        generator = torch.Generator().manual_seed(seed)
        return rebuilt(model, config, [pooled(x, n_kv_head, method, generator) for x in layers])
    text = text.to(model.embed.weight.device)
    frozen = rebuilt(model, model.config, layers).requires_grad_(False)
    seen = observe(frozen, text[: -(-OBSERVED_TOKENS // (text.shape[1] - 1))])
    layers = [fitted(x, *streams, config) for x, streams in zip(layers, seen, strict=True)]
    converted = rebuilt(model, config, layers)
    refit(converted, frozen, text[:, :-1])
    return converted


@leaving_no_trace()
def convert(options: ConvertOptions) -> dict[str, Any]:
    out = Path(options.out) if options.out else new_run_path(suffix=f"-kv{options.n_kv_head}")
    require_new(out, takes_unsaved=True)
    require_effect(options)
    target_config(load_config(options.model), options.n_kv_head)  # refuse before any download
    source, device = str(locate(options.model)), choose_device(options.device)
    # Fitting needs float64, which Apple's GPUs lack.
    model, tokenizer = load(
        source, "cpu" if device.type == "mps" else str(device), "float32", options.allow_edited
    )
    context = min(CONTEXT, model.config.context)
    rows = -(-options.calibration_tokens // context) if options.method == "fitted" else 0
    text, held_out, kinds = calibration_text(model, tokenizer, options, rows, context)
    other_kind, other_text = unseen_text(tokenizer)
    note(f"converting by the {options.method} method")
    converted = merge_heads(model, options.n_kv_head, options.method, text, options.seed)
    result: dict[str, Any] = {"out": str(out), "method": options.method}
    result |= {"calibration_kinds": kinds, "other_kind": other_kind}
    for when, which in (("before", model), ("after", converted)):
        for key, split in (("loss", held_out), ("other_loss", other_text)):
            score = evaluate(which, tokenizer, split, context, HELD_OUT_TOKENS)
            result[f"{key}_{when}"] = score.loss
        result[f"attention_{when}"] = attention_kind(which)
        result[f"cache_bytes_per_token_{when}"] = token_bytes(which, dtype=torch.bfloat16)
    # Uptraining takes its budget and its learning rates from the source's record.
    passed_on: Any = {
        k: x for k, x in training_record(source).items() if k in ("options", "tokens", "checksum")
    }
    with checkpoint.claim(out, resume=False):
        record = passed_on | {"converted": options.shareable()}
        checkpoint.save(out, converted, tokenizer, val_loss=result["loss_after"], training=record)
    return result


def show(r: dict[str, Any]) -> str:
    rows = [
        (when, f"loss {r[f'loss_{when}']:.3f}, {r[f'cache_bytes_per_token_{when}']:,} bytes per "
               f"token in 16 bits, {r[f'attention_{when}']}")
        for when in ("before", "after")
    ]  # fmt: skip
    other = f"loss {r['other_loss_before']:.3f} before and {r['other_loss_after']:.3f} after"
    rows.append(("on", f"held-out text of these kinds: {', '.join(r['calibration_kinds'])}"))
    rows.append(("another kind", f"{other}, on {r['other_kind']}, which it was not fitted on"))
    return facts([*rows, ("saved", r["out"])])
