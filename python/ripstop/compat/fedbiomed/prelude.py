"""The names that a plan may use without importing them. Each plan's source begins with these."""

from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from ripstop.compat import aliases
from ripstop.compat.fedbiomed.common.datamanager import DataManager

__all__ = ["DataLoader", "DataManager", "F", "nn", "torch"]

with suppress(ImportError):
    from torchvision import datasets, transforms

    __all__ += ["datasets", "transforms"]

aliases.add()
