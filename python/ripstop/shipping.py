"""Takes a Trainer and its data to the workers that `fit(workers=)` starts.

Outside compat/, this is the only use of pickle between processes that are not forks. It goes
through an anonymous memory file, from the caller to its own children.
"""

import copyreg
from collections.abc import Iterable
from types import SimpleNamespace
from typing import IO, Any

import cloudpickle
import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized
from torch.optim import Optimizer

from ripstop.errors import UsageError


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Ships classes and functions of `__main__` by value, and whole what torch would trim."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Optimizer):
            # A scheduler wraps `step` only to warn of a wrong order of calls.
            state = {name: item for name, item in vars(value).items() if name != "step"}
        elif isinstance(value, nn.Module) and is_parametrized(value):
            state = vars(value)
        else:
            return super().reducer_override(value)
        return copyreg.__newobj__, (type(value),), state  # type: ignore[attr-defined]


def _save(value: Any, file: IO[bytes]) -> None:
    # Unlike plain pickle, torch.save keeps views of one storage together.
    module = SimpleNamespace(__name__=__name__, Pickler=_Pickler)
    torch.save(value, file, pickle_module=module, pickle_protocol=5)


def pack(value: Any, file: IO[bytes], parts: Iterable[tuple[str, Any]]) -> None:
    """If `value` cannot be shipped, the error names the first of `parts` that cannot."""
    try:
        _save(value, file)
    except Exception as error:
        culprit = next((name for name, part in parts if not _ships(part)), "the Trainer")
        raise UsageError(
            f"cannot send {culprit} to the workers: {error}. Open files, locks and connections "
            "where they are used instead of keeping them in attributes or globals, or start the "
            "script with `ripstop run -n N`, which sends nothing."
        ) from None
    file.flush()


def _ships(value: Any) -> bool:
    try:
        with open("/dev/null", "wb") as nowhere:
            _save(value, nowhere)
    except Exception:
        return False
    return True


def unpack(path: str) -> Any:
    """Tensors are mapped, so workers share the memory of all that they do not change."""
    return torch.load(path, weights_only=False, mmap=True)
