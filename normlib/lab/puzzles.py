"""Black boxes for the exercises. Reading this file spoils them."""

from typing import Any

import torch
from torch import Tensor


def mystery(x: Any) -> Tensor:
    """A norm over a last axis of 8 features, with no gain. Find its formula by calling it."""
    x = torch.as_tensor(x)
    if x.is_complex() or x.shape[-1:] != (8,):
        raise ValueError(
            f"the input must be real, with a last axis of 8, got {x.dtype} of shape "
            f"{tuple(x.shape)}. Try torch.randn(3, 8)."
        )
    # Whole numbers are converted, and all that can fail is kept here, since a traceback shows
    # the source round the line that raised.
    return _answer(x.to(torch.promote_types(x.dtype, torch.float32)))


def _answer(x: Tensor) -> Tensor:
    return x / (x.square().sum(-1, keepdim=True) / 7 + 1e-4).sqrt()
