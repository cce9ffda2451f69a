"""`kvgpt look`: what each head attends to, by the KV head that it shares, and what is held."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvgpt import model as model_py
from kvgpt.cache.describe import attention_kind, borrowing, caching
from kvgpt.common.console import table
from kvgpt.common.display import displayed
from kvgpt.common.errors import UserError
from kvgpt.common.plots import page
from kvgpt.common.tidy import leaving_no_trace
from kvgpt.decoding.context import context_limit
from kvgpt.decoding.session import Session
from kvgpt.generate import decode_step
from kvgpt.model import GPT, Attention, Rotary, keepers
from kvgpt.options import Generating, Looking, Shrinking, build
from kvgpt.tokens.tokenizer import Tokenizer

MOST_TOKENS, MOST_PANELS = 512, 128
LABELLED = 40  # up to this many tokens, each is named on the axes
PER_ROW = 6  # panels
HELD, DROPPED = torch.tensor([0.2, 0.65, 0.3]), torch.tensor([0.85, 0.85, 0.85])  # colours


class View(NamedTuple):
    """One KV head of one layer; or a layer that has no weights, as if it had one head."""

    layer: int
    name: str
    heads: dict[str, Tensor]  # (T, T) each
    held: Tensor | None  # (T,)


def _run(model: GPT, tokens: Tensor) -> tuple[dict[Attention, Tensor], dict[Attention, Tensor]]:
    """Each attention's input, and the weights, (H, T, S), of those that have some."""
    inputs, weights, taken = {}, {}, [0]

    def after(attn: Any, args: Any, output: Any) -> None:
        inputs[attn], made = args[0], (model_py.wanted_weights or [])[taken[0] :]
        taken[0] += len(made)
        if square := [x[0] for x in made if x.shape[2:] == (tokens.shape[1],) * 2]:
            weights[attn] = torch.cat(square).float().cpu()

    hooks = [attn.register_forward_hook(after) for attn in model.attentions()]
    try:
        model.attention_weights(tokens)
    finally:
        for hook in hooks:
            hook.remove()
    return inputs, weights


def _influence(attn: Attention, x: Tensor) -> Tensor:
    """(T, T): how much each token's output moves when one token's input is zeroed."""
    T = x.shape[1]
    pos = torch.arange(T, device=x.device)[None]

    def outputs(inputs: Tensor) -> Tensor:
        y: Tensor = attn(inputs, pos, Rotary(attn.config, pos), None)
        return y.float()

    whole, others = outputs(x), 1 - torch.eye(T, dtype=x.dtype, device=x.device)
    moved = [(outputs(x * keep[..., None]) - whole).norm(dim=-1) for keep in others.split(16)]
    change = torch.cat(moved).T.tril().cpu()
    return change / change.sum(dim=-1, keepdim=True).clamp(min=1e-30)


def _held(
    model: GPT, tokenizer: Tokenizer, ids: list[int], options: Looking
) -> dict[Attention, Tensor]:
    """For each layer with a cache, (KV, T): what each head holds once the prompt is read."""
    T, held, evictor = len(ids), {}, None
    if options.evicts:
        cutting = Generating(max_new_tokens=1, **options.only(Shrinking))
        session = Session(model, tokenizer, cutting, 1, T + 1, decode_step)
        session.cached, evictor = [[]], session.evictor
        session.prefill([ids])
    for layer, attn in enumerate(caching(model)):
        if evictor:
            positions = evictor.holding(0, T).positions(layer).cpu()
        elif 0 < attn.window < T:
            positions = attn.occupant(torch.arange(attn.window), torch.tensor([[T - 1]]))
        else:
            positions = torch.arange(T)[None]
        marks = torch.zeros(len(positions), T + 1, dtype=torch.bool).scatter_(
            1, positions + 1, True
        )
        held[attn] = marks[:, 1:].expand(next(iter(attn.streams.values())).heads, -1)
    return held


def _views(
    model: GPT, ids: list[int], held: dict[Attention, Tensor], layers: list[int]
) -> list[View]:
    inputs, weights = _run(model, torch.tensor([ids], device=model.embed.weight.device))
    views, lent = [], None
    for layer, block in enumerate(model.blocks):
        own = [attn for attn in keepers(block) if isinstance(attn, Attention)]
        for attn in own:
            lent = held.get(attn, lent)
            if layer not in layers or attn not in weights:
                continue
            kept = held.get(attn, lent if attn in borrowing(model) else None)
            groups = weights[attn].chunk(model.config.n_kv_head if kept is None else len(kept))
            for number, group in enumerate(groups):
                heads = {f"head {number * len(groups[0]) + i}": x for i, x in enumerate(group)}
                name = f"KV head {number}" + (" of an earlier layer" if attn not in held else "")
                views.append(View(layer, name, heads, None if kept is None else kept[number]))
        if layer in layers and not any(attn in weights for attn in own):
            heads = {"each token's influence": _influence(own[0], inputs[own[0]])}
            views.append(View(layer, "no attention weights", heads, None))
    return views


