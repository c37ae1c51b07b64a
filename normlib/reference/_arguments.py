"""Turn what a caller passed into a checked `Norm`."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from normlib.reference._norm import Array, Axes, Norm
from normlib.reference._rules import check_eps, check_shape, is_integer, partial_size

Optional = ArrayLike | None
Axis = int | tuple[int, ...]


def per_example(
    x: ArrayLike, gamma: Optional, beta: Optional, eps: float, axis: Axis, *, center: bool
) -> Norm:
    x = _floats("x", x)
    axes = _axes("axis", axis, x.shape)
    gamma, beta = _parameter("gamma", gamma, 1, x, axes), _parameter("beta", beta, 0, x, axes)
    return Norm(x, gamma, beta, check_eps(eps), axes, axes, center)


def partial(
    x: ArrayLike, gamma: Optional, beta: Optional, eps: float, p: float, k: int | None
) -> Norm:
    norm = per_example(x, gamma, beta, eps, -1, center=False)
    n = norm.x.shape[-1]
    return replace(norm, read=np.arange(n) < partial_size(n, p, k))


def per_feature(
    x: ArrayLike, gamma: Optional, beta: Optional, eps: float, feature_axis: int, mask: Optional
) -> Norm:
    x = _floats("x", x)
    if x.ndim < 2:
        raise ValueError(
            f"batch norm needs an axis of examples and one of features, got shape {x.shape}. "
            "For one feature of many examples, pass x[:, None]."
        )
    if not is_integer(feature_axis):
        raise TypeError(f"feature_axis must be one integer, got {feature_axis!r}. Try -1 or 1.")
    (feature,) = _axes("feature_axis", feature_axis, x.shape)
    others = tuple(axis for axis in range(x.ndim) if axis != feature)
    gamma = _parameter("gamma", gamma, 1, x, (feature,))
    beta = _parameter("beta", beta, 0, x, (feature,))
    norm = Norm(x, gamma, beta, check_eps(eps), others, (feature,), center=True)
    if mask is None:
        return norm

    mask = np.asarray(mask)
    if mask.dtype != bool:
        raise TypeError(
            f"mask must be boolean, True for real entries, got {mask.dtype}. "
            "For ones and zeros, pass mask.astype(bool)."
        )
    want = [x.shape[axis] for axis in others]
    check_shape("mask", mask.shape, want, "that of x without its feature axis")
    mask = np.expand_dims(mask, feature)
    return replace(norm, read=mask, real=mask)


def upstream(dy: ArrayLike, norm: Norm) -> Array:
    dy = _floats("dy", dy)
    check_shape("dy", dy.shape, norm.x.shape, "that of x")
    return dy


def _floats(name: str, value: ArrayLike) -> Array:
    if np.ma.is_masked(value):
        raise TypeError(
            f"{name} must be a plain array, got one with masked entries. "
            f"Pass {name}.filled(...); batch_norm takes padding as mask=."
        )
    array = np.asarray(value)
    if array.dtype.kind in "biu":
        return array.astype(np.float64)
    if array.dtype.kind != "f":
        fix = "Pass its real and imaginary parts" if array.dtype.kind == "c" else "Convert it"
        raise TypeError(f"{name} must hold real numbers, got {array.dtype}. {fix} as floats.")
    return array


def _axes(name: str, axis: Axis, shape: tuple[int, ...]) -> Axes:
    given = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    if not all(is_integer(a) for a in given):
        raise TypeError(f"{name} must be an integer or a tuple of them, got {axis!r}. Try -1.")
    ndim = len(shape)
    if ndim == 0:
        raise ValueError("x must have at least one axis, got a scalar. Pass a vector.")
    if not all(-ndim <= a < ndim for a in given):
        raise ValueError(
            f"{name} must be from {-ndim} to {ndim - 1} for shape {shape}, got {axis}, "
            "which is out of range. The last axis is -1."
        )
    axes = tuple(sorted({int(a) % ndim for a in given}))
    if not axes or len(axes) != len(given):
        raise ValueError(f"{name} must name one or more axes, each once, got {axis}. Try -1.")
    return axes


def _parameter(name: str, value: Optional, default: int, x: Array, axes: Axes) -> Array:
    shape = [x.shape[axis] for axis in axes]
    array = np.full(shape, default, x.dtype) if value is None else _floats(name, value)
    check_shape(name, array.shape, shape, f"one value for each feature along axes {axes} of x")
    return array.reshape([size if axis in axes else 1 for axis, size in enumerate(x.shape)])
