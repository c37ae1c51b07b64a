"""What a kernel is asked to compute, and which kernels there are."""

import functools
import importlib
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

Gradients = tuple[Tensor, Tensor | None, Tensor | None]  # of x, the weight and the bias


class Options(NamedTuple):
    """Rows of n entries, of which the first k give the statistics."""

    n: int
    k: int
    center: bool
    eps: float
    gain_offset: float
    round_first: bool


class Kernels(Protocol):
    """A device's module. Its tensors are contiguous, and its statistics are [rows, 3] float64."""

    def forward(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, options: Options, keep: bool
    ) -> tuple[Tensor, Tensor | None]: ...

    def backward(
        self,
        dy: Tensor,
        x: Tensor,
        weight: Tensor | None,
        statistics: Tensor,
        bias_dtype: torch.dtype | None,
        options: Options,
    ) -> Gradients: ...


@dataclass
class Backend:
    module: str
    dtypes: tuple[torch.dtype, ...]
    max_width: int
    needs: str

    @functools.cached_property
    def kernels(self) -> Kernels:
        try:
            return importlib.import_module(f"normlib.nn.kernels.{self.module}")
        except Exception as error:  # a Numba built for another NumPy raises all sorts
            raise ImportError(
                f"fused=True needs {self.needs}, or pass fused=False. The import gave: {error}"
            ) from error

    @functools.cached_property
    def is_available(self) -> bool:
        try:
            return self.kernels is not None
        except ImportError:
            return False


BACKENDS = {
    "cpu": Backend(
        module="_cpu",
        dtypes=(torch.float32, torch.bfloat16),
        max_width=2**62,
        needs='Numba. In a clone of normlib, run pip install ".[fast]"',
    ),
    "cuda": Backend(
        module="_cuda",
        dtypes=(torch.float32, torch.bfloat16, torch.float16),
        max_width=16_384,
        needs="Triton, which torch's CUDA builds for Linux bring. Install one of those",
    ),
}


def backend_for(x: Tensor) -> Backend | None:
    return BACKENDS.get("cpu" if x.is_cpu else x.device.type)
