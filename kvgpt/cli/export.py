"""`kvgpt export`: a folder for transformers, or a file for llama.cpp."""

from pathlib import Path
from typing import Any

import torch

from kvgpt.common.console import note
from kvgpt.load import load, load_config
from kvgpt.options import ExportOptions
from kvgpt.storage.huggingface import export, export_config


def run_export(options: ExportOptions) -> dict[str, Any]:
    out, dtype, config = (
        Path(options.out),
        getattr(torch, options.dtype),
        load_config(options.model),
    )
    if out.suffix.lower() == ".gguf":
        from kvgpt.storage.gguf_file import architecture, export_gguf, require_no_file

        require_no_file(out)
        family, write, reader = architecture(config), export_gguf, "llama.cpp"
    else:
        family, write, reader = export_config(config)["model_type"], export, "transformers"
    write(*load(options.model, "cpu", "float32"), out, dtype)
    note(f"wrote {out}, in the {family} family, for {reader}")
    return {"out": options.out, "model_type": family}
