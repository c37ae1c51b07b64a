"""One table of every norm in a model: what it computes, where it sits, and what it reads."""

import html
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from normlib.audit._calls import check_module, wide
from normlib.audit._flow import Placement
from normlib.audit._norms import PER_CHANNEL, Norm
from normlib.audit._probe import not_finite
from normlib.audit._spec import NormSpec
from normlib.audit._trace import Call, trace
from normlib.nn._checks import check_callable

_FIGURES = ("rms", "largest", "eps_share", "cosine", "gradient")
_CELL = "padding: 0.1em 0.5em; text-align: left; white-space: nowrap"


@dataclass(frozen=True)
class SurveyRow:
    """One norm. A figure describes its first call, and is None where there is none to give.

    Attributes:
        name: The module's name in the model.
        spec: Its :class:`NormSpec`, or None where it cannot be identified.
        formula: The spec's formula, or else the name of the module's class.
        placement: "pre" if a branch reads it and the stream goes round it, "post" if the stream
            goes through it, "branch-output" if its output is added to the stream, "final" if it
            closes a stack that is not post-norm, or "other", as for QK-norm.
        problems: Sentences, about any of its calls. Empty if all is well.
        rms: The RMS of its whole input.
        largest: The size of its input's largest entry.
        eps_share: eps over the sum that eps is added in, for the median token or channel.
        cosine: The mean cosine between two tokens of its input, or two positions of an image.
        gradient: The RMS of the loss's gradient with respect to its input.
    """

    name: str
    spec: NormSpec | None
    formula: str
    placement: Placement
    problems: list[str]
    rms: float | None = None
    largest: float | None = None
    eps_share: float | None = None
    cosine: float | None = None
    gradient: float | None = None


