"""Subsets of the ranks, with collectives of their own."""

from collections.abc import Iterable

from ripstop.compat.horovod.common import runtime
from ripstop.errors import UsageError, whole_number


class ProcessSet:
    """Give it to `init` or `add_process_set`. Until then, its size and rank are None."""

    def __init__(self, ranks_or_comm: Iterable[int]) -> None:
        if not isinstance(ranks_or_comm, Iterable):
            raise UsageError(
                f"a ProcessSet is made of a list of ranks, but got {ranks_or_comm!r}. Ripstop uses "
                "no MPI, so it takes no communicator."
            )
        self.ranks = sorted({whole_number("a rank", rank, least=0) for rank in ranks_or_comm})
        self.process_set_id: int | None = None

    def size(self) -> int | None:
        return None if self.process_set_id is None else len(self.ranks)

    def rank(self) -> int | None:
        """This process's place in the set, or -1 if it is no member."""
        if self.process_set_id is None:
            return None
        rank = runtime.current().meeting.rank
        return self.ranks.index(rank) if rank in self.ranks else -1

    def included(self) -> bool | None:
        return None if runtime.active is None else runtime.active.meeting.rank in self.ranks

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"


global_process_set = ProcessSet([])
