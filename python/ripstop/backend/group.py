"""The process group that `init_process_group("ripstop")` and `new_group` return."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from ripstop.backend.operations import Operations


class RipstopGroup(Operations, dist.ProcessGroup):  # type: ignore[misc]
    """A ProcessGroup asks its C++ back ends for its name and devices. This one has none to ask."""

    supports_coalescing = False
    supports_splitting = False

    def __init__(self, store: Store, rank: int, names: list[int], timeout: timedelta) -> None:
        dist.ProcessGroup.__init__(self, rank, len(names))
        Operations.__init__(self, store, rank, names, timeout)
        self._store = store
        self._name = self._description = ""

    def getBackendName(self) -> str:
        return "ripstop"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        # While PyTorch sets a group up, it takes a device as a sign of a C++ back end to hook into.
        return [torch.device("cpu")] if self in dist.distributed_c10d._world.pg_map else []

    def _get_backend(self, device: torch.device) -> Any:
        return self
