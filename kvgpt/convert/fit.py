"""Find the shared keys and values that cost the least, from a little calibration text.

Averaging fails because each head has its own coordinates. But a head can apply any fixed map to
the shared key for free, folded into its queries, and any map to the shared value, folded into
its output weights. So the task is low-rank approximation: the best head-sized summary of a
group's stacked keys (or values), with errors weighted by how much they move the loss.
"""

from dataclasses import dataclass
from functools import cache
from itertools import combinations

import torch
import torch.nn.functional as F
from torch import Tensor

from kvgpt.convert.heads import Heads
from kvgpt.model import GPT, GPTConfig

DAMPING = 1e-3  # keeps directions that the calibration text happened not to use


@dataclass(frozen=True)
class Seen:
    """One layer's keys or values on the calibration text, and the loss's gradient for each."""

    x: Tensor  # (tokens, KV, D)
    grad: Tensor


def observe(model: GPT, text: Tensor) -> list[tuple[Seen, Seen]]:
    c, outputs, seen = model.config, [], []
    hooks = [
        module.register_forward_hook(lambda _, __, out: outputs.append(out.requires_grad_()))
        for name, module in model.named_modules()
        if name.endswith("attn.qkv")
    ]
    for rows in text.split(max(1, 512 // text.shape[1])):
        with torch.enable_grad():
            logits = model(rows[:, :-1]).flatten(0, 1)
            loss = F.cross_entropy(logits, rows[:, 1:].flatten(), reduction="sum")
        both = [*outputs, *torch.autograd.grad(loss, outputs)]
        seen.append(
            torch.stack([x.detach().flatten(0, 1)[:, c.n_head * c.head_dim :] for x in both])
        )
        outputs.clear()
    for hook in hooks:
        hook.remove()
    xs, grads = torch.cat(seen, dim=1).unflatten(-1, (2, c.n_kv_head, c.head_dim)).chunk(2)
    return [
        (Seen(x[:, 0], g[:, 0]), Seen(x[:, 1], g[:, 1])) for x, g in zip(xs, grads, strict=True)
    ]


def _pairs(x: Tensor, dim: int) -> Tensor:
    """RoPE turns numbers i and i + D/2 together, which makes them one complex number."""
    return torch.complex(*x.chunk(2, dim))


class Problem:
    """The weighted approximation of one layer's keys, or of its values.

    A map on rotated keys must commute with the rotation, which leaves one complex factor for
    each pair. That is the same problem D/2 times over, with heads of size 1. So shapes below
    lead with an axis of independent problems: 1 of size D, or D/2 of size 1.

    Sums over the text run on its device. The small matrices that they leave are factorised on the
    host: a GPU would wait after each one, and most GPUs are slow in float64.
    """

    def __init__(self, seen: Seen, rotary: bool, centred: bool) -> None:
        x, grad = seen.x.double(), seen.grad.double()
        weight = grad.square().sum((1, 2)).sqrt()[:, None, None] + 1e-30  # tokens that matter more
        weight = weight / weight.sum()
        self.mean = (weight * x).sum(0) * centred  # (KV, D)
        x, self.rotary = (x - self.mean) * weight.sqrt(), rotary
        x, grad = (
            _pairs(y, -1).permute(2, 1, 0)[..., None] if rotary else y.transpose(0, 1)[None]
            for y in (x, grad)
        )
        values, vectors = torch.linalg.eigh((grad.mT @ grad.conj()).cpu())  # (problems, KV, d, d)
        values = values.clamp(min=0) + DAMPING * values.mean() + 1e-30
        self.root = vectors * values.sqrt()[..., None, :] @ vectors.mH
        weighted = (self.root.to(x.device) @ x.mT).flatten(1, 2)
        self.size, self.device = x.shape[-1], x.device
        self.covariance: Tensor = (weighted @ weighted.mH).cpu()  # (problems, KV * d, KV * d)

    def _of(self, group: tuple[int, ...]) -> Tensor:
        at = [head * self.size + i for head in group for i in range(self.size)]
        return self.covariance[:, at][:, :, at]

    def cost(self, group: tuple[int, ...]) -> float:
        """What is lost if these heads share one: all but the largest eigenvalues."""
        return float(torch.linalg.eigvalsh(self._of(group))[:, : -self.size].sum())

    def solve(self, group: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """Real (heads, D, D) maps: shared = sum of down[h] x[h], and x[h] is near up[h] shared."""
        top = torch.linalg.eigh(self._of(group))[1][..., -self.size :].unflatten(
            1, (len(group), -1)
        )
        root = self.root[:, list(group)]
        down, up = top.mH @ root, torch.linalg.solve(root, top)
        # Any basis would do. One that keeps the numbers at their usual size is kind to 16 bits
        # and to further training.
        values, vectors = torch.linalg.eigh((up.mH @ up).mean(1, keepdim=True))
        basis = vectors * values.sqrt()[..., None, :] @ vectors.mH
        return self._real(basis @ down), self._real(up @ torch.linalg.inv(basis))

    def _real(self, maps: Tensor) -> Tensor:
        maps = maps.to(self.device)
        if not self.rotary:
            return maps[0]
        a, b = (torch.diag_embed(part[..., 0, 0].T) for part in (maps.real, maps.imag))
        return torch.cat([torch.cat([a, -b], dim=2), torch.cat([b, a], dim=2)], dim=1)


def choose_groups(problems: list[Problem], heads: int, count: int) -> list[tuple[int, ...]]:
    """Start from neighbours, and swap heads between groups while that lowers the cost."""
    size = heads // count
    groups = [tuple(range(start, start + size)) for start in range(0, heads, size)]
    pair = cache(lambda *two: sum(problem.cost(two) for problem in problems))

    def cost(group: tuple[int, ...]) -> float:  # by pairs: the exact cost is slow for big groups
        return float(sum(pair(*two) for two in combinations(sorted(group), 2)))

    improved = count > 1
    while improved:
        improved = False
        for (a, i), (b, j) in combinations([(g, i) for g in range(count) for i in range(size)], 2):
            left, right = list(groups[a]), list(groups[b])
            left[i], right[j] = right[j], left[i]
            before = cost(groups[a]) + cost(groups[b])
            if a != b and cost(tuple(left)) + cost(tuple(right)) < before - 1e-6 * abs(before):
                groups[a], groups[b], improved = tuple(left), tuple(right), True
    return groups


def fitted(heads: Heads, keys: Seen, values: Seen, config: GPTConfig) -> Heads:
    rotary, (KV, _, D, _) = config.positions == "rope", heads.q.shape
    # Softmax ignores a constant added to every key, unless RoPE turns it. A constant in the
    # values can move to the output's bias, if there is one.
    key_problem = Problem(keys, rotary, centred=not rotary and config.bias != "none")
    value_problem = Problem(values, rotary=False, centred=config.bias == "all")
    groups = choose_groups(
        [value_problem] + [key_problem] * (not config.qk_norm), KV, config.n_kv_head
    )
    q, k, v, out = heads.q.clone(), heads.k.clone(), heads.v.clone(), heads.out.clone()
    k[..., -1] -= key_problem.mean * (not config.qk_norm)
    v[..., -1] -= value_problem.mean
    out_bias = heads.out_bias + torch.einsum("kd,kgdc->c", value_problem.mean, out)
    shared_k, shared_v = [], []
    for group in groups:
        at = list(group)
        if config.qk_norm:
            # No map on the queries survives their norm. So they stay, and the shared key is the
            # mean direction of the group's, by how much each matters.
            size = keys.x[:, at].double().square().mean((0, 2)).sqrt()
            share = keys.grad[:, at].double().square().sum((0, 2)) * size**2 + 1e-30
            down = (share / share.sum() * size.mean() / size)[:, None, None] * torch.eye(D).to(k)
        else:
            down, up = key_problem.solve(group)
            q[at] = up.mT[:, None] @ q[at]
        shared_k.append((down @ k[at]).sum(0))
        down, up = value_problem.solve(group)
        out[at] = up.mT[:, None] @ out[at]
        shared_v.append((down @ v[at]).sum(0))
    order = [head for group in groups for head in group]  # a group's queries become neighbours
    return Heads(q[order], torch.stack(shared_k), torch.stack(shared_v), out[order], out_bias)
