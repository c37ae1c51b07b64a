"""Call a model on an example, and watch its modules as it runs."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from normlib.audit._state import undisturbed

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def tensors(value: Any) -> list[Tensor]:
    """The tensors in a nest of tuples, lists and mappings."""
    if isinstance(value, Mapping | tuple | list):
        items = value.values() if isinstance(value, Mapping) else value
        return [tensor for item in items for tensor in tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def floats(value: Any) -> list[Tensor]:
    return [tensor for tensor in tensors(value) if tensor.is_floating_point()]


def first_tensor(output: Any) -> Tensor:
    if not (found := tensors(output)):
        raise TypeError(
            f"the model must return a tensor, or a tuple or mapping that holds one, got "
            f"{type(output).__name__}. Wrap it in a module that picks the tensor."
        )
    return found[0]


def wide(tensor: Tensor) -> Tensor:
    """In float64, and on the CPU first, since Apple's GPUs have no float64."""
    return tensor.detach().cpu().double()


def check_module(name: str, value: Any) -> None:
    if not isinstance(value, nn.Module):
        raise TypeError(f"{name} must be a torch.nn.Module, got {type(value).__name__}. Pass one.")


def arguments(example: Any, convert: Callable[[Tensor], Tensor] = torch.clone) -> Arguments:
    """A copy of an example, as positional and named arguments."""
    if isinstance(example, Mapping):
        return (), tree_map_only(Tensor, convert, dict(example))
    given = tuple(example) if isinstance(example, tuple | list) else (example,)
    return tree_map_only(Tensor, convert, given), {}


def call(model: nn.Module, given: Arguments) -> Any:
    try:
        return model(*given[0], **given[1])
    except Exception as error:
        error.add_note(
            "The model must run on the example, and raised this. A tensor is passed as "
            "model(example), a tuple or list as model(*example), a mapping as model(**example)."
        )
        raise


@contextlib.contextmanager
def watching(modules: Iterable[nn.Module], around: Any, *targets: Any) -> Iterator[None]:
    """Undisturbed, send each module's calls through ``around(module, forward, args, kwargs)``.

    Unlike a hook, this sees a direct call of forward, and a scripted module's outermost call.
    """

    def replace(module: nn.Module, forward: Any) -> None:
        watched = functools.wraps(forward)(lambda *a, **k: around(module, forward, a, k))
        vars(module)["forward"] = watched

    with undisturbed(*targets), contextlib.ExitStack() as stack:
        mha = torch.backends.mha  # its fast path would go round the norms' modules
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        for module in modules:
            if hasattr(module, "forward"):
                replace(module, module.forward)
        yield
