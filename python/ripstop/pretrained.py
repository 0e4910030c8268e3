"""Gives a model on the meta device its weights, without reading them."""

import json
import math
import mmap
import tempfile
from collections.abc import Collection, Iterator
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor, nn

from ripstop import huggingface
from ripstop.errors import StorageError, UsageError
from ripstop.tensors import mapped

_INDEX = "model.safetensors.index.json"
_OLD_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}


def load_weights(model: nn.Module, path: str | PathLike[str], *, new: Collection[str] = ()) -> None:
    """Points the tensors of a model that was built on the meta device at a safetensors file.

    They are mapped, so a worker of a split model copies only its own stage into its memory. The
    file is never written.

    Args:
        path: The file, or a folder with model.safetensors or model.safetensors.index.json.
        new: The modules that the file lacks, such as a new head. They are initialised as usual.
    """
    stored = {n: t for file in _files_at(Path(path)) for n, t in mapped(file).items()}
    prefixes = [f"{name}." for name in ([new] if isinstance(new, str) else new)]
    names: dict[Tensor, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            names.setdefault(tensor, []).append(name)
    for prefix in prefixes:
        if not any(f"{n}.".startswith(prefix) for aliases in names.values() for n in aliases):
            raise UsageError(f"new names {prefix[:-1]!r}, but the model has no weights there.")

    base = getattr(huggingface.pretrained_in(model), "base_model_prefix", "")
    found: dict[Tensor, Tensor] = {}
    for tensor, aliases in names.items():
        if all(f"{name}.".startswith(tuple(prefixes)) for name in aliases):
            continue
        key = next((k for name in aliases for k in _keys_for(name, base) if k in stored), None)
        if key is None:
            raise UsageError(
                f"{path} has no {aliases[0]}. If that is meant to be new, name its module: "
                f"load_weights(..., new=[{aliases[0].rpartition('.')[0] or aliases[0]!r}])."
            )
        if stored[key].shape != tensor.shape:
            raise UsageError(
                f"{key} has the shape {list(stored[key].shape)} in {path} and "
                f"{list(tensor.shape)} in the model. Build the same model, or name it in new=."
            )
        found[tensor] = stored[key]

    for name, module in model.named_modules():
        own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        if any(tensor.is_meta and tensor not in found for tensor in own):
            _initialise(model, name, own, found)
    for tensor, value in found.items():
        _fill(tensor, value if value.dtype == tensor.dtype else _converted(value, tensor.dtype))


def _files_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if not (path / _INDEX).exists():
        return [path / "model.safetensors"]
    try:
        shards = json.loads((path / _INDEX).read_bytes())["weight_map"].values()
        return [path / name for name in sorted(set(shards))]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise StorageError(f"{path / _INDEX} is no index of safetensors files: {error}") from None


def _keys_for(name: str, base: str) -> Iterator[str]:
    """transformers stores a model with or without its base model's name."""
    for key in (name, name.removeprefix(f"{base}."), f"{base}.{name}"):
        yield key
        yield from (key.replace(now, old) for now, old in _OLD_NAMES.items() if key.endswith(now))


def _fill(tensor: Tensor, value: Tensor) -> None:
    """In place, because an optimizer or a tied module may refer to it."""
    if isinstance(tensor, nn.Parameter):
        value = nn.Parameter(value, tensor.requires_grad)
    vars(value).update(vars(tensor))
    torch.utils.swap_tensors(tensor, value)


def _converted(value: Tensor, dtype: torch.dtype) -> Tensor:
    """In a nameless file, so that it too can leave memory while no stage needs it."""
    if value.numel() == 0:
        return value.to(dtype)
    with tempfile.TemporaryFile() as file:
        file.write(value.to(dtype).reshape(-1).view(torch.uint8).numpy().data)
        file.flush()
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return torch.frombuffer(memory, dtype=dtype).view(value.shape).detach()


def _initialise(model: nn.Module, name: str, own: list[Tensor], found: Collection[Tensor]) -> None:
    module = model.get_submodule(name)
    for tensor in (tensor for tensor in own if tensor.is_meta):
        _fill(tensor, torch.full_like(tensor, _unset(tensor), device="cpu"))
    pretrained = huggingface.pretrained_in(model)
    with torch.no_grad():
        if pretrained is not None and module in pretrained.modules():
            pretrained._init_weights(module)
        elif hasattr(module, "reset_parameters"):
            module.reset_parameters()  # type: ignore[operator]
    now = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    for key, tensor in now:
        unset = tensor.isnan() if tensor.is_floating_point() else tensor == _unset(tensor)
        if tensor not in found and tensor.numel() and unset.all():
            raise UsageError(
                f"{name}.{key} is not loaded, and {type(module).__name__} has no reset_parameters "
                "that sets it. Add one, or build that module outside the meta device."
            )


def _unset(tensor: Tensor) -> float:
    if tensor.is_floating_point() or tensor.is_complex():
        return math.nan
    return False if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max
