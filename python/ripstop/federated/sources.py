"""A node's data set, as a plan sees it."""

import unicodedata
from collections.abc import Mapping, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from ripstop.errors import UsageError, one_of
from ripstop.federated import _core, layouts
from ripstop.federated.discretion import Refusal

Column = str | int


class Source:
    """Where a data set is, and of which kind: "csv", "mnist" or "images".

    A node makes one for its plan. Make your own for `simulate`.

    Args:
        options: For a CSV file, what `ripstop node add` takes: delimiter, decimal and header_row.
    """

    def __init__(self, kind: str, path: str | PathLike[str], **options: Any) -> None:
        one_of("kind", kind, layouts.KINDS)
        for option in options:
            known = ("delimiter", "decimal", "header_row") if kind == "csv" else ()
            one_of(f"an option of {kind} data", option, known)
        self.kind = kind
        self.path = Path(path).expanduser().absolute()
        self._options = options

    def load(self, *, test: bool = False) -> Dataset[Any]:
        """Pairs of an input and its target.

        Images are float32 from 0 to 1, channels first. A table's target is its last column.
        With `test`, MNIST's test set.
        """
        if test or self.kind == "mnist":
            return self._mnist("t10k" if test else "train")
        if self.kind == "csv":
            last = len(self._table.names) - 1
            return TensorDataset(self.columns(range(last)).float(), self.columns(last))
        return _Images(self.path)

    def columns(self, which: Column | Sequence[Column]) -> Tensor:
        """A table's numbers, by name or position: a vector for one column, a matrix for a list.

        They are int64 if all are written as whole numbers, and else float32.
        """
        if isinstance(which, str | int):
            return self.columns([which])[:, 0]
        places = [self._place_of(column) for column in which]
        if not places:
            raise Refusal(text="the plan asks for no column")
        try:
            numbers = [torch.tensor(self._table.numbers(p), dtype=torch.float64) for p in places]
        except UsageError as error:
            raise Refusal(text=f"in the CSV file, {error}") from None
        whole = all(map(self._table.is_whole, places))
        return torch.stack(numbers, 1).to(torch.int64 if whole else torch.float32)

    def texts(self, column: Column) -> list[str]:
        """A table's column as it is written, leading zeros and all."""
        return self._table.texts(self._place_of(column))

    def _require(self, kind: str) -> None:
        if self.kind != kind:
            raise Refusal(text=f"the plan needs {kind} data, and the data set is {self.kind}")

    @cached_property
    def _table(self) -> _core.Table:
        self._require("csv")
        return layouts.table_at(self.path, self._options)

    def _place_of(self, column: Column) -> int:
        names = self._table.names
        if not isinstance(column, str):
            if not -len(names) <= column < len(names):
                raise Refusal(text=f"the CSV file has {len(names)} columns, so none is {column}")
            return column % len(names)
        places = [p for p, name in enumerate(names) if name == column] or [
            p for p, name in enumerate(names) if _folded(name) == _folded(column)
        ]
        if len(places) != 1:
            raise Refusal(text=f"the CSV file has {len(places) or 'no'} columns called {column!r}")
        return places[0]

    def _mnist(self, split: str) -> TensorDataset:
        self._require("mnist")
        (count, *plane), pixels, labels = layouts.mnist_at(self.path, split)
        images = torch.from_numpy(np.frombuffer(pixels, np.uint8).astype(np.float32))
        targets = torch.from_numpy(np.frombuffer(labels, np.uint8).astype(np.int64))
        return TensorDataset(images.div_(255).view(count, 1, *plane), targets)

    @classmethod
    def _of(cls, entry: Mapping[str, Any]) -> "Source":
        return cls(entry["kind"], entry["path"], **entry["options"])


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


class _Images(Dataset[tuple[Tensor, int]]):
    def __init__(self, path: Path) -> None:
        classes = layouts.images_at(path)
        self.classes = list(classes)
        self.files = [file for files in classes.values() for file in files]
        self.targets = [label for label, files in enumerate(classes.values()) for _ in files]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        from PIL import Image

        with Image.open(self.files[index]) as image:
            pixels = torch.from_numpy(np.array(image.convert("RGB")))
        return pixels.permute(2, 0, 1).contiguous().float().div_(255), self.targets[index]
