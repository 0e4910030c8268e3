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
        orders = {node: _order(head, node, parts, spool) for node in sorted(head["nodes"])}
        try:
            replies = self._carry_out_all(orders)
        except BrokenProcessPool:
            cause = "a worker has died, perhaps for lack of memory. Use fewer workers"
            return {"replies": {}, "error": cause}, {}
        updates: Files = {}
        for node, reply in replies.items():
            if "error" in reply:
                continue
            update = spool.adopt(orders[node]["files"]["update"]) if head["trains"] else None
            if update and (fault := _core.fault_in(update, parts["model"])):
                replies[node] = {"error": _core.rejection(fault)}
                continue
            replies[node], update = _core.clear(
                self.folder, node, head, reply, update, parts["model"], spool
            )
            if update:
                updates[node] = update
        failed = sum("error" in reply for reply in replies.values())
        if len(replies) - failed < head["least"]:
            error = _core.shortfall(head["least"], len(replies), failed)
            return {"replies": replies, "error": error}, {}
        if head["method"] is None:
            return {"replies": replies}, updates
        weighted = [(node, file, float(replies[node]["samples"])) for node, file in updates.items()]
        return {"replies": replies}, _core.aggregate(head["method"], parts, weighted, spool)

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
            return {"error": traceback.format_exc().strip()}


def _order(head: Json, node: str, parts: Files, spool: _core.Spool) -> Json:
    named = {"model": "model", "control": "control", "own_control": f"control.{node}"}
    paths = {name: parts[part].path for name, part in named.items() if part in parts}
    order = {"work": head["work"], "trains": head["trains"], "own": head["nodes"][node]}
    return order | {"files": paths | {"update": spool.new_path()}}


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