class Survey(list[SurveyRow]):
    """A list of :class:`SurveyRow` that prints as a table, with a key to formulas and problems."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Survey(found) if isinstance(index, slice) else found

    def _table(self) -> tuple[list[list[str]], list[str]]:
        formulas = _keys("F", [row.formula for row in self])
        problems = _keys("P", [problem for row in self for problem in row.problems])
        figures = [f for f in _FIGURES if any(getattr(row, f) is not None for row in self)]
        lines = [["name", "formula", "placement", *figures, "problems"]]
        for row in self:
            numbers = ["-" if (v := getattr(row, f)) is None else f"{v:.3g}" for f in figures]
            notes = " ".join(problems[problem] for problem in row.problems)
            lines.append([row.name or "''", formulas[row.formula], row.placement, *numbers, notes])
        return lines, [f"{key}: {text}" for text, key in (formulas | problems).items()]

    def __repr__(self) -> str:
        lines, key = self._table()
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        text = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        return "\n".join(text + key) if self else "found no norms"

    def _repr_html_(self) -> str:
        def wrap(tag: str, texts: list[str]) -> str:
            return "".join(f'<{tag} style="{_CELL}">{html.escape(text)}</{tag}>' for text in texts)

        (head, *lines), key = self._table()
        body = "".join(f"<tr>{wrap('td', line)}</tr>" for line in lines)
        table = f"<table><thead><tr>{wrap('th', head)}</tr></thead><tbody>{body}</tbody></table>"
        content = table + wrap("div", key) if self else repr(self)
        style = "font-size: 0.8em; overflow-x: auto; width: fit-content; max-width: 100%"
        return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{content}</div>'


def _keys(letter: str, texts: list[str]) -> dict[str, str]:
    return {text: f"{letter}{number}" for number, text in enumerate(dict.fromkeys(texts), 1)}


def survey(
    model: nn.Module, example: Any, *, loss: Callable[[Any], Tensor] | None = None
) -> Survey:
    """Describe every norm in a model, in call order, with those never called last.

    The model runs in its present mode and is left as it was, so this is safe during training.

    Args:
        example: Real input: a tensor, a tuple of arguments, or a mapping of them by name.
        loss: A function from the model's output to one number. With it, rows have a gradient.

    >>> model = nn.TransformerEncoderLayer(8, 2, norm_first=True)
    >>> [(row.name, row.placement, row.problems) for row in survey(model, torch.randn(5, 8))]
    [('norm1', 'pre', []), ('norm2', 'pre', [])]
    """
    check_module("model", model)
    if loss is not None:
        check_callable("loss", loss)
    norms, calls, _ = trace(model, example, loss)
    rows: dict[Norm, SurveyRow] = {}
    for call in calls:
        figures = _figures(call)
        row = rows.setdefault(call.norm, _row(call.norm, call.placement, figures))
        first = next(iter(rows.values()))
        row.problems.extend(p for p in _problems(call, figures, first) if p not in row.problems)
    for norm in (norm for norm in norms if norm not in rows):
        rows[norm] = _row(norm, "other", {})
        hidden = isinstance(norm.module, torch.jit.ScriptModule)
        note = "it was never called" + " from Python, and scripted calls cannot be seen" * hidden
        rows[norm].problems.append(note)
    return Survey(rows.values())


def _row(norm: Norm, placement: Placement, figures: dict[str, Any]) -> SurveyRow:
    formula = norm.spec.formula if norm.spec else f"{norm.kind}, which has no NormSpec"
    return SurveyRow(norm.name, norm.spec, formula, placement, not_finite(norm.module), **figures)


def _figures(call: Call) -> dict[str, Any]:
    x = wide(call.x)
    spec = call.norm.spec if x.dim() == call.norm.inputs[0].dim() else None  # axes go by rank
    channels = isinstance(call.norm.module, PER_CHANNEL)
    tokens = _rows(x, (1,) if channels else spec.axes if spec else (-1,))
    lengths = tokens.norm(dim=1, keepdim=True)
    units = (tokens / lengths)[lengths[:, 0] != 0]
    # The sum of all the cosines is the squared length of the sum, so no pair need be formed.
    pairs = len(units) * (len(units) - 1)
    return {
        "rms": x.square().mean().sqrt().item(),
        "largest": x.abs().max().item(),
        "eps_share": _eps_share(call.norm.module, spec, x),
        "cosine": (units.sum(0).square().sum().item() - len(units)) / pairs if pairs else None,
        "gradient": call.gradient,
    }


def _rows(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    last = tuple(range(-len(axes), 0))
    return x.movedim(axes, last).reshape(-1, math.prod(x.shape[a] for a in axes))


def _eps_share(module: Any, spec: NormSpec | None, x: Tensor) -> float | None:
    stored = getattr(module, "running_var", None) if isinstance(module, PER_CHANNEL) else None
    if spec:
        rows, eps = _rows(x, spec.axes)[:, : spec.partial], spec.eps
        v = rows.var(1, correction=spec.correction or 0) if spec.by_variance else (rows**2).mean(1)
        v = v.sqrt() if spec.eps_inside_root is False else v
    elif isinstance(module, nn.GroupNorm):
        v, eps = x.reshape(len(x) * module.num_groups, -1).var(1, correction=0), module.eps
    elif torch.is_tensor(stored) and not (module.training or nn.parameter.is_lazy(stored)):
        v, eps = wide(stored), module.eps
    else:
        return None
    return (eps / (v + eps)).median().item() if eps and len(v) else 0.0


def _problems(call: Call, figures: dict[str, Any], first: SurveyRow) -> Iterator[str]:
    """They hold no numbers, so that a problem shared by many rows is printed once."""
    if not math.isfinite(figures["largest"]):
        yield "its input holds NaN or infinity"
    elif not call.finite:
        yield "its input is finite, but its output holds NaN or infinity"
    if torch.finfo(torch.float16).max ** 0.5 < figures["largest"] < math.inf:
        widened = call.norm.spec.widened if call.norm.spec else None
        note = {
            True: ", but this norm widens first",
            False: ", and this norm does not widen",
            None: "",
        }
        yield "its input's squares would overflow float16" + note[widened]
    if (figures["eps_share"] or 0) > 0.5:
        yield "its eps swamps its input, so it hardly normalizes"
    if call.placement != "other" and (figures["cosine"] or 0) > 0.99 > 0.9 > (first.cosine or 1):
        yield "its tokens have collapsed: they all point the same way"
    if not math.isfinite(call.gradient or 0):
        yield "the gradient at its input holds NaN or infinity"
