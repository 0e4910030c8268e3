"""Data sets whose path the node supplies."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from ripstop.federated.discretion import Refusal
from ripstop.federated.sources import Column, Source

_Transform = Callable[[Tensor], Any] | None


class _NodeDataset(Dataset[tuple[Any, ...]]):
    """Transforms get tensors."""

    _KIND = ""

    def __init__(self, transform: _Transform = None, target_transform: _Transform = None) -> None:
        self._transforms = transform, target_transform
        self._opened: Any = None

    def _open(self, source: Source) -> None:
        source._require(self._KIND)
        self._opened = self._read(source)

    def _read(self, source: Source) -> Dataset[Any]:
        return source.load()

    def _samples(self) -> Any:
        if self._opened is None:
            raise Refusal(text="the data set is empty until its DataManager has been returned")
        return self._opened

    def __len__(self) -> int:
        return len(self._samples())

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        items = (torch.as_tensor(item).clone() for item in self._samples()[index])
        pairs = zip(self._transforms, items, strict=False)
        return tuple(_usual(item if change is None else change(item)) for change, item in pairs)


class MnistDataset(_NodeDataset):
    _KIND = "mnist"


class ImageFolderDataset(_NodeDataset):
    _KIND = "images"


class TabularDataset(_NodeDataset):
    _KIND = "csv"

    def __init__(
        self,
        input_columns: Iterable[Column] | Column,
        target_columns: Iterable[Column] | Column | None = None,
        transform: _Transform = None,
        target_transform: _Transform = None,
    ) -> None:
        super().__init__(transform, target_transform)
        given = (columns for columns in (input_columns, target_columns) if columns is not None)
        self._columns = [[c] if isinstance(c, str | int) else list(c) for c in given]

    def _read(self, source: Source) -> Dataset[Any]:
        return TensorDataset(*map(source.columns, self._columns))


def _usual(value: Any) -> Any:
    """Fed-BioMed gives floats the default type, and makes other numbers int64."""
    if not isinstance(value, Tensor) or value.dtype == torch.bool or value.is_complex():
        return value
    return value.to(torch.get_default_dtype() if value.is_floating_point() else torch.int64)
