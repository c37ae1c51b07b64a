"""Line up two models' calls of norms, so that a missing one does not shift the rest."""

import math

import torch
from torch import Tensor

from normlib.audit._calls import wide
from normlib.audit._compare import close
from normlib.audit._trace import Call

Pair = tuple[Call | None, Call | None]
UNPAIRED = 2.0  # two calls left single cost as much as the worst possible pair


def gap(x: Tensor, y: Tensor) -> float:
    """The relative distance, averaged over tokens so that one huge token cannot hide the rest."""
    x, y = (torch.atleast_1d(wide(t)).nan_to_num(0, 0, 0) for t in (x, y))
    size = torch.maximum(x.norm(dim=-1), y.norm(dim=-1))
    return ((x - y).norm(dim=-1) / size).nan_to_num(0).mean().item()


def input_gap(a: Call, b: Call, most: float = math.inf) -> float:
    """The gap between two inputs, from about ``most`` entries. NaN if their sizes differ."""
    x, y = a.x, b.x
    if x.numel() != y.numel():
        return math.nan
    if x.shape != y.shape or "other" in (a.placement, b.placement):
        x, y = a.in_order, b.in_order  # a port may lay out its heads in another way
    step = int(x.numel() // most) + 1
    return gap(x, y) if step == 1 else gap(x.flatten()[::step], y.flatten()[::step])


def same_gain(a: Call, b: Call, rounding: float) -> bool:
    if not (a.norm.spec and b.norm.spec):
        return a.norm.spec is b.norm.spec
    x, y = (wide(spec.gain).flatten() for spec in (a.norm.spec, b.norm.spec))
    return close(x, y, max(3e-6, rounding) * x.abs().max().item())


def align(first: list[Call], second: list[Call], rounding: float) -> list[Pair]:
    """The cheapest way to pair the calls in order, found as an edit distance is."""
    n, m = len(first), len(second)
    depths = [[c.node.depth - (c.placement == "post") for c in calls] for calls in (first, second)]

    def cost(i: int, j: int) -> float:
        a, b, apart = first[i], second[j], depths[0][i] - depths[1][j]
        # Depth may be counted from either end, in case a whole block is missing.
        elsewhere = apart not in (0, depths[0][-1] - depths[1][-1] if ends_match else 0)
        unlike = (a.x.numel() != b.x.numel()) + (not same_gain(a, b, rounding))
        return min(1, input_gap(a, b, 4096)) + elsewhere + (a.placement != b.placement) + unlike / 2

    ends_match = n and m and first[-1].placement == second[-1].placement
    reach, best = abs(n - m) + 4, {(n, m): (0.0, (n, m))}
    for i in range(n, -1, -1):
        for j in range(min(m, i + reach), max(0, i - reach) - 1, -1):
            ways = [(UNPAIRED + best[k][0], k) for k in ((i + 1, j), (i, j + 1)) if k in best]
            if (i + 1, j + 1) in best:
                ways.append((cost(i, j) + best[i + 1, j + 1][0], (i + 1, j + 1)))
            if ways:  # in a tie, a call is left single as early as possible
                best[i, j] = min(ways, key=lambda way: round(way[0], 9))
    pairs, i, j = [], 0, 0
    while (i, j) != (n, m):
        after = best[i, j][1]
        pairs.append((first[i] if after[0] > i else None, second[j] if after[1] > j else None))
        i, j = after
    return pairs
