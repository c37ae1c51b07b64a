"""Pair the norms of two models, and say where they differ."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from normlib.audit._align import Pair, align, gap, input_gap, same_gain
from normlib.audit._calls import arguments, check_module, floats
from normlib.audit._compare import Differences, differences
from normlib.audit._probe import not_finite, private_copy
from normlib.audit._state import undisturbed
from normlib.audit._trace import Call, trace


class ModelDifferences(Differences):
    """A sentence for each fault in the norms. Printed, it adds where the two models part.

    Attributes:
        modules: For each sentence, the names of all the modules that it is about.
        gaps: For each pair of norms, a's name, b's name and the relative gap between their inputs.
        output_gap: That gap between the outputs, or None if their shapes differ.
        parting: None if the outputs agree. Otherwise b's names for the two norms between which the
            gap grows most, with None standing for the model's input or output.
    """

    modules: dict[str, list[str]]
    gaps: list[tuple[str, str, float]]
    output_gap: float | None = None
    parting: tuple[str | None, str | None] | None = None

    def __repr__(self) -> str:
        outputs = "the outputs have different shapes"
        if self.output_gap is not None:
            outputs = f"the outputs are {self.output_gap:.1e} apart"
        if self.parting:
            start, end = self.parting
            start = "the input" if start is None else f"b's {start!r}"
            end = "the output" if end is None else f"b's {end!r}"
            outputs += f", and the models part between {start} and {end}"
        return "\n".join([*(self or [f"all {len(self.gaps)} pairs of norms agree"]), outputs])


def compare_models(a: nn.Module, b: nn.Module, example: Any) -> ModelDifferences:
    """Say how the norms of model b differ from those of model a, whatever their names.

    Norms are paired by call order, and probed at the shapes that they really receive. Both models
    are left as they were. Put them in eval mode first, or dropout will part them.

    Args:
        example: Input for both, as in :func:`survey`. Floats are cast for a b of another dtype.

    >>> a = nn.Sequential(nn.RMSNorm(8, eps=1e-6), nn.LayerNorm(8))
    >>> list(compare_models(a, a[:1], torch.randn(2, 8)))
    ["a's '1': missing from b (placement 'other')"]
    """
    check_module("a", a)
    check_module("b", b)
    first, second = trace(a, example), trace(b, _fitted(example, a, b))
    for name, run in (("a", first), ("b", second)):
        if any(isinstance(n.module, torch.jit.ScriptModule) and not n.seen for n in run.norms):
            raise TypeError(
                f"the norms must be called from Python, but {name}'s are inside a scripted or "
                "traced module. Pass the model as it was before."
            )
    held = floats([[*model.parameters()] for model in (a, b)] + [c.x for c in second.calls])
    rounding = max(torch.finfo(dtype).eps for dtype in {torch.float32, *(t.dtype for t in held)})
    pairs = align(first.calls, second.calls, rounding)

    faults: dict[str, list[Pair]] = {}
    for pair in pairs:
        for fault in _faults(*pair, first.calls, rounding):
            faults.setdefault(fault, []).append(pair)
    modules = dict(_sentence(fault, where) for fault, where in faults.items())
    found = ModelDifferences(modules)
    found.modules = modules
    found.gaps = [(x.norm.name, y.norm.name, input_gap(x, y)) for x, y in pairs if x and y]
    x, y = first.output, second.output
    if x is not None and y is not None and x.shape == y.shape:
        found.output_gap = gap(x, y)
        if found.output_gap > max(1e-4, 16 * rounding):
            found.parting = _parting(found.gaps, found.output_gap, rounding)
    return found


def _fitted(example: Any, a: nn.Module, b: nn.Module) -> Any:
    """The example, on b's device and in its dtype where those are not a's."""
    weights = (floats([p.data for p in model.parameters()]) for model in (a, b))
    old, new = (max(each, key=torch.numel, default=None) for each in weights)
    if old is None or new is None:
        return example

    def convert(t: Tensor) -> Tensor:
        t = t.to(new.dtype) if t.dtype == old.dtype else t
        return t.to(new.device) if t.device == old.device else t

    args, kwargs = arguments(example, convert)
    return args or kwargs


def _faults(a: Call | None, b: Call | None, calls: list[Call], rounding: float) -> Iterator[str]:
    if a and b:
        if len({a.placement, b.placement} - {"final", "other"}) == 2:
            yield f"b's placement is {b.placement!r} where a's is {a.placement!r}"
        if broken := not_finite(b.norm.module):
            yield from broken
        elif a.norm.spec and b.norm.spec:
            yield from _spec_faults(a, b, calls, rounding)
        else:
            yield from _replay_faults(a, b, rounding)
    elif a:
        yield f"missing from b (placement {a.placement!r})"
    elif b:
        yield f"extra, with no partner in a (placement {b.placement!r})"


def _spec_faults(a: Call, b: Call, calls: list[Call], rounding: float) -> Iterator[str]:
    assert a.norm.spec and b.norm.spec
    specs = [a.norm.spec, b.norm.spec]
    if a.x.shape != b.x.shape:  # in two layouts, only the number of entries can be compared
        specs = [replace(s, axes=(-1,), gain=s.gain.flatten()) for s in specs]
        specs = [s if s.bias is None else replace(s, bias=s.bias.flatten()) for s in specs]
    found = dict(differences(specs[0], specs[1], max(3e-6, rounding)))
    if "axes" in found:
        found.pop("gain", None), found.pop("bias", None)
    if "offset" in found:  # either it explains the gain, or the loader has made up for it
        found.pop("gain" if "gain" in found else "offset")
    if not a.x.element_size() == b.x.element_size() == 2:
        found.pop("cast", None)
    if not any(
        c.x.element_size() == 2 and not s.widened for c, s in zip((a, b), specs, strict=True)
    ):
        found.pop("widened", None)
    if "bias" in found:
        found["bias"] = "b's bias is not a's: check which weights were loaded"
    if "gain" in found:
        steps = [i - calls.index(a) for i, c in enumerate(calls) if same_gain(c, b, rounding)]
        found["gain"] = "b's gain is not a's: check which weights were loaded"
        if (specs[1].gain == 1).all():
            found["gain"] = "b's gain is still 1 and a's is not: its weights were not loaded"
        elif step := min(steps, key=abs, default=0):
            when = f"{abs(step)} {'later' if step > 0 else 'earlier'}"
            found["gain"] = f"b was loaded with the wrong weights: the gain that a uses {when}"
    yield from found.values()


def _replay_faults(a: Call, b: Call, rounding: float) -> Iterator[str]:
    """Without a formula, give a's real input to both, as it was and small enough to show eps."""

    def run(call: Call, scale: float) -> Tensor:
        def convert(t: Tensor) -> Tensor:
            t = t.float() * (scale if t is a.x else 1) if t.is_floating_point() else t
            return t.to(call.x.device)

        args, kwargs = tree_map_only(Tensor, convert, a.given)
        with undisturbed():
            return floats(private_copy(call.norm.module, hooks=False).float()(*args, **kwargs))[0]

    try:
        worst = max(gap(run(a, scale), run(b, scale)) for scale in (1, 1e-3))
    except Exception as error:
        yield f"cannot be compared: no NormSpec, and a's input raises {type(error).__name__}"
    else:
        if worst > max(1e-5, 4 * rounding):
            yield "b acts differently on a's input: compare weights, statistics, eps and groups"


def _sentence(fault: str, pairs: list[Pair]) -> tuple[str, list[str]]:
    a, b = pairs[0]
    names = list(dict.fromkeys(c.norm.name for pair in pairs if (c := pair[1] or pair[0])))
    shown = ", ".join(map(repr, names))
    if len(names) > 4:
        shown = f"{names[0]!r} and {len(names) - 1} more, up to {names[-1]!r}"
    partner = f" (a's {a.norm.name!r}{' and so on' * (len(names) > 1)})" if a and b else ""
    return f"{'b' if b else 'a'}'s {shown}{partner}: {fault}", names


def _parting(gaps: list[tuple[str, str, float]], last: float, rounding: float) -> Any:
    """Rounding makes the gap creep up, and a fault makes it jump."""
    names, jumps, level = [None, *(name for _, name, _ in gaps), None], [], rounding
    for value in [*(value for *_, value in gaps), last]:
        jumps.append(value / level if math.isfinite(value) else 0)
        level = max(level, value)
    index = jumps.index(max(jumps))
    return names[index], names[index + 1]
