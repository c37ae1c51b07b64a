"""What the benchmark times, and the check that each passes first."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import normlib
from normlib import nn
from normlib.lab import array, plain, timing
from normlib.lab.transformer import Transformer
from normlib.nn import functional as ours

EPS = 1e-5
FIRST, AGAIN = "fused RMSNorm", "fused RMSNorm, again"


def _formula(x: Tensor, w: Tensor, b: Tensor, k: int | None = None) -> Tensor:
    wide = x.float()
    head = wide if k is None else wide[..., :k]
    return (wide * (head.square().mean(-1, keepdim=True) + EPS).rsqrt() * w).to(x.dtype)


def _norms(n: int, compiled: bool) -> dict[str, tuple[str, Callable[..., Tensor]]]:
    """Each contestant's NumPy reference, and its function of x, a gain and a bias."""
    rms, layer, part, shape = "rms_norm", "layer_norm", "partial_rms_norm", (n,)
    norms: dict[str, tuple[str, Callable[..., Tensor]]] = {
        FIRST: (rms, lambda x, w, b: ours.rms_norm(x, shape, w, EPS, fused=True)),
        AGAIN: (rms, lambda x, w, b: ours.rms_norm(x, shape, w, EPS, fused=True)),
        "fused LayerNorm": (layer, lambda x, w, b: ours.layer_norm(x, shape, w, b, fused=True)),
        "fused pRMSNorm": (
            part,
            lambda x, w, b: ours.partial_rms_norm(x, shape, w, EPS, fused=True),
        ),
        "torch LayerNorm": (layer, lambda x, w, b: F.layer_norm(x, shape, w, b)),
        "torch RMSNorm": (rms, lambda x, w, b: F.rms_norm(x, shape, w, EPS)),
        "formula RMSNorm": (rms, _formula),
        "formula pRMSNorm": (part, partial(_formula, k=-(-n // 16))),
        "unfused RMSNorm": (rms, lambda x, w, b: ours.rms_norm(x, shape, w, EPS)),
    }
    if compiled:
        torch.compiler.reset()
        norms["compiled RMSNorm"] = rms, torch.compile(_formula, dynamic=False, fullgraph=True)
    return norms


def _check(
    name: str, norm: str, call: Callable[..., Tensor], leaves: list[Tensor], dy: Tensor
) -> None:
    """Compare y, dx and the gain's gradient with float64, so that no wrong answer is timed."""
    y = call(*leaves)
    dx, dw = torch.autograd.grad(y, leaves[:2], dy)
    x, w, b = (t.detach() for t in leaves)
    options: dict[str, Any] = {"gamma": array(w), "eps": EPS}
    options.update({"beta": array(b)} if norm == "layer_norm" else {})
    # Row by row in slices, to keep float64 copies of a large input out of memory.
    error, size, true_dw = torch.zeros(2), torch.zeros(2), 0.0
    for rows in zip(*(t.split(512) for t in (x, dy, y, dx)), strict=True):
        part_x, part_dy, *got = map(array, rows)
        true_dx, part_dw, _ = getattr(normlib, f"{norm}_backward")(part_dy, part_x, **options)
        true_dw += part_dw
        for i, true in enumerate([getattr(normlib, norm)(part_x, **options), true_dx]):
            error[i] += ((got[i] - true) ** 2).sum()
            size[i] += (true**2).sum()
    errors = (error / size).tolist()
    # Torch's LayerNorm sums its gain's gradient in 16 bits on a CPU, as chapter 11 shows.
    if name != "torch LayerNorm" or x.dtype == torch.float32:
        errors.append(((array(dw) - true_dw) ** 2).sum() / (array(dw) ** 2).sum())
    limit = 1e-4 if x.dtype == torch.float32 else 2e-2
    if not all(value < limit**2 for value in errors):
        raise ValueError(
            f"{name} must be within {limit} of float64 to be timed, got relative errors of "
            f"{[float(f'{value**0.5:.2g}') for value in errors]}. Run the tests on this machine."
        )


def time_norms(
    rows: int, n: int, dtype: torch.dtype, device: torch.device, rounds: int, compiled: bool
) -> list[dict[str, Any]]:
    x, dy = torch.randn(2, rows, n, dtype=dtype, device=device)
    leaves = [
        t.clone().requires_grad_() for t in (x, *torch.randn(2, n, dtype=dtype, device=device))
    ]
    norms = _norms(n, compiled)
    for name, (norm, call) in norms.items():
        _check(name, norm, call, leaves, dy)

    def both_ways(call: Callable[..., Tensor]) -> None:
        torch.autograd.grad(call(*leaves), leaves, dy, allow_unused=True)

    with torch.no_grad():
        calls = {name: partial(call, *leaves) for name, (_, call) in norms.items()}
        forward = timing.race({**calls, "copy": leaves[0].clone}, rounds)
    both = timing.race({name: partial(both_ways, c) for name, (_, c) in norms.items()}, rounds)
    case = {"dtype": str(dtype).removeprefix("torch."), "rows": rows, "width": n}
    return [
        {
            **case,
            "name": name,
            "forward": forward[name],
            "both": both.get(name),
            "saved": timing.saved_bytes(calls[name]) if name in calls else None,
        }
        for name in forward
    ]


def time_steps(width: int, device: torch.device, rounds: int) -> list[dict[str, Any]]:
    """A training step of a two-layer Transformer on 512 tokens, with each norm in turn."""
    norms: dict[str, Callable[[int], torch.nn.Module]] = {
        FIRST: partial(nn.RMSNorm, eps=EPS, fused=True),
        AGAIN: partial(nn.RMSNorm, eps=EPS, fused=True),
        "fused LayerNorm": partial(nn.LayerNorm, fused=True),
        "torch LayerNorm": torch.nn.LayerNorm,
        "torch RMSNorm": partial(torch.nn.RMSNorm, eps=EPS),
        "formula RMSNorm": plain.RMSNorm,
        "no norm": torch.nn.Identity,
    }
    codes = torch.randint(96, (2, 16, 32), device=device)

    def stepper(norm: Callable[[int], torch.nn.Module]) -> Callable[[], None]:
        model = Transformer(2, norm=norm, width=width).to(device)
        # A rate of 0 does all the work of a step, and keeps every round's numbers the same.
        optimizer = torch.optim.Adam(model.parameters(), lr=0.0, fused=True)

        def step() -> None:
            optimizer.zero_grad()
            model.loss(*codes).backward()
            optimizer.step()

        return step

    times = timing.race({name: stepper(norm) for name, norm in norms.items()}, rounds)
    return [{"width": width, "name": name, "step": time} for name, time in times.items()]
