"""From what a user typed as MODEL to a folder on this machine."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvgpt.common.errors import UserError, first_line
from kvgpt.common.files import cache_dir, read_json, write_json

MANIFEST = "checkpoint.json"
TOKENIZER = "vocabulary.json"
RUNS = Path("runs")
RUN_NAME = re.compile(r"\d{8}-\d{6}-[0-9a-f]{4}(-kv\d+)?")  # as `new_run_path` makes them
WEIGHTS, WEIGHT_INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER = "adapter_config.json"
VOCABULARIES = ["tokenizer.json", "tokenizer.model", "vocab.json"]
# All that is ever downloaded, beside the weights: never pickles or code.
SMALL_FILES = [
    "config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json",
    "added_tokens.json", "chat_template.jinja", "additional_chat_templates/default.jinja",
    "merges.txt", WEIGHT_INDEX, ADAPTER, *VOCABULARIES,
]  # fmt: skip


def new_run_path(prefix: str = "", suffix: str = "") -> Path:
    return RUNS / f"{prefix}{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}{suffix}"


def newest_run() -> Path:
    saved = list(RUNS.glob(f"*/{MANIFEST}"))
    if not saved:
        raise UserError("there is no run in runs/ yet: run `kvgpt train`, or name a model")
    return max(saved, key=lambda path: path.stat().st_mtime_ns).parent


def weight_files(folder: Path) -> list[str]:
    """The names of a Hugging Face model's safetensors files, whether or not they are there."""
    if (folder / WEIGHTS).exists() or not (folder / WEIGHT_INDEX).exists():
        return [WEIGHTS]
    shards = read_json(folder / WEIGHT_INDEX).get("weight_map")
    names = shards.values() if isinstance(shards, dict) else []
    return sorted({Path(str(name)).name for name in names if str(name).endswith(".safetensors")})


def adapter_error(name: object) -> UserError:
    return UserError(
        f"{name} holds an adapter, such as a LoRA, which model.py cannot apply. Merge it into its "
        "base model with peft's merge_and_unload(), and save that in a new folder"
    )


@contextmanager
def _explained(name: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError

    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the Hub client's errors share no narrower base
        if any(isinstance(x, GatedRepoError) for x in (error, error.__cause__)):
            raise UserError(
                f"{name} is gated: accept its licence at https://huggingface.co/{name}, and sign "
                "in with `hf auth login`"
            ) from None
        if getattr(error, "errno", None):  # this machine's disk, and not the network
            raise UserError(
                f"cannot keep {name} on this disk ({first_line(error)}). Free some space, or set "
                "HF_HOME to a folder that you can write"
            ) from None
        raise UserError(
            f"{name} is not a folder here, and the Hub did not give it ({first_line(error)}). "
            "Check the name and the connection. For a gated model, accept its licence on its "
            "page and run `hf auth login`"
        ) from None


def fetch(name: str, filename: str, revision: str | None = None) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    with _explained(name):
        cached = try_to_load_from_cache(name, filename, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        return Path(hf_hub_download(name, filename, revision=revision))


def _listing(name: str, revision: str | None = None) -> set[str]:
    from huggingface_hub import model_info

    with _explained(name):
        return {file.rfilename for file in model_info(name, revision=revision).siblings or []}


def _complete(name: str, folder: Path, weights: bool) -> None:
    """Download what `folder` lacks of the revision that it is named after.

    The Hub's list of its files is kept, and each use checks the folder against it. So a download
    that was cut short goes on, and a whole one needs no network.
    """
    record, revision = cache_dir() / "downloaded" / f"{folder.name}.json", folder.name
    if record.exists():
        listed = set(read_json(record))
    else:
        try:
            listed = _listing(name, revision)
        except UserError:  # it may have been downloaded by another program
            has_weights = all((folder / file).exists() for file in weight_files(folder))
            if any((folder / x).exists() for x in VOCABULARIES) and (has_weights or not weights):
                return
            raise
        with suppress(UserError):
            write_json(record, dict.fromkeys(sorted(listed), True))
    for file in SMALL_FILES:
        if file in listed and not (folder / file).exists():
            fetch(name, file, revision)
    for file in weight_files(folder) if weights and ADAPTER not in listed else []:
        if file in listed and not (folder / file).exists():
            fetch(name, file, revision)


def locate(model: str | Path | None, weights: bool = True, tokenizer: bool = True) -> Path:
    """A local path as it is, or a Hub model's folder with the parts that are asked for."""
    if model is None:
        return newest_run()
    path, name = Path(model).expanduser(), str(model)
    if path.exists() or (path.name in ("latest", "best") and (path.parent / MANIFEST).exists()):
        return path
    local = path.parent.name and (path.parent.is_dir() or path.parent == RUNS)
    if local or path.suffix == ".json" or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise UserError(f"{model} does not exist: name a run folder, a model folder or a Hub model")
    try:
        folder = fetch(name, "config.json").parent
    except UserError as error:
        with suppress(UserError):
            error = adapter_error(name) if ADAPTER in _listing(name) else error
        raise error from None
    if weights or tokenizer:
        _complete(name, folder, weights)
    return folder
