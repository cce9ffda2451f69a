"""Every setting of every command. Flags, TOML keys and Python arguments are all these fields.

Nothing here imports torch, so `--help` answers at once.
"""

import difflib
import functools
import re
import tomllib
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_origin, get_type_hints

import msgspec
from msgspec import Meta
from tyro.conf import Positional, Suppress, UseAppendAction, arg

from kvgpt import ROOT
from kvgpt.common.errors import UserError
from kvgpt.common.files import read_text

Count = Annotated[int, Meta(ge=1, le=10**15)]
Natural = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Amount = Annotated[float, Meta(ge=0, le=1e12)]  # the bounds also keep out NaN and infinity
Share = Annotated[float, Meta(ge=0, le=1)]
DType = Literal["float32", "bfloat16", "float16"]
Plot = Annotated[str, Meta(pattern=r"\.(png|svg|pdf)$")]
T = TypeVar("T")
Maybe = Annotated[T | None, arg(help_behavior_hint="")]  # its own help says what None means
Model = Positional[Annotated[str | None, arg(metavar="[MODEL]", help_behavior_hint="")]]

_hints = functools.cache(functools.partial(get_type_hints, include_extras=True))
_bare_hints = functools.cache(get_type_hints)


def _plain(value: Any) -> Any:
    """NumPy's and PyTorch's numbers and arrays as Python's own, and paths as text."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return str(value) if isinstance(value, Path) else value


def checked(kind: type, name: str, value: object) -> Any:
    hints = _hints(kind)
    if name not in hints:
        close = difflib.get_close_matches(name, hints, n=1)
        advice = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(hints)}"
        raise UserError(f"there is no setting {name!r}: {advice}")
    value = _plain(value)
    if isinstance(value, str) and get_origin(_bare_hints(kind)[name]) is list:
        value = [value]  # one item may stand for a list of one
    return converted(name, value, hints[name])


def converted(name: str, value: object, hint: Any) -> Any:
    value = _plain(value)
    if isinstance(value, float) and value.is_integer():  # as in 1e4, or from a spreadsheet
        value = int(value)
    try:
        return msgspec.convert(value, hint)
    except msgspec.ValidationError as error:
        raise UserError(f"{name} cannot be {value!r:.60}: {error}") from None


def build(kind: type[T], values: dict[str, Any]) -> T:
    """A dataclass from a dictionary, with unknown keys and wrong types refused."""
    values = {key.replace("-", "_"): value for key, value in values.items()}
    try:
        return kind(**{key: checked(kind, key, value) for key, value in values.items()})
    except ValueError as error:
        raise UserError(str(error)) from None


@dataclass(frozen=True, kw_only=True)
class Options:
    def __post_init__(self) -> None:
        for item in fields(self):
            value = checked(type(self), item.name, getattr(self, item.name))
            object.__setattr__(self, item.name, value)

    def only(self, kind: type["Options"]) -> dict[str, Any]:
        """The settings that come from one of its base classes."""
        return {item.name: getattr(self, item.name) for item in fields(kind)}


@dataclass(frozen=True, kw_only=True)
class Compiling(Options):
    compile: Maybe[bool] = None
    """--compile forces the fastest path, --no-compile the plain one. Default: whichever pays."""


@dataclass(frozen=True, kw_only=True)
class Loading(Options):
    allow_edited: bool = False
    """Load a run even if model.py now computes something else from its weights."""


@dataclass(frozen=True, kw_only=True)
class Reading(Options):
    special_tokens: Maybe[bool] = None
    """Read a name such as <|im_start|> as its token, or as text. Default: refuse a chat marker."""


@dataclass(frozen=True, kw_only=True)
class Rounding(Options):
    int8_cache: bool = False
    """Store the cache in 8 bits, with a scale for each vector."""
    int4_cache: bool = False
    """Store the cache in 4 bits. The first 4 and the latest 32 tokens are also kept whole."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.int8_cache and self.int4_cache:
            raise UserError("--int8-cache and --int4-cache contradict each other: drop one")

    @property
    def cache_bits(self) -> int:
        """0 is the model's own dtype."""
        return 8 if self.int8_cache else 4 if self.int4_cache else 0


