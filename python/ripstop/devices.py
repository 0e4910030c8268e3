"""Which device a worker trains on, and how the model and the batches get there."""

import os
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from copy import copy as shallow_copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ripstop import randomness
from ripstop.errors import UsageError
from ripstop.runs import DEVICES_PER_WORKER_VARIABLE, DEVICES_VARIABLE
from ripstop.tensors import is_aligned, is_borrowed

_assigned: torch.device | None = None
_current = torch.device("cpu")


def assign(slot: int) -> None:
    """Gives a worker its device before the script begins, so that `.cuda()` finds it too."""
    global _assigned
    if _per_worker() > 1:
        os.environ.update(seclusion(slot, os.environ))
    choices = _choices()
    _assigned = choices[slot % len(choices) if _per_worker() == 1 else 0]
    if _assigned.type == "cuda":
        _prepare_cublas()
        torch.cuda.set_device(_assigned)


def _per_worker() -> int:
    return int(os.environ.get(DEVICES_PER_WORKER_VARIABLE, 1))


def seclusion(slot: int, variables: Mapping[str, str]) -> dict[str, str]:
    """The variables by which a worker with several GPUs sees only those, from cuda:0 on."""
    each, names = (
        int(variables[DEVICES_PER_WORKER_VARIABLE]),
        variables[DEVICES_VARIABLE].split(","),
    )
    own = [torch.device(name) for name in names[slot * each % len(names) :][:each]]
    indices = list(dict.fromkeys(device.index or 0 for device in own if device.type == "cuda"))
    if not indices:
        return {DEVICES_VARIABLE: ",".join(map(str, own))}
    outer = variables.get("CUDA_VISIBLE_DEVICES")
    visible = outer.split(",") if outer is not None else list(map(str, range(max(indices) + 1)))
    if max(indices) >= len(visible):
        raise UsageError(f"--devices names cuda:{max(indices)}, but CUDA_VISIBLE_DEVICES={outer}.")
    return {
        "CUDA_VISIBLE_DEVICES": ",".join(visible[index] for index in indices),
        DEVICES_VARIABLE: ",".join(f"cuda:{index}" for index in range(len(indices))),
    }


def _choices() -> list[torch.device]:
    gpus = torch.cuda.device_count()
    names = os.environ.get(DEVICES_VARIABLE, "").split(",")
    if names == [""]:
        return [torch.device("cuda", index) for index in range(gpus)] or [torch.device("cpu")]
    try:
        choices = [torch.device("cuda:0" if name == "cuda" else name) for name in names]
    except RuntimeError as error:
        raise UsageError(f"{DEVICES_VARIABLE} is no list of devices: {error}") from None
    for device in choices:
        if device.type != "cpu" and not (device.type == "cuda" and device.index < gpus):
            raise UsageError(
                f"--devices names {device}, but PyTorch {torch.__version__} sees {gpus} GPUs here."
            )
    return choices


def current() -> torch.device:
    """That of the latest Job."""
    return _current


def choose() -> torch.device:
    """This worker's device, for a Job that moves its model itself."""
    global _current
    if _per_worker() > 1:
        raise UsageError("a stage uses one device. Leave out --devices-per-worker, or stages.")
    _current = _assigned or _choices()[0]
    return _current


def place(
    model: nn.Module, optimizers: Sequence[Optimizer], companions: Sequence[nn.Module]
) -> torch.device:
    """Moves all to this worker's device, unless the user has spread it. Returns that of batches."""
    global _current
    trained = [p for o in optimizers for group in o.param_groups for p in group["params"]]
    parameters = [*model.parameters(), *trained]
    present = list(dict.fromkeys(parameter.device for parameter in parameters))
    on_gpu = bool(present) and present[0].type == "cuda"
    chosen = _assigned is not None or DEVICES_VARIABLE in os.environ
    if len(present) > 1:
        _current = present[0]
        return _current
    device = _current = present[0] if on_gpu and not chosen else _assigned or _choices()[0]
    for parameter in parameters:
        if parameter.is_cpu and is_borrowed(parameter) and not is_aligned(parameter):
            parameter.data = parameter.data.clone()  # As it would be in a stage.
    if device.type == "cuda" or on_gpu:
        for module in (model, *companions):
            module.to(device)
        for parameter in trained:
            parameter.data = parameter.data.to(device)
        for optimizer in optimizers:
            if optimizer.state:
                optimizer.load_state_dict(optimizer.state_dict())  # It follows the parameters.
    return device


def configure(used: Iterable[torch.device], *, exact: bool) -> str:
    """Sets up the GPUs among them. Returns what decides their bits, or "CPU"."""
    gpus = sorted({device.index for device in used if device.type == "cuda"})
    randomness.use_generators([torch.cuda.default_generators[index] for index in gpus])
    if not gpus:
        return "CPU"
    torch.backends.cudnn.benchmark = not exact
    if exact:
        _prepare_cublas()
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    return " and ".join(map(torch.cuda.get_device_name, gpus))


def _prepare_cublas() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def move(batch: Any, device: torch.device, *, copy: bool = False) -> Any:
    """The batch, with every tensor in its containers on `device`."""
    if device == torch.device("cpu") and not copy:
        return batch
    if isinstance(batch, Tensor):
        return batch.to(device, non_blocking=True, copy=copy)
    if isinstance(batch, Mapping):
        moved = {key: move(item, device, copy=copy) for key, item in batch.items()}
        if not isinstance(batch, MutableMapping):
            return moved
        same_kind = shallow_copy(batch)
        same_kind.update(moved)
        return same_kind
    if isinstance(batch, tuple) and hasattr(batch, "_fields"):
        return type(batch)(*(move(item, device, copy=copy) for item in batch))
    if type(batch) in (list, tuple):
        return type(batch)(move(item, device, copy=copy) for item in batch)
    return batch.to(device) if callable(getattr(batch, "to", None)) else batch


def advice_for(error: object) -> str | None:
    """The way out of an exception that a device has caused."""
    refused = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    if refused or isinstance(error, torch.OutOfMemoryError | MemoryError):
        return (
            "Halve batch_size and double engines, which keeps the global batch as it is. Or give "
            'the Trainer more stages, and Pipeline(balance="memory", recompute=True).'
        )
    if isinstance(error, RuntimeError) and "deterministic implementation" in str(error):
        return "Use another operation, or give up equal bits with exact=False."
    return None
