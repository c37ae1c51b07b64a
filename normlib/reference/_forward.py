"""The four norms in NumPy."""

from numpy.typing import ArrayLike

from normlib.reference._arguments import partial, per_example, per_feature
from normlib.reference._core import forward
from normlib.reference._norm import Array


def layer_norm(
    x: ArrayLike,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    axis: int | tuple[int, ...] = -1,
) -> Array:
    r"""Centre and scale each example by its own features (Ba, Kiros and Hinton, 2016).

    .. math:: y = \gamma \, \frac{x - \mu}{\sqrt{\sigma^2 + \epsilon}} + \beta

    The variance :math:`\sigma^2` divides by n, not by n - 1.

    Args:
        x: Real numbers. A floating dtype is kept; integers give float64.
        gamma: The gain, with exactly the sizes of the normalized axes, in the order that
            they have in ``x``. Ones if omitted.
        beta: The bias, shaped like the gain. Zeros if omitted.
        eps: Added inside the root; at least 0.
        axis: The axis, or axes, whose entries share their statistics.

    >>> layer_norm([1, 2, 3, 4]).round(3)
    array([-1.342, -0.447,  0.447,  1.342])
    """
    return forward(per_example(x, gamma, beta, eps, axis, center=True))


def rms_norm(
    x: ArrayLike,
    gamma: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    beta: ArrayLike | None = None,
    axis: int | tuple[int, ...] = -1,
) -> Array:
    r"""Scale each example by its root mean square (Zhang and Sennrich, 2019).

    .. math:: y = \gamma \, \frac{x}{\sqrt{\frac{1}{n} \sum_i x_i^2 + \epsilon}} + \beta

    The arguments mean what they do in :func:`layer_norm`.

    >>> rms_norm([1, 2, 3, 4]).round(3)
    array([0.365, 0.73 , 1.095, 1.461])
    """
    return forward(per_example(x, gamma, beta, eps, axis, center=False))


def partial_rms_norm(
    x: ArrayLike,
    gamma: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    p: float = 0.0625,
    k: int | None = None,
    beta: ArrayLike | None = None,
) -> Array:
    r"""Scale the last axis by the RMS of its first k entries (Zhang and Sennrich, 2019).

    .. math:: y = \gamma \, \frac{x}{\sqrt{\frac{1}{k} \sum_{i \le k} x_i^2 + \epsilon}} + \beta

    The other arguments mean what they do in :func:`layer_norm`.

    Args:
        p: The fraction of the n entries to read, in (0, 1]. Then k = ⌈n·p⌉, where a product
            within 1e-9 of a whole number counts as that number.
        k: The number of entries to read. If given, it replaces ``p``.

    >>> partial_rms_norm([2, -2, 6, 10], p=0.5).round(3)
    array([ 1., -1.,  3.,  5.])
    """
    return forward(partial(x, gamma, beta, eps, p, k))


def batch_norm(
    x: ArrayLike,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    feature_axis: int = -1,
    mask: ArrayLike | None = None,
) -> Array:
    """Centre and scale each feature across the batch (Ioffe and Szegedy, 2015).

    This is :func:`layer_norm`'s formula over every axis but one, with one gain and bias for
    each feature. It keeps no running statistics, and a batch of one gives the bias.

    Args:
        feature_axis: The one axis that the statistics do not run over.
        mask: Booleans shaped like ``x`` without its feature axis, True for real entries.
            The others stay out of the statistics, whatever they hold, and come out as 0.

    >>> batch_norm([[1], [3], [99]], mask=[True, True, False]).round(3).ravel()
    array([-1.,  1.,  0.])
    """
    return forward(per_feature(x, gamma, beta, eps, feature_axis, mask))