@dataclass(frozen=True, kw_only=True)
class Shrinking(Rounding):
    keep: Maybe[Annotated[float, Meta(gt=0, le=1)]] = None
    """Once a prompt is read, cut its cache to this share, such as 0.25."""
    bound: Maybe[Annotated[int, Meta(ge=16, le=10**15)]] = None
    """Cut the cache whenever it holds this many tokens, on average over its heads."""
    evict: Maybe[str] = None
    """The policy that chooses what stays: reread (the default), attended, keys or recent."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.evict and not (self.keep or self.bound):
            raise UserError("--evict names a policy: say how much stays, with --keep or --bound")

    @property
    def evicts(self) -> bool:
        return bool(self.bound or (self.keep or 1) < 1)


@dataclass(frozen=True, kw_only=True)
class Changing(Options):
    attention: Maybe[str] = None
    """grouped, latent, sinks, shared, delta, softcap, or your own name in VARIANTS."""
    window: Maybe[Natural] = None
    """Each token sees only this many recent tokens; 0 is all of them."""
    set: list[str] = field(default_factory=list)
    """Any other field of GPTConfig, or setting of the variant: --set mlp=swiglu dropout=0.1."""

    def changes(self) -> dict[str, Any]:
        flags = {"attention": self.attention, "window": self.window}
        return parse_settings(self.set) | {key: x for key, x in flags.items() if x is not None}


@dataclass(frozen=True, kw_only=True)
class Hardware(Compiling):
    device: Maybe[str] = None
    """cpu, cuda, cuda:1 or mps. Default: the best one here."""
    dtype: Maybe[DType] = None
    """Default: 16 bits where they are faster, and else float32."""


@dataclass(frozen=True, kw_only=True)
class Source(Changing, Loading, Hardware):
    model: Model = None
    """A run folder, a Hugging Face folder or a Hub name. Default: the newest run in runs/."""
    int8_weights: bool = False
    """Round the weights to 8 bits as they load, with a scale for each row."""


@dataclass(frozen=True, kw_only=True)
class Data(Reading):
    data: list[str] = field(default_factory=list)
    """Files, folders, globs, URLs, hf:DATASET or - for stdin. Default: Python's own source."""
    exclude: list[str] = field(default_factory=list)
    """Files or folders to leave out of --data: names, or patterns such as '*.csv'."""
    column: Maybe[str] = None
    """The column of a table that holds the text or the chats, or two: question+answer."""
    dataset_config: Maybe[str] = None
    """Which configuration of an hf: dataset."""
    split: str = "train"
    """Which split of an hf: dataset."""
    max_tokens: Maybe[Count] = None
    """Stop reading the data after this many tokens."""

    def shareable(self) -> dict[str, Any]:
        """These settings for a checkpoint, which gets shared: a URL's query may be a secret."""
        data = [re.sub(r"(?i)^(https?://)(?:[^/]*@)?([^?#]*).*", r"\1\2", x) for x in self.data]
        return asdict(self) | {"data": data}


@dataclass(frozen=True, kw_only=True)
class Shape(Changing):
    n_layer: Maybe[Count] = None
    n_embd: Maybe[Count] = None
    n_head: Maybe[Count] = None
    """Query heads."""
    n_kv_head: Maybe[Count] = None
    """Key/value heads: n_head is MHA, 1 is MQA, a divisor in between is GQA."""
    context: Maybe[Count] = None
    """Tokens that the model reads at once."""
    architecture: Suppress[dict[str, Any]] = field(default_factory=dict)
    """Fields of GPTConfig: a config file's [model] table."""

    def shape(self) -> dict[str, Any]:
        flags = self.only(Shape)
        table, settings = flags.pop("architecture"), flags.pop("set")
        given = {name: value for name, value in flags.items() if value is not None}
        return dict(table) | parse_settings(settings) | given


def parse_settings(settings: list[str]) -> dict[str, Any]:
    """KEY=VALUE pairs. A value is read as JSON if it can be, and otherwise as a word."""
    values = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals:
            raise UserError(f"{setting!r} must look like KEY=VALUE")
        try:
            value = msgspec.json.decode(text.lower() if text in ("True", "False") else text)
        except msgspec.DecodeError:
            value = text
        values[key.strip().replace("-", "_")] = value
    return values


