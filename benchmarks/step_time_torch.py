"""The plain PyTorch contenders of step_time.py."""

import ctypes
import os
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from launchers import WORKERS
from namespaces import Network
from turns import Brake, Steps, serve
from workloads import WORKLOADS, Workload

FLOOR, DEFAULT_DDP, TUNED_DDP = "floor", "default DDP", "tuned DDP"


@dataclass(frozen=True)
class Setting:
    workload: str
    engines: int
    slowdown: float = 1
    """Of the second worker."""
    network: Network | None = None
    """If given, each worker is on a host of its own, which has one core."""


def core_of(host: int) -> int:
    cores = sorted(os.sched_getaffinity(0))
    return cores[(host - 1) % len(cores)]


def _move_to(network: Network, host: int) -> None:
    os.sched_setaffinity(0, [core_of(host)])
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    with open(f"/run/netns/{network.name(host)}") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0) != 0:
            raise OSError(ctypes.get_errno(), "cannot enter a network namespace")


def floor_steps(workload: Workload, rank: int) -> Steps:
    """Load, forward and backward: no exchange and no update."""
    model, dataset = workload.build()
    for x, y in workload.micro_batches(dataset, rank=rank, workers=WORKERS):
        model.zero_grad()
        cross_entropy(model(x), y).backward()
        yield


def ddp_steps(setting: Setting, rank: int, *, tuned: bool) -> Steps:
    """DDP on Gloo, accumulating under `no_sync` when there are more engines than workers."""
    workload, brake = WORKLOADS[setting.workload], Brake(setting.slowdown if rank else 1)
    module, dataset = workload.build()
    model = DistributedDataParallel(module, gradient_as_bucket_view=tuned, static_graph=tuned)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True if tuned else None)
    batches = workload.micro_batches(dataset, rank=rank, workers=WORKERS)
    share = setting.engines // WORKERS

    def backward() -> None:
        x, y = next(batches)
        with brake:
            (cross_entropy(model(x), y) / share).backward()

    backward()  # A static graph cannot be recorded under no_sync.
    while True:
        optimizer.zero_grad()
        with model.no_sync():
            for _ in range(share - 1):
                backward()
        backward()
        optimizer.step()
        yield


def work(contender: str, setting: Setting, rank: int, address: Path) -> None:
    """Be one worker of a contender until the driver hangs up."""
    if setting.network:
        _move_to(setting.network, rank + 1)
    if contender == FLOOR:
        serve(address, floor_steps(WORKLOADS[setting.workload], rank))
        return
    store = address.with_suffix(".store").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=WORKERS)
    tuned = contender == TUNED_DDP
    serve(address, ddp_steps(setting, rank, tuned=tuned))
    dist.destroy_process_group()
