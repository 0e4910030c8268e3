"""The object form of `secagg=`."""

from dataclasses import dataclass
from typing import Any

from ripstop.errors import UsageError, whole_number


@dataclass
class SecureAggregation:
    """With `min_nodes`, which is Ripstop's own, a round needs only so many of its nodes."""

    active: bool = True
    clipping_range: float | None = None
    min_nodes: int | None = None

    def activate(self, status: bool) -> bool:
        self.active = status
        return status

    @classmethod
    def _of(cls, given: Any) -> "SecureAggregation":
        """Checked, since notebooks also set the attributes."""
        secagg = given if isinstance(given, cls) else cls(given)
        if not isinstance(secagg.active, bool):
            raise UsageError(f"secagg must be a bool or a SecureAggregation, but is {given!r}.")
        if secagg.min_nodes is not None:
            whole_number("min_nodes", secagg.min_nodes, least=2)
        return secagg