@dataclass(frozen=True, kw_only=True)
class TrainOptions(Shape, Data, Loading, Hardware):
    """Train a GPT. Flags override the TOML file."""

    config: Positional[Annotated[str | None, arg(metavar="[CONFIG]", help_behavior_hint="")]] = None
    """A TOML file, or the name of a built-in one such as quick. Default: default."""
    out: Maybe[str] = None
    """The run's folder. Default: a new one under runs/."""
    resume: bool = False
    """Continue the run in --out, or start it if nothing is saved yet."""
    init: Maybe[str] = None
    """Start from this model's weights and tokenizer: a run, a folder or a Hub name."""
    teacher: Maybe[str] = None
    """Learn this model's predictions instead of the text's next tokens (distillation)."""
    tokenizer: str = "bytes"
    """bytes, a tiktoken encoding such as gpt2, bpe:VOCAB_SIZE, or a model to take it from."""
    steps: Maybe[Count] = None
    """Default: the config's, or two passes over the data (more over a few chats), up to 1,000."""
    budget: Maybe[Annotated[float, Meta(gt=0, le=1000)]] = None
    """Set the steps to this share of the tokens that --init's run trained on, such as 0.05."""
    batch_size: Count = 16
    """Sequences per step, over all processes."""
    micro_batch: Maybe[Count] = None
    """Sequences per pass on one device; the gradients add up. Default: what fits a GPU."""
    optimizer: Maybe[Literal["muon", "adamw"]] = None
    """For the blocks' matrices. Default: muon, or adamw to fine-tune a published model."""
    muon_lr: Maybe[Amount] = None
    """Default: 0.02, and far lower with --init."""
    adam_lr: Maybe[Amount] = None
    """For all that Muon does not train. Default: 0.02, and far lower with --init."""
    weight_decay: Amount = 0.05
    warmup: Maybe[Natural] = None
    """Steps over which the learning rate rises. Default: 2% of them."""
    decay: Share = 0.6
    """The last share of the steps, over which it falls to zero."""
    save_every: Count = 500
    """Validate and save after this many steps, and at the end."""
    val_tokens: Count = 250_000
    """A longer validation text is sampled, always at the same evenly spaced places."""
    seed: Natural = 0
    plot: bool = True
    """Draw loss.png at the end."""

    @classmethod
    def from_file(cls, config: str | Path, **overrides: Any) -> "TrainOptions":
        """Read a TOML file, or a shipped config by name, such as "quick"."""
        path = Path(config)
        shipped = {file.stem: file for file in sorted((ROOT / "configs").glob("*.toml"))}
        if not path.is_file():
            if path.stem not in shipped or path.parent not in (Path(), Path("configs")):
                raise UserError(f"no config file {path}. These are built in: {', '.join(shipped)}")
            path = shipped[path.stem]
        try:
            values = tomllib.loads(read_text(path, limit=100_000))
            table = values.pop("model", {})
            table = checked(cls, "architecture", table)
            # Shape keys may stand at the top too. Flags must be able to override them there.
            top = build(cls, values | {"architecture": table})
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}: {error}") from None
        shape = {item.name for item in fields(Shape)}
        rest = {key: value for key, value in vars(top).items() if key not in shape}
        other_rates = overrides.get("init") or overrides.get("optimizer") == "adamw"
        if other_rates and path.resolve().parent == (ROOT / "configs").resolve():
            # The built-in rates are for a fresh start with Muon, and would wreck any other.
            rest |= {"muon_lr": None, "adam_lr": None}
        if "data" in overrides and "hf:" not in str(overrides["data"]):
            rest |= {"dataset_config": None, "split": Data.split}  # they were for the file's data
        return build(cls, rest | {"architecture": top.shape()} | overrides)


@dataclass(frozen=True, kw_only=True)
class Sampling(Options):
    max_new_tokens: Natural = 256
    temperature: Amount = 0.8
    """0 always takes the likeliest token."""
    top_k: Natural = 0
    """Choose among this many of the likeliest tokens; 0 is all."""
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    """Choose among the likeliest tokens that add up to this probability."""
    stop: UseAppendAction[list[Annotated[str, Meta(min_length=1)]]] = field(default_factory=list)
    """End at this text, which is left out. Repeatable."""
    seed: Maybe[Natural] = None
    """Default: a new one each time."""
    ignore_eos: bool = False
    """Keep going past the end-of-text token."""
    num_samples: Annotated[int, Meta(ge=1, le=100_000)] = 1
    """Completions for each prompt."""


