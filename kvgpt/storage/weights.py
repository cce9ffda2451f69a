"""Build a GPT: empty, to measure it or to fill it with stored weights, or with random ones."""

import errno
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kvgpt.common.allocation import empty_like_all
from kvgpt.common.device import require_memory
from kvgpt.common.errors import UserError, first_line
from kvgpt.common.tidy import once_a_call
from kvgpt.model import GPT, GPTConfig
from kvgpt.storage.int8_weights import matrices, padded_width, quantise

# For each weight, a function that maps it from its file, as parts that are stacked to make it.
Stored = dict[str, Callable[[], list[Tensor]]]
MAX_LAYERS = 1024
MOST_MAPPED = 2**25  # bytes of one file


class _NoWeights(TorchFunctionMode):
    """Skip initialisation. Unlike the meta device, this leaves a variant's own buffers real."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty and "dtype" in kwargs:  # how torch.nn's layers make their weights
            return func(*args, **kwargs | {"device": "meta"})
        if getattr(func, "__module__", None) == "torch.nn.init":
            return kwargs.get("tensor")
        return func(*args, **kwargs)


def skeleton(config: GPTConfig) -> GPT:
    """The model's shapes, at almost no cost in time or memory."""
    if config.n_layer > MAX_LAYERS:
        raise UserError(f"n_layer ({config.n_layer:,}) is over the limit of {MAX_LAYERS:,}")
    try:
        with _NoWeights():
            return GPT(config)
    except (ValueError, RuntimeError) as error:
        raise UserError(f"cannot build this model: {error}") from None


def count_parameters(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


@once_a_call
def weight_bytes(model: nn.Module) -> int:
    return sum(weight.nbytes for weight in model.parameters())


def assemble(config: GPTConfig, weights: dict[str, Tensor], name: object) -> GPT:
    model = skeleton(config)
    try:
        model.load_state_dict(weights, assign=True)
    except RuntimeError as error:
        detail = " ".join(str(error).split())[:400]
        raise UserError(f"the weights in {name} do not fit model.py's model. {detail}") from None
    return model.eval()


def as_stored(model: GPT) -> Stored:
    return {name: partial(list, [weight]) for name, weight in model.state_dict().items()}


def fill(
    model: GPT, stored: Stored, device: torch.device, dtype: torch.dtype, int8: bool = False
) -> GPT:
    """Give a skeleton its weights. They go to the device one at a time, which needs little room."""
    shapes = model.state_dict()
    rounded = {
        name: torch.empty(len(x), padded_width(x.shape[1]), dtype=torch.int8, device="meta")
        for name in (matrices(model) if int8 else [])
        if (x := shapes.pop(name, None)) is not None
    }
    # A variant's own buffer may hold whole numbers or booleans, and those stay what they are.
    empty = [x.to("meta", dtype if x.is_floating_point() else x.dtype) for x in shapes.values()]
    weights = dict(zip(shapes, empty_like_all(empty, device), strict=True))
    for name, weight in weights.items():
        parts = stored[name]()
        targets = weight.split([len(x) for x in parts]) if len(parts) > 1 else [weight]
        for target, part in zip(targets, parts, strict=True):
            target.copy_(part)
    model.load_state_dict(weights, assign=True, strict=not int8)

    places = [(model.get_submodule(name.removesuffix(".weight")), name) for name in rounded]
    for module, _ in places:
        module.register_parameter("weight", None)
    model.to(device, dtype)  # with any buffers of a variant's own
    blocks = empty_like_all(list(rounded.values()), device)
    for (module, name), padded in zip(places, blocks, strict=True):
        module._parameters["weight"] = quantise(stored[name](), padded, dtype)  # type: ignore[assignment]
    return model.eval()


def copied(model: GPT, dtype: torch.dtype | None = None, int8: bool = False) -> GPT:
    """The same model on the same device, with weights of its own."""
    weight = model.embed.weight
    return fill(
        skeleton(model.config), as_stored(model), weight.device, dtype or weight.dtype, int8
    )


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is missing or damaged ({error}): restore it from a copy") from None


class TensorFile:
    """Reads a file's tensors one at a time.

    They are mapped from it, and a mapping keeps every page that was read. So the file is opened
    afresh now and then, and the old mapping goes with the last of its tensors.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.file = path, _open(path)
        self.names: list[str] = list(self.file.keys())
        self.mapped = 0  # bytes

    def read(self, name: str) -> Tensor:
        if self.mapped > MOST_MAPPED:
            self.file, self.mapped = _open(self.path), 0
        tensor: Tensor = self.file.get_tensor(name)
        self.mapped += tensor.nbytes
        return tensor


def read_tensors(path: Path) -> dict[str, Tensor]:
    file = _open(path)
    return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    path.touch()
    usual = path.stat().st_mode  # the library would make the file private to its owner
    try:
        save_file({name: x.contiguous() for name, x in tensors.items()}, path, {"format": "pt"})
    except SafetensorError as error:  # such as a full disk
        raise OSError(errno.EIO, first_line(error)) from None
    path.chmod(usual)


def random_model(config: GPTConfig, device: torch.device, dtype: torch.dtype) -> GPT:
    """For tests and timing. A new GPT has zeros in each block, which would hide any mistake."""
    model, generator = skeleton(config), torch.Generator(device).manual_seed(0)
    require_memory(count_parameters(model) * dtype.itemsize, device, "the model", "shrink it")
    weights = model.state_dict()
    norms = (x for x in model.modules() if isinstance(x, nn.RMSNorm | nn.LayerNorm))
    gains = {norm.weight for norm in norms}  # these vary around 1, and the rest around 0
    for name, empty in model.named_parameters():
        shape = empty.shape
        spread = shape[-1] ** -0.5 if len(shape) > 1 else 0.1
        weight = torch.randn(shape, generator=generator, device=device) * spread
        weights[name] = (weight + (empty in gains)).to(dtype)
    return assemble(config, weights, "a random model").to(device, dtype)
