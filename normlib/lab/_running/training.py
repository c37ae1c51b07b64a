"""One training run, which is the same for every arm of an experiment."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from normlib.lab.data import Batch, Data

REPLAYED = 20  # the number of training losses that a run keeps
METHOD = "Adam (0.9, 0.98); linear warm-up; linear decay over the last quarter; one thread"


class Setting(NamedTuple):
    arm: str
    rate: float
    batch: int
    warmup: int
    seed: int


@dataclass
class Result:
    """Held-out scores, error in percent. A run that diverged has infinite ones."""

    validation: float = math.inf
    loss: float = math.inf
    error: float = math.inf
    ms: float = math.nan  # the median time of a step
    diverged_at: int | None = None
    curve: list[float] = field(default_factory=list)  # the test metric at even intervals
    first_losses: list[float] = field(default_factory=list)


@contextlib.contextmanager
def _isolated(seed: int, device: torch.device) -> Iterator[None]:
    """One thread, which repeats and times best at this size, and private random numbers."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            torch.manual_seed(seed)
            yield
    finally:
        torch.set_num_threads(threads)


def _loss(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, -2), targets.flatten())


@torch.no_grad()
def _evaluate(model: nn.Module, batch: Batch, device: torch.device) -> dict[str, float]:
    x, targets = (t.to(device) for t in batch)
    logits = model.eval()(x)
    loss = _loss(logits, targets).item()
    if not math.isfinite(loss):
        return {"loss": math.inf, "error": math.inf}
    return {"loss": loss, "error": 100 * (logits.argmax(-1) != targets).float().mean().item()}


def rate_factor(step: int, steps: int, warmup: int) -> float:
    """The share of the peak learning rate at a step, counted from 1."""
    return min(1, step / max(warmup, 1), 4 * (steps + 1 - step) / steps)


def train(
    build: Callable[[], nn.Module],
    data: Data,
    setting: Setting,
    steps: int,
    device: torch.device,
    checks: int = 0,
    stop: int | None = None,
) -> tuple[nn.Module, Result]:
    """Train for ``steps`` steps, or the first ``stop`` of them, testing ``checks`` times."""
    with _isolated(setting.seed, device):
        with torch.device("cpu"):  # so that a seed gives the same weights on every device
            model = build()
        model.to(device)
        optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.98), fused=True)
        batches = data.batches(setting.batch, setting.seed)
        validation, test = data.held_out(setting.seed)
        result, times = Result(), []
        marks = {round(steps * (i + 1) / checks) for i in range(checks)}
        model.train()

        for step in range(1, min(steps, stop or steps) + 1):
            x, targets = (t.to(device) for t in next(batches))
            start = time.perf_counter()
            optimizer.param_groups[0]["lr"] = setting.rate * rate_factor(
                step, steps, setting.warmup
            )
            optimizer.zero_grad()
            loss = _loss(model(x), targets)
            loss.backward()
            optimizer.step()
            value = loss.item()  # also waits for a GPU to finish
            times.append(time.perf_counter() - start)
            if not math.isfinite(value):
                result.diverged_at = step
                break
            if step <= REPLAYED:
                result.first_losses.append(value)
            if step in marks:
                result.curve.append(_evaluate(model, test, device)[data.metric])
                model.train()
        else:
            scores = _evaluate(model, test, device)
            result.loss, result.error = scores["loss"], scores["error"]
            result.validation = _evaluate(model, validation, device)[data.metric]
            result.diverged_at = None if math.isfinite(result.loss) else len(times)

    result.curve += [math.inf] * (checks - len(result.curve))
    result.ms = 1000 * statistics.median(times)
    return model.eval(), result