@dataclass(frozen=True, kw_only=True)
class Generating(Sampling, Shrinking, Reading, Compiling):
    pace: Maybe[Annotated[float, Meta(ge=0.1, le=1e6)]] = None
    """Slow down to this many tokens/s, to watch. The reported rates leave the waiting out."""
    cache: bool = True
    """--no-cache reads the whole text again for every token, to show what the cache buys."""
    context: Maybe[Count] = None
    """Hold at most this many tokens. Default: the model's context (in a chat, up to 8,192)."""


@dataclass(frozen=True, kw_only=True)
class GenerateOptions(Generating, Source):
    """Generate text, and watch the KV cache grow."""

    prompt: UseAppendAction[list[str]] = field(default_factory=list)
    """Text to continue. Repeat the flag for a batch."""
    prompt_file: Maybe[str] = None
    """A UTF-8 file whose whole text is one more prompt; - is standard input."""
    chat: bool = False
    """Talk with an instruct model, keeping the cache from turn to turn."""
    system: Maybe[str] = None
    """The chat's system message."""
    template: UseAppendAction[list[str]] = field(default_factory=list)
    """A switch of the model's chat template, such as enable_thinking=false. Repeatable."""


@dataclass(frozen=True, kw_only=True)
class Asking(Options):
    questions: Maybe[str] = None
    """JSON Lines or CSV. A row has an answer, a prompt or messages, and perhaps a context."""
    retrieval: bool = False
    """Ask for facts that are planted in --data, or in built-in prose, at several depths."""
    lengths: list[Count] = field(default_factory=list)
    """Of the texts for --retrieval, in tokens. Default: 250, 500 and 1,000, if they fit."""
    texts: Annotated[int, Meta(ge=1, le=10_000)] = 4
    """Of each length, for --retrieval. Each holds six facts."""
    seed: Natural = 0
    """For the facts of --retrieval."""
    max_new_tokens: Maybe[Count] = None
    """The longest reply to a question. Default: 24 tokens more than its answer."""
    context: Maybe[Count] = None
    """Tokens per window of --data. Default: the model's context, up to 1,024."""


@dataclass(frozen=True, kw_only=True)
class EvalOptions(Asking, Shrinking, Data, Source):
    """Measure a model through its cache: on the whole of some text, or on questions."""

    dtype: DType | None = "float32"
    """16 bits are faster on a GPU, and move the loss a little."""


@dataclass(frozen=True, kw_only=True)
class ExportOptions(Options):
    """Write a model as a folder that transformers loads, or as a GGUF file for llama.cpp."""

    model: Model = None
    """A run folder, a Hugging Face folder or a Hub name. Default: the newest run in runs/."""
    out: str
    """A new folder, or a new file whose name ends in .gguf."""
    dtype: DType = "float32"
    """Of the weights. 16 bits take half the room."""


@dataclass(frozen=True, kw_only=True)
class SizeOptions(Rounding):
    """Size a model's KV cache: how many chats fit, and how fast they can run."""

    models: Positional[list[str]] = field(default_factory=list)
    """config.json files, model folders, Hub names or runs. Default: the newest run."""
    tokens: Maybe[Count] = None
    """In each chat. Default: the model's context."""
    dtype: Literal["float32", "bfloat16", "float16", "float8", "fp8", "int8"] = "bfloat16"
    """With --int8-cache or --int4-cache, that of the scales."""
    cache_memory: Maybe[str] = None
    """Memory for the cache on each GPU, such as 60GB."""
    gpu: Maybe[str] = None
    """A name such as h100, or a size such as 24GB. The cache gets what the weights leave."""
    reserve: Share = 0.1
    """The share of --gpu that is kept for activations and the runtime."""
    weights: Maybe[str] = None
    """The weights' size, such as 16GB. Default: their files' size, or an estimate."""
    chats: Maybe[Count] = None
    """How many run at once. Default: as many as fit."""
    tp: Count = 1
    """GPUs that share each layer (tensor parallelism)."""
    bandwidth: Maybe[str] = None
    """Bytes a second of one GPU's memory, such as 3TB. Default: that of --gpu."""
    tflops: Maybe[Amount] = None
    """One GPU's 16-bit TFLOP/s. Default: that of --gpu."""
    n_layer: Maybe[Count] = None
    """With the next five flags, a shape in place of a model."""
    n_head: Maybe[Count] = None
    n_kv_head: Maybe[Count] = None
    head_dim: Maybe[Count] = None
    n_embd: Maybe[Count] = None
    window: Maybe[Natural] = None
    plot: Maybe[Plot] = None
    """Draw memory against context in this .png file."""


