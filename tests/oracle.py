"""The textbook formulas in wider arithmetic, and the yardsticks that errors are measured by."""

import mpmath
import numpy as np
import torch

import normlib
from normlib.nn import functional

NORMS = ["layer_norm", "rms_norm", "partial_rms_norm", "batch_norm"]
NAMES = ["y", "dx", "dgamma", "dbeta"]
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def allowed(dtype):
    """Roundings allowed. A 16-bit result is computed in float32, so only its cast should show."""
    return 1 if dtype.itemsize == 2 else 8


def exact(norm, x, gamma, beta, dy, eps, k):
    """Return (true value, yardstick) for y, dx, dgamma and dbeta. Inputs are 2-D CPU tensors."""
    tiny = torch.finfo(torch.promote_types(x.dtype, torch.float32)).tiny
    wide = np.frompyfunc(mpmath.mpf, 1, 1) if x.dtype == torch.float64 else np.asarray
    x, gamma, beta, dy = (wide(t.double().numpy()) for t in (x, gamma, beta, dy))
    axis = 0 if norm == "batch_norm" else 1
    n = k or x.shape[axis]
    read = np.arange(x.shape[1]) < n if k else 1

    def total(a):
        return a.sum(axis, keepdims=True)

    def largest(a):
        return abs(a).max(axis, keepdims=True)

    centered = norm in ("layer_norm", "batch_norm")
    if centered:
        x = x - total(x) / n
        x = x - total(x) / n  # under a large offset, float64's own mean is too coarse
    scale = (total(read * x * x) / n + eps) ** 0.5
    x_hat, g = x / scale, gamma * dy
    y = gamma * x_hat + beta
    dx = (g - centered * total(g) / n - read * x_hat * total(g * x_hat) / n) / scale
    # The true dx can dwarf max|g| / scale: at an outlier, and under pRMSNorm's oblique projection.
    amplified = largest(read * x_hat) * total(abs(g * x_hat)) / n if k else largest(dx) * scale
    return [
        (y, largest(abs(gamma * x_hat) + abs(beta))),
        (dx, np.maximum(largest(g), amplified) / scale),
        ((dy * x_hat).sum(0), (abs(dy) * np.maximum(abs(x_hat), tiny)).sum(0)),
        (dy.sum(0), abs(dy).sum(0)),
    ]


def roundings(results, norm, x, gamma, beta, dy, eps, k=None):
    """Each result's worst error, in units of its dtype's machine epsilon times its yardstick."""
    info, errors = torch.finfo(x.dtype), {}
    with mpmath.workprec(200):
        truths = exact(norm, x, gamma, beta, dy, eps, k)
        for name, got, (true, yardstick) in zip(NAMES, results, truths, strict=True):
            assert got.dtype == x.dtype and got.shape == true.shape
            got = got.detach().cpu().double().numpy()
            fits = np.broadcast_to(np.maximum(yardstick, abs(true)) < info.max / 4, true.shape)
            yardstick = np.broadcast_to(np.maximum(yardstick, info.tiny), true.shape)
            if np.isfinite(got[fits]).all():
                error = abs(got[fits] - true[fits]) / yardstick[fits] / info.eps
                errors[name] = float(error.max(initial=0))
            else:
                errors[name] = np.inf
    return errors


def call_torch(norm, x, gamma=None, beta=None, eps=1e-5, k=None, fused=False, **options):
    """Call any of the four Torch functions on [rows, features]."""
    options.update(weight=gamma, bias=beta, eps=eps, **({"k": k} if k else {}))
    if norm == "batch_norm":
        return functional.batch_norm(x, None, None, training=True, **options)
    return getattr(functional, norm)(x, x.shape[-1:], fused=fused, **options)


def run_torch(norm, x, gamma, beta, dy, eps, k=None, device="cpu", **options):
    leaves = [t.detach().to(device).requires_grad_() for t in (x, gamma, beta)]
    y = call_torch(norm, *leaves, eps, k, **options)
    return y, *torch.autograd.grad(y, leaves, dy.to(device))


def run_numpy(norm, x, gamma, beta, dy, eps, k=None):
    arguments = dict(x=x.numpy(), gamma=gamma.numpy(), beta=beta.numpy(), eps=eps)
    arguments.update({"k": k} if k else {})
    with np.errstate(over="ignore"):  # some true gradients do not fit their dtype
        y = getattr(normlib, norm)(**arguments)
        gradients = getattr(normlib, f"{norm}_backward")(dy.numpy(), **arguments)
    return [torch.from_numpy(a) for a in (y, *gradients)]
