"""A private copy of a norm, as a function on float64 tensors."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from normlib.audit._calls import wide
from normlib.audit._state import Snapshot
from normlib.nn._checks import check_callable


class NotANormError(ValueError):
    """The target is no norm, or none that a :class:`NormSpec` can express. The message says why."""


class UnusualNormError(NotANormError):
    """It does normalize, but has no :class:`NormSpec`."""


def not_finite(module: nn.Module) -> list[str]:
    """A sentence for each of a module's weights and buffers that holds NaN or infinity."""
    named = [*module.named_parameters(), *module.named_buffers()]
    named = [(name, t) for name, t in named if not (nn.parameter.is_lazy(t) or t.is_meta)]
    return [f"its {name!r} holds NaN or infinity" for name, t in named if not t.isfinite().all()]


def private_copy(target: Any, hooks: bool = True) -> Any:
    """A deep copy of a module, or of its bound method, that can be called and changed freely."""
    module, memo = getattr(target, "__self__", target), {}
    if any(map(nn.parameter.is_lazy, [*module.parameters(), *module.buffers()])):
        raise NotANormError("the module must have its weights, but it is lazy. Call it once first.")
    snapshot = Snapshot(contextlib.ExitStack())
    snapshot.add(module)
    for key, value in snapshot.objects.items():
        if isinstance(value, Tensor) and not value.is_leaf:  # as pruning leaves; deepcopy refuses
            memo[key] = value.detach().clone()
    for name, value in vars(module).items() if not hooks else ():
        if name.endswith("_hooks"):  # they would log our probes as if those were real input
            memo[id(value)] = type(value)()
    try:
        return copy.deepcopy(target, memo)
    except Exception as error:
        raise NotANormError(
            f"the module must allow a deep copy, but that raised {type(error).__name__}: {error}. "
            "Pass a lambda that calls it."
        ) from error


def as_tensor(example: Any) -> Tensor:
    """A tensor with the example's shape, dtype and device. Its values are never needed."""
    if isinstance(example, np.ndarray) and example.dtype.char in "efd":
        example = torch.from_numpy(np.zeros((), example.dtype.char)).expand(example.shape)
    if not isinstance(example, Tensor) or not example.is_floating_point():
        raise TypeError(
            "example must be a floating-point tensor or NumPy array, got "
            f"{getattr(example, 'dtype', type(example).__name__)}. Try torch.randn(2, 3, width)."
        )
    if example.numel() == 0 or example.dim() == 0 or example.is_meta:
        raise ValueError(
            f"example must have an axis and hold data, got shape {tuple(example.shape)} on "
            f"{example.device}. Pass an input that the norm really receives."
        )
    return example


class Probe:
    """Runs the target in ``dtype``, or by default in the example's but at least float32."""

    def __init__(self, target: Any, example: Any, dtype: torch.dtype | None = None) -> None:
        check_callable("the target", target)
        like = as_tensor(example)
        self.dtype, self.device = (
            dtype or torch.promote_types(like.dtype, torch.float32),
            like.device,
        )
        self.target, self.parameters, self.broken = target, {}, []
        module = getattr(target, "__self__", target)  # a bound forward has a module too
        self.numpy = isinstance(example, np.ndarray) and not isinstance(module, nn.Module)
        if isinstance(module, nn.Module):
            self.target = private_copy(target)
            module = getattr(self.target, "__self__", self.target).to(self.dtype)
            self.parameters = {
                n: p.data for n, p in module.named_parameters() if p.is_floating_point()
            }
            self.broken = not_finite(module)
            for values in self.parameters.values():  # to learn whether it is a norm otherwise
                values.nan_to_num_(1, 1, 1)

    def __call__(self, x: Tensor) -> Tensor:
        given = x.to(self.dtype).to(self.device, copy=True)
        try:
            with np.errstate(all="ignore"), torch.autocast(self.device.type, enabled=False):
                y = self.target(given.numpy() if self.numpy else given)
        except Exception as error:
            raise NotANormError(
                f"the target must run on one {self.dtype} input of shape {tuple(x.shape)}, but it "
                f"raised {type(error).__name__}: {error}. Check the example's shape, and bind any "
                "other arguments with a lambda. Pass a 16-bit module itself, so it can be widened."
            ) from error
        y = torch.from_numpy(y.astype(float)) if isinstance(y, np.ndarray) else y
        if not isinstance(y, Tensor) or y.shape != x.shape:
            got = f"shape {tuple(y.shape)}" if isinstance(y, Tensor) else f"a {type(y).__name__}"
            raise NotANormError(
                f"a norm returns one array of its input's shape, {tuple(x.shape)}, but this "
                f"returns {got}. If that holds the normalized values, pick them out with a lambda."
            )
        return wide(y)

    def halves(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """A norm flips its sign with its input's, and its bias does not: gain · x̂, and the bias."""
        plus, minus = self(x), self(-x)
        return (plus - minus) / 2, (plus + minus) / 2

    @contextlib.contextmanager
    def setting(self, values: Mapping[Any, Any]) -> Iterator[None]:
        """Give parameters other values for a while. The name None is passed over."""
        old = {name: self.parameters[name].clone() for name in values if name}
        try:
            for name in old:
                self.parameters[name].copy_(torch.as_tensor(values[name]))
            yield
        finally:
            for name, value in old.items():
                self.parameters[name].copy_(value)