def _draw(views: list[View], labels: list[str], title: str, path: Path) -> None:
    T, widest = len(labels), max(len(view.heads) for view in views)
    columns = max(1, min(len(views), PER_ROW // widest))  # KV heads side by side
    across = min(widest, 8)
    lines, rows = -(-widest // across), -(-len(views) // columns)
    side = 3.2 if T <= LABELLED or columns * across < 3 else 2.3
    size = max(7.0, side * columns * across), (side + 0.7) * rows * lines + 0.7
    with page(path, title, size) as sheet:
        boxes = sheet.subfigures(rows, columns, squeeze=False, wspace=0.02, hspace=0.02).flat
        for box, view in zip(boxes, views, strict=False):
            count = "" if view.held is None else f": holds {int(view.held.sum())} of {T} tokens"
            box.suptitle(f"layer {view.layer}, {view.name}{count}", fontweight="bold", fontsize=10)
            box.set_facecolor("#f1f3f5")
            grid = list(box.subplots(lines, across, squeeze=False).flat)
            for axes in grid[len(view.heads) :]:
                axes.remove()
            for axes, (name, weights) in zip(grid, view.heads.items(), strict=False):
                # The square root lets small weights show beside a sink's large one.
                shade = weights.sqrt().numpy()
                axes.imshow(shade, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
                if view.held is not None:
                    strip = max(1.0, T / 20)
                    place = (-0.5, T - 0.5, T - 0.5 + strip, T - 0.5)
                    colours = torch.where(view.held[None, :, None], HELD, DROPPED)
                    axes.imshow(colours.numpy(), extent=place, interpolation="nearest")
                    axes.set(ylim=(place[2], -0.5))
                axes.set_title(name, fontsize=9)
                axes.grid(False)
                axes.tick_params(labelsize=6 if T <= LABELLED else 8, length=1)
                if T <= LABELLED:
                    axes.set_xticks(range(T), labels, rotation=90)
                    axes.set_yticks(range(T), labels)
        legend = (
            "Each row is a query, and darker is more weight. Under the keys, green is held now."
        )
        sheet.supxlabel(legend, fontsize=9)


def show(result: dict[str, Any]) -> str:
    def strongest(head: dict[str, Any]) -> str:
        last = head["last_token_weights"]
        at = max(range(len(last)), key=last.__getitem__)
        return f"{last[at]:.0%} on token {at}, {result['tokens'][at]!r}"

    rows = [
        [
            view["layer"],
            view["name"],
            "" if view["held"] is None else f"{len(view['held'])} of {len(result['tokens'])}",
            head["name"],
            strongest(head),
        ]
        for view in result["groups"]
        for head in view["heads"]
    ]
    return table(["layer", "reads", "held", "", "from the last token"], rows)


@displayed(lambda result: f"{len(result['tokens'])} tokens; {result['attention']}")
@torch.inference_mode()
def look(model: GPT, tokenizer: Tokenizer, /, prompt: str, **settings: Any) -> dict[str, Any]:
    """What `kvgpt look --json` prints. `settings` are its flags, such as layers=[0] or keep=0.5."""
    options = build(Looking, settings)
    ids = tokenizer.encode_prompt(prompt, options.special_tokens)
    if len(ids) > (most := min(MOST_TOKENS, context_limit(model, None))):
        raise UserError(f"the prompt has {len(ids):,} tokens, and up to {most} can be drawn")
    layers, config = options.layers or [model.config.n_layer // 2], model.config
    if max(layers) >= config.n_layer:
        raise UserError(f"--layers counts from 0, and this model has {config.n_layer}")
    if len(set(layers)) * config.n_head > MOST_PANELS:
        raise UserError(f"that is over {MOST_PANELS} heads: name fewer --layers")
    with leaving_no_trace(model):
        views = _views(model, ids, _held(model, tokenizer, ids, options), layers)
    tokens = [tokenizer.special_tokens.get(i) or tokenizer.decode_midway([i]) for i in ids]
    labels = [ascii(token)[1:-1][:14] for token in tokens]  # a font may lack any other letter
    _draw(views, labels, attention_kind(model), Path(options.plot))
    groups = [
        {
            "layer": view.layer,
            "name": view.name,
            "held": None if view.held is None else view.held.nonzero().flatten().tolist(),
            "heads": [
                {"name": x, "last_token_weights": w[-1].tolist()} for x, w in view.heads.items()
            ],
        }
        for view in views
    ]
    result = {"attention": attention_kind(model), "tokens": tokens, "groups": groups}
    return result | {"plot": options.plot}