@dataclass(frozen=True, kw_only=True)
class Decoding(Sampling):
    """What one line of a requests file may set for itself."""

    num_beams: Annotated[int, Meta(ge=1, le=64)] = 1
    """Above 1, beam search in place of sampling."""


@dataclass(frozen=True, kw_only=True)
class Serving(Decoding, Rounding, Reading, Compiling):
    cache_memory: Maybe[str] = None
    """The most that the pool may take. Default: 1GB, or half the free memory if that is less."""
    block_size: Annotated[int, Meta(ge=1, le=65_536)] = 16
    """Tokens in a block."""
    max_running: Count = 256
    """The most sequences in one step."""
    context: Maybe[Count] = None
    """Hold at most this many tokens of each chat. Default: the model's context."""
    reserve: bool = False
    """Give each chat room for the whole context at once, to show what paging buys."""


@dataclass(frozen=True, kw_only=True)
class BatchOptions(Serving, Source):
    """Run many requests in fixed memory, with a paged cache and continuous batching."""

    requests: Positional[Annotated[str | None, arg(metavar="REQUESTS", help_behavior_hint="")]] = (
        None
    )
    """JSON Lines, each like {"prompt": "Hello", "max_new_tokens": 50}, or with messages."""
    out: Maybe[str] = None
    """Results are added to this file as they finish. Default: a new one under runs/."""
    resume: bool = False
    """Skip the requests that --out already answers."""


@dataclass(frozen=True, kw_only=True)
class RushOptions(Hardware):
    """Stage a rush of chats for MHA, GQA and MQA in the same memory, paged and reserved."""

    chats: Annotated[int, Meta(ge=1, le=10_000)] = 40
    cache_memory: Maybe[str] = None
    """Default: room for two MHA chats of the greatest length."""
    plot: Plot = "runs/rush.png"


@dataclass(frozen=True, kw_only=True)
class BenchOptions(Shape, Rounding, Hardware):
    """Time prefill and decode on random weights, over KV heads, context and batch."""

    model: Model = None
    """Take the shape from this model, or from smollm2 or llama-8b. Default: a small one."""
    kv_heads: list[Count] = field(default_factory=list)
    """Default: MHA, GQA and MQA."""
    contexts: Annotated[list[Count], Meta(min_length=1)] = field(
        default_factory=lambda: [128, 1024, 4096]
    )
    batches: Annotated[list[Count], Meta(min_length=1)] = field(default_factory=lambda: [1, 8])
    new_tokens: Count = 200
    plot: Plot = "runs/bench.png"


@dataclass(frozen=True, kw_only=True)
class ShrinkOptions(Data, Source):
    """Plot quality against bytes held, for every way to shrink a trained model's cache."""

    tokens: Maybe[Annotated[int, Meta(ge=64, le=10**9)]] = None
    """The length of each text. Default: 1,000, if the model's context has room."""
    texts: Annotated[int, Meta(ge=1, le=10_000)] = 6
    """How many are scored, and how many have six facts planted in them."""
    shares: Annotated[list[Annotated[float, Meta(gt=0, lt=1)]], Meta(min_length=1)] = field(
        default_factory=lambda: [0.25, 0.125]
    )
    """What the window and each policy keep."""
    ways: list[str] = field(default_factory=list)
    """Of int8, int4, window, sinks, reread+int4, convert and the policies. Default: all."""
    seed: Natural = 0
    plot: Plot = "runs/shrink.png"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.int8_weights:
            raise UserError("some of these ways rebuild the weights: drop --int8-weights")


