"""Which of a model's modules are norms, and what each is called with."""

import functools
import re
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from normlib.audit._calls import arguments, call, floats, tensors, watching
from normlib.audit._identify import identify
from normlib.audit._probe import NotANormError, UnusualNormError, private_copy
from normlib.audit._spec import NormSpec

PER_CHANNEL = (nn.modules.batchnorm._NormBase, nn.GroupNorm)
_MATRICES = (nn.Linear, nn.Embedding, nn.RNNBase, nn.RNNCellBase, nn.modules.conv._ConvNd)


@dataclass(eq=False)
class Norm:
    """A module that may be a norm, and what a run showed of it."""

    name: str
    module: nn.Module
    seen: dict[Any, Tensor] = field(default_factory=dict)  # a stand-in for each shape and dtype
    alone: bool = True  # every call had one argument
    positional: bool = True  # and gave it no name
    keeps_shape: bool = True

    @property
    def kind(self) -> str:
        return getattr(self.module, "original_name", type(self.module).__name__)  # if scripted

    @property
    def inputs(self) -> list[Tensor]:
        """Those seen, or else a guess from the parameters."""
        weights = [p for p in floats([*self.module.parameters()]) if not nn.parameter.is_lazy(p)]
        if self.seen or len({p.shape for p in weights}) != 1:
            return list(self.seen.values())
        return [weights[0].detach().new_zeros(()).expand(2, 5, *weights[0].shape)]

    @functools.cached_property
    def verdict(self) -> NormSpec | ValueError:
        x = small = [*self.inputs, torch.zeros(2, 5, 16)][0]
        if isinstance(self.module, PER_CHANNEL) and self.seen:  # a corner of the image will do
            small = x[tuple(slice(None if a < 2 else 3) for a in range(x.dim()))]
        try:
            if not self.alone:
                raise NotANormError("it is called with more than one argument")
            spec = identify(private_copy(self.module, hooks=False), small)
        except ValueError as error:
            return error
        return spec if small is x else replace(spec, sizes=tuple(x.shape[a] for a in spec.axes))

    @property
    def spec(self) -> NormSpec | None:
        return self.verdict if isinstance(self.verdict, NormSpec) and self.inputs else None

    def is_one(self) -> bool:
        """A class's name can earn a module its place in a report, but never a formula."""
        names = [self.kind, *(kind.__name__ for kind in type(self.module).__mro__)]
        named = re.search("norm(?!al(?!ization))", " ".join(names), re.IGNORECASE)
        return self.keeps_shape and (
            bool(named) or isinstance(self.verdict, NormSpec | UnusualNormError)
        )


def find_norms(model: nn.Module, example: Any) -> tuple[list[Norm], Tensor | None]:
    """The model's norms and, given an example, the first tensor in the model's output."""
    found = {m: Norm(name, m) for name, m in model.named_modules() if _is_candidate(name, m)}

    def note(module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        norm, given = found[module], [*args, *kwargs.values()]
        norm.alone &= sum(value is not None for value in given) == 1
        norm.positional &= len(args) == 1 and not kwargs
        output = forward(*args, **kwargs)
        pair = [t.unbind()[0] if t.is_nested else t for t in floats(given)[:1] + floats(output)[:1]]
        norm.keeps_shape &= len(pair) == 2 and pair[0].shape == pair[1].shape
        if pair and (x := pair[0]).numel():
            norm.seen[x.shape, x.dtype] = x.new_zeros(()).expand(x.shape)
        return output

    output = None
    if example is not None:
        with watching(found, note, model, example):
            output = next(map(torch.clone, tensors(call(model, arguments(example)))), None)
    return [norm for norm in found.values() if norm.is_one()], output


def _is_candidate(name: str, module: nn.Module) -> bool:
    """A leaf, or a module whose only weights are its own, and which is no matrix."""
    if isinstance(module, _MATRICES) or "parametrizations" in name.split("."):
        return False
    weights = dict(module.named_parameters())
    if any("." in key and not key.startswith("parametrizations.") for key in weights):
        return False
    sizes = [0 if nn.parameter.is_lazy(p) else p.numel() for p in weights.values()]
    leaf = all(isinstance(child, nn.ModuleList) and not child for child in module.children())
    return sum(sizes) <= 2**22 if weights else leaf
