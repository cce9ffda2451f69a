"""Choose a variant and its settings by name, and run a user's file that adds one."""

import difflib
import inspect
import linecache
import sys
import traceback
from dataclasses import fields
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from torch import nn

from kvgpt.common.errors import UserError
from kvgpt.model import VARIANTS, Attention, GPTConfig
from kvgpt.options import build, converted

HOW_TO_ADD = 'VARIANTS["NAME"] = YourClass, with VARIANTS imported from kvgpt.model'


def variant_class(name: object) -> type[Attention]:
    if not isinstance(name, str) or name not in VARIANTS:
        raise UserError(
            f"there is no attention {name!r:.60} here, only {', '.join(VARIANTS)}. For a variant "
            "of your own, name the file that defines it with --variant-file FILE. In Python, "
            "import that file or run its cell first"
        )
    found = VARIANTS[name]
    if inspect.isclass(found) and not issubclass(found, Attention):
        raise UserError(f"VARIANTS[{name!r}] must be a subclass of kvgpt.model's Attention")
    return found


def own_settings(variant: type[Attention]) -> dict[str, Any]:
    """The arguments that it takes after `config` and `layer`, with their types."""
    settings = {}
    for argument in list(inspect.signature(variant).parameters.values())[2:]:
        if argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
            usual = type(argument.default)
            # A plain default tells the type, unless a whole number is there for a fraction.
            known = float if argument.annotation in (float, "float") else usual
            settings[argument.name] = known if usual in (bool, int, float, str) else Any
    return settings


def methods(variant: type[Attention]) -> list[CodeType]:
    """Its own code. A class has no file if it comes from a notebook, but its functions do."""
    found = (getattr(x, "__code__", None) for x in [variant, *vars(variant).values()])
    return [code for code in found if code]


def source(variant: type[Attention]) -> list[str]:
    """The text of the files or cells that define it."""
    classes = [kind for kind in getattr(variant, "__mro__", [variant]) if kind is not nn.Module]
    files = {code.co_filename for kind in classes for code in methods(kind)}
    return sorted("".join(linecache.getlines(file)) for file in files)


def make_config(values: dict[str, Any]) -> GPTConfig:
    """From fields of GPTConfig and settings of its variant, side by side."""
    names = [item.name for item in fields(GPTConfig)]
    values = {key.replace("-", "_"): value for key, value in values.items()}
    variant = values.get("attention", GPTConfig.attention)
    takes = own_settings(variant_class(variant))

    given = converted("variant", values.get("variant", {}), dict[str, Any])
    given |= {key: value for key, value in values.items() if key not in names}
    for key in given.keys() - takes.keys():
        close = difflib.get_close_matches(key, [*takes, *names], n=1)
        known = ", ".join([*takes, *names])
        advice = f"did you mean {close[0]}?" if close else f"the settings are {known}"
        raise UserError(f"there is no setting {key!r} for {variant} attention: {advice}")
    own = {key: converted(key, value, takes[key]) for key, value in given.items()}
    return build(GPTConfig, {key: values[key] for key in names if key in values} | {"variant": own})


def run_variant_file(path: Path, policies: dict[str, Any]) -> None:
    """Only a command's own flag leads here. Nothing that a run or a config holds ever does."""
    text, before = path.read_bytes(), [dict(VARIANTS), dict(policies)]
    module = ModuleType(f"kvgpt_variant_{len(sys.modules)}")
    module.__file__ = str(path.resolve())
    sys.modules[module.__name__] = module  # where dataclasses and torch.compile look for it
    sys.path.append(str(path.resolve().parent))  # so that it can import its neighbours
    try:
        exec(compile(text, module.__file__, "exec"), vars(module))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == module.__file__]
        where = f" line {lines[-1]}" if lines else ""
        raise UserError(f"{path}{where}: {type(error).__name__}: {error}") from None
    if before == [VARIANTS, policies]:
        raise UserError(f"{path} adds no variant or policy: end it with {HOW_TO_ADD}")