@dataclass(frozen=True, kw_only=True)
class DemoOptions(Hardware):
    """Train a small model, watch its cache grow, and see what fewer KV heads buy."""

    trained: Maybe[str] = None
    """Watch this model, such as HuggingFaceTB/SmolLM2-135M, and train none."""
    steps: Count = 700
    tokens: Annotated[int, Meta(ge=1, le=100_000)] = 200
    """To generate."""
    pace: Annotated[float, Meta(ge=0.1, le=1e6)] = 15
    """In tokens/s."""


@dataclass(frozen=True, kw_only=True)
class Looking(Shrinking, Reading):
    layers: list[Natural] = field(default_factory=list)
    """Default: the middle one."""
    plot: Plot = "runs/look.png"


@dataclass(frozen=True, kw_only=True)
class LookOptions(Looking, Source):
    """Draw what each head attends to, by the KV head that it shares, and which tokens are held."""

    prompt: str = "The cache keeps a key and a value for every token that it reads."
    prompt_file: Maybe[str] = None
    """A UTF-8 file to read in its place; - is standard input."""


@dataclass(frozen=True, kw_only=True)
class CurvesOptions(Options):
    """Overlay the loss curves of some runs, with their cache sizes."""

    runs: Positional[list[str]] = field(default_factory=list)
    """Run folders. Default: the six newest in runs/."""
    plot: Plot = "runs/curves.png"


@dataclass(frozen=True, kw_only=True)
class ScoreOptions(Asking, Data, Loading, Hardware):
    """Score several models, or cache settings, on the same text or questions, in one table."""

    models: Positional[list[str]] = field(default_factory=list)
    """Run folders, Hugging Face folders or Hub names. Default: the newest run."""
    settings: Annotated[list[str], Meta(min_length=1)] = field(default_factory=lambda: ["whole"])
    """Each is whole, int8, int4, or flags of eval joined by colons: keep=0.25:evict=keys."""
    dtype: DType | None = "float32"


@dataclass(frozen=True, kw_only=True)
class CheckOptions(Shape):
    """Test every attention variant against the contract. --attention picks one."""

    device: Maybe[str] = None


@dataclass(frozen=True, kw_only=True)
class Experiment(Data, Hardware):
    config: str = "gqa"
    """The TOML file, or built-in config, that every run starts from."""
    steps: Maybe[Count] = None
    """Default: the config's."""
    seeds: Annotated[int, Meta(ge=1, le=100)] = 3
    out: Maybe[str] = None
    """Default: a folder under runs/ named after the settings, so that a rerun resumes."""


@dataclass(frozen=True, kw_only=True)
class CompareOptions(Experiment):
    """Train variants on the same data, tokens and seeds, and compare quality with cost."""

    variants: Annotated[list[str], Meta(min_length=1)] = field(
        default_factory=lambda: ["mha", "gqa", "mqa"]
    )
    """mha, gqa, mqa, window, int8, a name from VARIANTS, or all. Settings: gqa:n_kv_head=4."""
    match_parameters: bool = True
    """Widen or narrow each variant's MLP to the first one's parameter count."""
    tune: bool = True
    """Give each variant the best of three learning rates, by short pilot runs."""
    recall_steps: Count = 500
    longer: Annotated[int, Meta(ge=1, le=1000)] = 3
    """Also train the recall test this many times as long, to see what is left of each gap."""
    first_seed: Annotated[int, Meta(ge=0, le=10**9)] = 0


@dataclass(frozen=True, kw_only=True)
class PaperOptions(Experiment):
    """Rerun the GQA paper's conversion and uptraining experiment at small scale."""


@dataclass(frozen=True, kw_only=True)
class ConvertOptions(Data, Loading):
    """Turn a trained model into one with fewer KV heads."""

    model: Model = None
    """A run folder, a Hugging Face folder or a Hub name. Default: the newest run in runs/."""
    data: list[str] = field(default_factory=list)
    """Calibration text, in any form that train takes. Default: a mix of kinds of text."""
    n_kv_head: Count
    method: Literal["fitted", "mean", "first", "random"] = "fitted"
    out: Maybe[str] = None
    """A new folder. Default: one under runs/."""
    calibration_tokens: Annotated[int, Meta(ge=1, le=1_000_000)] = 8192
    seed: Natural = 0
    device: Maybe[str] = None
