"""A plan's data set, with the arguments of its loader."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, TensorDataset

from ripstop.compat.fedbiomed.common.dataset import _NodeDataset
from ripstop.federated.sources import Source


class DataManager:
    def __init__(self, dataset: Any, target: Any = None, **kwargs: Any) -> None:
        if target is not None:  # Arrays or data frames, as earlier versions took them.
            arrays = (np.array(part, dtype=np.float32) for part in (dataset, target))
            dataset = TensorDataset(*map(torch.from_numpy, arrays))
        self._dataset: Dataset[Any] = dataset
        self._loader_args = kwargs

    def _dataset_at(self, source: Source) -> Dataset[Any]:
        if isinstance(self._dataset, _NodeDataset):
            self._dataset._open(source)
        return self._dataset
