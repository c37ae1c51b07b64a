"""One run of a model, as the list of its calls of norms."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from normlib.audit._calls import Arguments, arguments, call, floats, tensors, watching, wide
from normlib.audit._flow import Flow, Node, Placement, placements
from normlib.audit._norms import Norm, find_norms


@dataclass(eq=False)
class Call:
    norm: Norm
    given: Arguments
    node: Node
    finite: bool  # whether its output was
    edge: Any  # where autograd delivers its input's gradient
    placement: Placement = "other"
    gradient: float | None = None

    @property
    def x(self) -> Tensor:
        return floats(self.given)[0]

    @functools.cached_property
    def in_order(self) -> Tensor:
        return self.x.flatten().sort().values


class Trace(NamedTuple):
    norms: list[Norm]
    calls: list[Call]
    output: Tensor | None


def trace(model: nn.Module, example: Any, loss: Callable[[Any], Tensor] | None = None) -> Trace:
    """Run once to learn which modules are norms, and once more to see what they do."""
    if not tensors(example) or any(t.is_meta for t in tensors(example)):
        raise TypeError(
            f"example must be a tensor that holds data, or a tuple or mapping of the model's "
            f"arguments, got {repr(example):.60}. Pass a real batch, such as a tokenizer's output."
        )
    found, output = find_norms(model, example)
    if not found and any(isinstance(m, torch.fx.GraphModule) for m in model.modules()):
        raise TypeError(
            "the model's norms must be modules, got an exported graph, which has dissolved them. "
            "Pass the model as it was before the export."
        )
    parts = {part for n in found if n.spec for part in n.module.modules() if part is not n.module}
    norms, flow, calls = {n.module: n for n in found if n.module not in parts}, Flow(), []

    def note(module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        x = floats([args, kwargs])[0]
        source, edge = flow.source(x), x.grad_fn and torch.autograd.graph.get_gradient_edge(x)
        given = tree_map_only(Tensor, lambda t: t.detach().clone(), (args, kwargs))
        flow.inside_norms += 1
        y = floats(result := forward(*args, **kwargs))[0]
        flow.inside_norms -= 1
        if x.numel():
            node, finite = flow.write(y, [source]), bool(y.detach().isfinite().all())
            calls.append(Call(norms[module], given, node, finite, edge))
        return result

    with watching(norms, note, model, example), contextlib.ExitStack() as stack:
        if loss:
            _allow_gradients(model, stack)
        given = arguments(example, _with_gradient if loss else torch.clone)
        with flow:
            for tensor in tensors(given):
                flow.source(tensor)
            result = call(model, given)
        made = list(calls)  # checkpointing calls the norms again on the way back
        if loss:
            _fill_in_gradients(loss(result), [c for c in made if c.edge])
    for each, placement in zip(made, placements([c.node for c in made]), strict=True):
        each.placement, each.edge = placement, None
    return Trace(list(norms.values()), made, output)


def _allow_gradients(model: nn.Module, stack: contextlib.ExitStack) -> None:
    stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.enable_grad())
    for parameter in floats([p for p in model.parameters() if not p.requires_grad]):
        stack.callback(parameter.requires_grad_().requires_grad_, False)


def _with_gradient(tensor: Tensor) -> Tensor:
    # The second copy is no leaf, so the model may change it in place.
    return tensor.detach().clone().requires_grad_(tensor.is_floating_point()).clone()


def _fill_in_gradients(value: Any, calls: list[Call]) -> None:
    if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
        got = f"shape {tuple(value.shape)}" if torch.is_tensor(value) else type(value).__name__
        raise (ValueError if torch.is_tensor(value) else TypeError)(
            f"loss must return a tensor of one number that has a gradient, got {got}. Compute it "
            "from the model's output, end it with .mean(), and leave out .item() and .detach()."
        )
    # Unlike backward(), this adds nothing to any parameter's .grad.
    edges = [each.edge for each in calls]
    gradients = torch.autograd.grad(value, edges, allow_unused=True) if edges else ()
    for each, gradient in zip(calls, gradients, strict=True):
        each.gradient = 0.0 if gradient is None else wide(gradient).square().mean().sqrt().item()
