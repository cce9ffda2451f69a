"""Open any MODEL: one of our runs, a Hugging Face folder, or a Hub name."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from kvgpt.common.console import note
from kvgpt.common.device import HOST, choose_device, choose_dtype, require_memory
from kvgpt.common.errors import UserError
from kvgpt.common.files import read_json
from kvgpt.common.tidy import leaving_no_trace
from kvgpt.model import GPT, GPTConfig
from kvgpt.options import Source
from kvgpt.storage import checkpoint, huggingface
from kvgpt.storage.hf_tokenizer import import_tokenizer
from kvgpt.storage.hub import ADAPTER, MANIFEST, adapter_error, locate
from kvgpt.storage.manifest import read_manifest
from kvgpt.storage.weights import Stored, as_stored, count_parameters, fill, skeleton
from kvgpt.tokens.tokenizer import Tokenizer
from kvgpt.variants.registry import make_config


def run_folder(path: Path) -> Path | None:
    """The run that `path` names, as RUN, RUN/best or RUN/latest; None for a Hugging Face one."""
    folder = path if path.exists() else path.parent
    if (folder / MANIFEST).exists():
        return folder
    if (folder / ADAPTER).exists():
        raise adapter_error(path)
    if not (folder / "config.json").exists():
        raise UserError(f"{path} is not a model folder: it has no {MANIFEST} or config.json")
    return None


def load_config(name: str | Path | None) -> GPTConfig:
    path = locate(name, weights=False, tokenizer=False)
    if run := run_folder(path):
        return make_config(read_manifest(run).model)
    return huggingface.import_config(read_json(path / "config.json"))


def load_tokenizer(name: str | Path | None) -> Tokenizer:
    path = locate(name, weights=False)
    run = run_folder(path)
    return checkpoint.read_tokenizer(run) if run else import_tokenizer(path)


def changed_config(model: GPT, changes: dict[str, Any]) -> GPTConfig:
    """Its config with these changes, if its weights mean the same in that."""
    if not changes:
        return model.config
    values = asdict(model.config)
    if changes.get("attention", model.config.attention) != model.config.attention:
        values["variant"] = {}  # those settings were the old class's
    config = make_config(values | changes)
    for key in ("n_head", "n_kv_head", "head_dim", "mlp"):  # weights could fit these by chance
        if getattr(config, key) != values[key]:
            remedy = ". `kvgpt convert` merges KV heads" if key == "n_kv_head" else ""
            raise UserError(f"the model's weights fix its {key}, at {values[key]}{remedy}")
    ours, theirs = (
        {name: tuple(x.shape) for name, x in each.state_dict().items()}
        for each in (model, skeleton(config))
    )
    for name in sorted(ours.keys() | theirs.keys()):
        if ours.get(name) != theirs.get(name):
            wanted = ", ".join(f"{key}={value}" for key, value in changes.items())
            raise UserError(
                f"the model's weights do not fit {wanted}: its {name} is "
                f"{ours.get(name, 'missing')}, and would have to be {theirs.get(name, 'absent')}"
            )
    return config


def _read_run(path: Path, allow_edited: bool) -> GPT:
    run = run_folder(path) or path
    model = checkpoint.read_model(run, path == run / "latest", allow_edited)
    saved = read_manifest(run)
    if path != run / "latest" and saved.best.step != saved.latest.step:
        note(
            f"using step {saved.best.step:,}, which has the best validation loss. The last, "
            f"step {saved.latest.step:,}, is {run / 'latest'}"
        )
    return model


def open_weights(path: Path, config: GPTConfig, allow_edited: bool) -> tuple[GPTConfig, Stored]:
    """They are mapped from their files. Only they can tell whether the embeddings are tied."""
    if run_folder(path):
        return config, as_stored(_read_run(path, allow_edited))
    found, stored = huggingface.stored_model(path)
    return replace(config, tie_embeddings=found.tie_embeddings), stored


def checked_tokenizer(path: Path, config: GPTConfig) -> Tokenizer:
    tokenizer = load_tokenizer(path)
    if not all(0 <= end < config.vocab_size for end in tokenizer.eos_ids):
        raise UserError(f"eos_token_id in {path} is outside the vocabulary: {tokenizer.eos_ids}")
    if tokenizer.vocab_size > config.vocab_size:
        raise UserError(f"the tokenizer in {path} has more tokens than its model has embeddings")
    return tokenizer


@leaving_no_trace()
def load(
    name: str | Path | None = None,
    device: str | None = None,
    dtype: str | None = None,
    allow_edited: bool = False,
    int8_weights: bool = False,
    **changes: Any,
) -> tuple[GPT, Tokenizer]:
    """A model ready to generate, and its tokenizer. With no name, the newest run.

    `changes` are to its config, such as window=256 or attention="sinks". Its weights must fit.
    """
    where = choose_device(device)
    precision = choose_dtype(dtype, where)
    shapes = skeleton(load_config(name))  # so that what cannot fit is refused before a download
    config = changed_config(shapes, changes)
    size = count_parameters(shapes) * (1 if int8_weights else precision.itemsize)
    remedy = "use a smaller model" if int8_weights else "use --int8-weights, or a smaller model"
    require_memory(size, where, "this model", remedy)
    if where != HOST:  # each weight passes through the host's memory
        largest = max(weight.numel() for weight in shapes.parameters()) * precision.itemsize
        require_memory(largest, HOST, "loading this model", "close other programs")
    path = locate(name)
    config, stored = open_weights(path, config, allow_edited)
    tokenizer = checked_tokenizer(path, config)
    return fill(skeleton(config), stored, where, precision, int8_weights), tokenizer


def load_source(source: Source) -> tuple[GPT, Tokenizer]:
    settings = source.device, source.dtype, source.allow_edited, source.int8_weights
    return load(source.model, *settings, **source.changes())
