"""Settle what a training run starts from, and refuse what cannot work before any time is spent."""

from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

import torch
from torch import Tensor

from kvgpt.common.console import note, quiet
from kvgpt.common.device import HOST, choose_dtype, free_memory, require_memory
from kvgpt.common.errors import UserError
from kvgpt.data.corpus import Split, prepare
from kvgpt.data.sources import STDIN, is_remote, require_effect
from kvgpt.data.vocabulary import choose_tokenizer
from kvgpt.load import changed_config, load, run_folder
from kvgpt.model import GPT, GPTConfig
from kvgpt.options import Data, TrainOptions, build
from kvgpt.storage import checkpoint
from kvgpt.storage.hub import MANIFEST, locate, new_run_path
from kvgpt.storage.manifest import Manifest, Training, read_manifest
from kvgpt.storage.weights import assemble, count_parameters, skeleton
from kvgpt.tokens.tokenizer import Tokenizer
from kvgpt.training.memory import TrainingMemory
from kvgpt.variants.registry import make_config

FRESH_LR = 0.02, 0.02  # Muon, AdamW
FRESH_ADAMW_LR = 3e-3  # when it trains the matrices too
PRETRAINED_LR = 1e-3, 1e-4  # AdamW at 3e-4 made SmolLM2 forget half of the facts that it knew
UPTRAINING_SHARE = 0.25  # of the learning rates that one of our own runs was trained with
LONGEST_CHAT = 2048  # tokens that are trained on, unless --context says otherwise
CPU_CHAT_TOKENS = 2048  # in one pass
FEWEST_CHAT_STEPS = 40
# Changing one of these would make a resumed run a different experiment.
FIXED_ON_RESUME = [
    "batch_size", "muon_lr", "adam_lr", "weight_decay", "warmup", "decay", "seed", "tokenizer",
    "init", "teacher", "val_tokens", "optimizer",
]  # fmt: skip


@dataclass(frozen=True)
class Plan:
    options: TrainOptions  # with the defaults that depend on --init filled in
    config: GPTConfig
    tokenizer: Tokenizer
    context: int  # of a training sequence; a pretrained model's own may be far longer
    weights: dict[str, Tensor] | None = None
    optimizer: dict[str, Tensor] | None = None
    saved: Manifest | None = None
    chats: bool = False


def choose_folder(options: TrainOptions) -> Path:
    if options.out:
        return Path(options.out)
    if options.resume:
        raise UserError("--resume needs --out, the folder of the run to continue")
    return new_run_path()


def training_record(model: str | None) -> Training:
    """How one of our runs was trained. Empty for other models."""
    run = run_folder(locate(model))
    return read_manifest(run).training if run else {}


def make_plan(options: TrainOptions, folder: Path) -> Plan:
    if (folder / MANIFEST).exists():
        return _resumed(options, folder)
    if options.init:
        return _from_model(options)
    if options.budget:
        raise UserError("--budget is a share of another run's tokens: name that run with --init")
    require_effect(options)
    tokenizer = choose_tokenizer(options.tokenizer, options)
    config = fresh_config(options, tokenizer)
    options = _with_optimizer(options, "muon")
    rates = FRESH_LR if options.optimizer == "muon" else (0.0, FRESH_ADAMW_LR)
    return Plan(_with_rates(options, *rates), config, tokenizer, config.context)


