"""Virtual nodes, which stand in for a hub and its nodes within one machine."""

import multiprocessing
import os
import threading
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset, Subset

from ripstop import randomness
from ripstop.federated import _core, task
from ripstop.federated.hub import Files, Json
from ripstop.federated.plan import Plan

_MOST_ERROR_LETTERS = 2500  # Even escaped, they fit a reply.
_inherited: "VirtualNodes"  # Only in a forked worker.


@dataclass(frozen=True)
class Share:
    """One node's samples."""

    whole: Dataset[Any]
    indices: list[int] | None = None
    reload: Callable[[Plan], Dataset[Any]] | None = None
    """For a plan whose `load_data` may set more than it returns."""

    def __len__(self) -> int:
        return len(self.whole if self.indices is None else self.indices)  # type: ignore[arg-type]

    def load(self, plan: Plan) -> Dataset[Any]:
        whole = self.whole if self.reload is None else self.reload(plan)
        return whole if self.indices is None else Subset(whole, self.indices)


@dataclass(frozen=True)
class VirtualNodes:
    """Each trains on one thread, so that the bits do not depend on `workers`."""

    data: Mapping[str, Share]
    workers: int
    folder: Path
    """For the privacy that they spend."""

    def exchange(
        self, spool: _core.Spool, head: Json, parts: Files, hear: Callable[[Json], object]
    ) -> tuple[Json, Files]:
        try:
            return _core.rehearse(head, parts, spool, self.folder, self._carry_out_all)
        except BrokenProcessPool:
            cause = "a worker has died, perhaps for lack of memory. Use fewer workers"
            return {"replies": {}, "error": cause}, {}

    def _carry_out_all(self, orders: dict[str, Json]) -> dict[str, Json]:
        if self.workers == 1:
            threads = torch.get_num_threads()
            try:
                with randomness.preserved():
                    return {node: self.carry_out(node, order) for node, order in orders.items()}
            finally:
                torch.set_num_threads(threads)
        fork, workers = multiprocessing.get_context("fork"), min(self.workers, len(orders))
        pool = ProcessPoolExecutor(workers, fork, _begin_worker, (self,))
        try:
            # The largest first, so that the workers end together.
            by_size = sorted(orders, key=lambda node: -len(self.data[node]))
            begun = {node: pool.submit(_carry_out, node, orders[node]) for node in by_size}
            return {node: begun[node].result() for node in orders}
        finally:
            pool.shutdown(cancel_futures=True)

    def carry_out(self, node: str, order: Json) -> Json:
        torch.set_num_threads(1)
        policy = task.GpuPolicy(offered=True)
        try:
            return task.carry_out(order, self.data[node].load, policy, lambda _: None)
        except Exception:  # The data are the researcher's own, so nothing need be held back.
            return {"error": traceback.format_exc().strip()[-_MOST_ERROR_LETTERS:]}


def _begin_worker(nodes: VirtualNodes) -> None:
    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    global _inherited
    _inherited = nodes
    threading.Thread(target=exit_with_parent, daemon=True).start()


def _carry_out(node: str, order: Json) -> Json:
    return _inherited.carry_out(node, order)
