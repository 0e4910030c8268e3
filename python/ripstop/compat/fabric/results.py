"""The files under RESULT_DIR."""

import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ripstop.compat.fabric.environment import job_name
from ripstop.errors import StorageError, UsageError
from ripstop.weights import plain_name


def _root() -> Path:
    return Path(os.environ["RESULT_DIR"]).absolute()


def model_folder() -> Path:
    folder = _root() / "model" / "train"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"cannot create {folder}: {error.strerror}. Set RESULT_DIR.") from None
    return folder


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    partial = path.with_name(f"{path.name}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def save(model: nn.Module, optimizer: Optimizer, epoch: int | str) -> None:
    weights = model.state_dict()
    if any("_orig_mod" in name for name in weights):
        weights = {plain_name(name): value for name, value in weights.items()}
    for suffix, state in (("_optimizer_state", optimizer.state_dict()), ("", weights)):
        with _replacing(model_folder() / f"model_epoch_{epoch}{suffix}.pth") as partial:
            torch.save(state, partial)


def check_onnx() -> None:
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise UsageError("saving to ONNX needs two more packages: pip install onnx onnxscript")


def save_onnx(model: nn.Module, inputs: Any) -> None:
    modes = [(module, module.training) for module in model.modules()]
    try:
        with _replacing(model_folder() / "model_epoch_final.onnx") as partial:
            shapes = ({0: torch.export.Dim.AUTO},) if isinstance(inputs, torch.Tensor) else None
            options: dict[str, Any] = {"external_data": False, "verbose": False}
            torch.onnx.export(model.eval(), (inputs,), partial, dynamic_shapes=shapes, **options)
    finally:
        for module, training in modes:
            module.training = training


def archive_path(out_dir: str | os.PathLike[str]) -> Path:
    return Path(out_dir, f"{job_name().replace(os.sep, '_')}.zip").absolute()


def archive(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    files = sorted(file for file in _root().rglob("*") if file.is_file() and file != path)
    with _replacing(path) as partial, zipfile.ZipFile(partial, "w") as zipped:
        for file in files:
            zipped.write(file, file.relative_to(_root()))