def fresh_config(options: TrainOptions, tokenizer: Tokenizer) -> GPTConfig:
    for key in options.shape().keys() & vars(options).keys() - {f.name for f in fields(GPTConfig)}:
        raise UserError(f"{key} is not part of the model: give it as a flag, or above [model]")
    unit = 64 if tokenizer.vocab_size > 4096 else 8  # round sizes multiply faster
    config = make_config({"vocab_size": -(-tokenizer.vocab_size // unit) * unit} | options.shape())
    if config.vocab_size < tokenizer.vocab_size:
        raise UserError(f"vocab_size must be at least the tokenizer's {tokenizer.vocab_size}")
    return config


def _with_rates(options: TrainOptions, muon: float, adam: float) -> TrainOptions:
    muon = muon if options.muon_lr is None else options.muon_lr
    return replace(
        options, muon_lr=muon, adam_lr=adam if options.adam_lr is None else options.adam_lr
    )


def _with_optimizer(options: TrainOptions, usual: str | None) -> TrainOptions:
    """A rate for Muon asks for Muon."""
    usual = "muon" if options.muon_lr is not None else usual
    return replace(options, optimizer=options.optimizer or usual or "muon")  # type: ignore[arg-type]


def _with_data_of(source: TrainOptions, options: TrainOptions) -> TrainOptions:
    """With no --data, the source's is read again, as it was unless `options` say otherwise."""
    given = {key: x for key, x in options.only(Data).items() if x != getattr(Data(), key)}
    return options if options.data else replace(options, **source.only(Data) | given)


def _require_same_files(source: TrainOptions, checksum: int | None, tokenizer: Tokenizer) -> None:
    """A relative name may mean another file from this folder. Only the content can tell."""
    local = (item for item in source.data if not is_remote(item))
    if relative := [item for item in local if not Path(item).expanduser().is_absolute()]:
        with quiet():
            same = STDIN not in relative and prepare(source, tokenizer).checksum == checksum
        if not same:
            raise UserError(
                f"{' '.join(relative)} in {Path.cwd()} is not known to be the text that the run "
                "was trained on: name the text with --data"
            )


def _from_model(options: TrainOptions) -> Plan:
    model, tokenizer = load(options.init, "cpu", "float32", options.allow_edited)
    flags = replace(options, architecture={}).shape()  # a config file's shape gives way
    context = min(options.shape().get("context", 256), model.config.context)
    flags.pop("context", None)
    flags["dropout"] = options.shape().get("dropout", model.config.dropout)
    config = changed_config(model, flags)
    record, rates, given = training_record(options.init), PRETRAINED_LR, options
    if "options" not in record:  # on so few tokens, Muon would take most of each step
        options = _with_optimizer(options, "adamw")
    else:
        source = _with_rates(build(TrainOptions, record["options"]), *FRESH_LR)
        options = _with_optimizer(options, source.optimizer)
        share = 1 if source.init else UPTRAINING_SHARE
        rates = share * (source.muon_lr or 0), share * (source.adam_lr or 0)
        if options.optimizer != (source.optimizer or "muon"):  # its rates were for the other one
            rates = PRETRAINED_LR
        options = _with_data_of(source, options)
        if not given.data:
            _require_same_files(source, record.get("checksum"), tokenizer)
    require_effect(given, options)
    if options.tokenizer != TrainOptions.tokenizer or options.shape().get("context", 0) > context:
        note(f"--init fixes the tokenizer, and a context of at most {model.config.context:,}")
    if options.budget:
        if "tokens" not in record:
            raise UserError(f"nothing records how long {options.init} trained: give --steps")
        steps = round(options.budget * record["tokens"] / (options.batch_size * context))
        options = replace(options, steps=max(1, steps))
    return Plan(_with_rates(options, *rates), config, tokenizer, context, model.state_dict())


def _resumed(options: TrainOptions, folder: Path) -> Plan:
    saved = read_manifest(folder)
    if {"options", "context", "checksum", "result"} - saved.training.keys():
        raise UserError(f"{folder} is a model and not a run in progress: pass it as --init")
    # Formats 1 and 2 have neither of these settings.
    earlier = {"optimizer": "muon", "special_tokens": False}
    before = build(TrainOptions, earlier | saved.training["options"])
    unsaid = ("optimizer", "special_tokens", *(() if options.init else ("context",)))
    inherited = {key: vars(before)[key] for key in unsaid if vars(options)[key] is None}
    options = replace(options, **inherited)
    model = checkpoint.read_model(folder, True, options.allow_edited)
    tokenizer = checkpoint.read_tokenizer(folder)
    options = _with_rates(options, before.muon_lr or 0.0, before.adam_lr or 0.0)
    extended = options.steps and (not options.budget or options.steps > (before.steps or 0))
    options = replace(options, steps=options.steps if extended else before.steps)
    if options.init:
        options = _with_data_of(before, options)
    if options.budget != before.budget and options.budget:
        steps = round((before.steps or 0) * options.budget / (before.budget or 1))
        options = replace(options, steps=max(1, steps))
    now, then = ({key: getattr(o, key) for key in FIXED_ON_RESUME} for o in (options, before))
    if not options.init:
        now, then = now | asdict(fresh_config(options, tokenizer)), then | asdict(model.config)
    else:
        now["shape"], then["shape"] = options.shape(), before.shape()
    if changes := [
        f"{key} was {then[key]}, not {now[key]}" for key in now if now[key] != then[key]
    ]:
        raise UserError(f"{folder} was trained with other settings ({'; '.join(changes)})")
    state = checkpoint.read_optimizer(folder)
    context = saved.training["context"]
    return Plan(options, model.config, tokenizer, context, model.state_dict(), state, saved)


def for_chats(plan: Plan, chats: Split) -> Plan:
    """The model gets a template if it has none, and a context that holds the chats if it may."""
    from kvgpt.tokens.chat import with_a_template

    options, config, context = plan.options, plan.config, plan.context
    if options.compile:
        raise UserError("chats differ in length, so their steps are not compiled: drop --compile")
    if options.budget:
        raise UserError("--budget counts the tokens of text: for chats, give --steps")
    if not plan.tokenizer.chat_template:
        note("this model has no chat template, so it gets a simple one")
    longest = int(chats.lengths.max()) - 1
    if not plan.saved:
        if options.init and "context" not in options.shape():
            context = min(LONGEST_CHAT, config.context)
        elif not options.init and not (options.config or options.context or options.set):
            context = max(context, min(LONGEST_CHAT, 2 * longest))  # --chat keeps half free
            options, config = replace(options, context=context), replace(config, context=context)
        context = min(context, longest)
    tokenizer = with_a_template(plan.tokenizer)
    return replace(
        plan, options=options, config=config, tokenizer=tokenizer, context=context, chats=True
    )


def check_data(plan: Plan, train: Split, val: Split, checksum: int) -> None:
    if not plan.chats and min(len(train), len(val)) <= plan.context:
        raise UserError(
            f"too little text: {len(train):,} tokens to train on and {len(val):,} to validate, and "
            f"each needs more than the context of {plan.context}. Add text, or lower --context"
        )
    if plan.saved and plan.saved.training["checksum"] != checksum:
        raise UserError(
            "the data is not what this run was trained on. To go on with other text, start a new "
            "run with --init"
        )


def count_steps(plan: Plan, train: Split) -> int:
    """Many more than two passes over a small text would only teach a model to recite it."""
    two_passes = 2 * len(train) // (plan.options.batch_size * plan.context)
    if plan.chats:  # but a few chats are there to be learned by heart
        two_passes = max(FEWEST_CHAT_STEPS, 2 * len(train.starts) // plan.options.batch_size)
    done = plan.saved.latest.step if plan.saved else 1
    return max(done, plan.options.steps or min(1000, two_passes))


def training_dtype(plan: Plan, device: torch.device) -> torch.dtype:
    """Of the products. A narrow model on a CPU would spend what 16 bits save on converting."""
    narrow = device.type == "cpu" and plan.config.n_embd < 256
    return choose_dtype(
        plan.options.dtype or ("float32" if narrow else None), device, training=True
    )


def plan_memory(
    plan: Plan, rows: int, val_tokens: int, dtype: torch.dtype, device: torch.device
) -> TrainingMemory:
    """What training will take, once it is clear that it fits. `rows` is this process's share."""
    options, model = plan.options, skeleton(plan.config)
    windows = any(attn.window for attn in model.attentions())
    micro_batch = options.micro_batch
    if plan.chats and device.type == "cpu":  # a few long chats would otherwise fill the memory
        micro_batch = micro_batch or max(1, CPU_CHAT_TOKENS // plan.context)
    memory = TrainingMemory(
        model=model,
        context=plan.context,
        dtype=dtype,
        device=device,
        val_tokens=min(val_tokens, options.val_tokens),
        builds_masks=device.type != "cuda" or windows or options.compile is False,
        free=free_memory(device),
        asked_micro_batch=micro_batch,
        muon=options.optimizer != "adamw",
    )
    compiled = bool(options.compile)
    needed = memory.peak(memory.micro_batch(rows, compiled), compiled)
    remedy = "lower --micro-batch or --context, or shrink the model"
    require_memory(needed, device, "training", remedy)
    batch = 64 * options.batch_size * plan.context  # its tokens, and where to find them
    require_memory(batch, HOST, "one batch", "lower --batch-size")
    return memory


def new_model(plan: Plan, device: torch.device) -> GPT:
    """The model at its starting weights."""
    torch.default_generator.manual_seed(plan.options.seed)
    if device.type != "cpu":
        getattr(torch, device.type).manual_seed(plan.options.seed)
    if not plan.weights:  # made on the host, so that a seed gives one model on every device
        needed = 4 * count_parameters(skeleton(plan.config))
        require_memory(needed, HOST, "building the model", "shrink it")
        return GPT(plan.config).to(device)
    weights = {name: plan.weights.pop(name).to(device, copy=True) for name in list(plan.weights)}
    return assemble(plan.config, weights, "the starting model").to(device).train()


def load_teacher(plan: Plan, device: torch.device) -> GPT | None:
    if not plan.options.teacher:
        return None
    teacher, tokenizer = load(
        plan.options.teacher, str(device), "float32", plan.options.allow_edited
    )
    same_size = teacher.config.vocab_size == plan.config.vocab_size
    same = same_size and tokenizer.has_the_ids_of(plan.tokenizer)
    if not same or teacher.config.context < plan.context:
        raise UserError("--teacher must have the student's tokenizer, and at least its context")
    return teacher
