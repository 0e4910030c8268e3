"""A meeting's store in the form that Gloo needs to connect its ranks. This imports torch."""

from collections.abc import Sequence
from datetime import timedelta

from torch._C._distributed_c10d import Store as Base

from ripstop.launch.rendezvous import Store


class TorchStore(Base):
    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store

    def set(self, key: str, value: str | bytes) -> None:
        self._store.set(f"torch/{key}", value.encode() if isinstance(value, str) else value)

    def get(self, key: str) -> bytes:
        return self._store.get(f"torch/{key}")

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        """The meeting has a time limit of its own."""
        for key in keys:
            self.get(key)
