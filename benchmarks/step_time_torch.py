"""The plain PyTorch contenders of step_time.py."""

import ctypes
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from brake import Brake
from launchers import WORKERS
from namespaces import Network
from turns import Steps, serve
from workloads import ALL_WORKLOADS

FLOOR, DEFAULT_DDP, TUNED_DDP = "floor", "default DDP", "tuned DDP"


@dataclass(frozen=True)
class Setting:
    workload: str
    engines: int
    workers: int = WORKERS
    precision: Literal["fp32", "bf16"] = "fp32"
    slowdown: float = 1
    """Of the second worker."""
    network: Network | None = None
    """If given, each worker is on a host of its own, which has one core."""

    def loss(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.precision == "bf16"):
            return cross_entropy(model(x), y)


def core_of(host: int) -> int:
    cores = sorted(os.sched_getaffinity(0))
    return cores[(host - 1) % len(cores)]


def _move_to(network: Network, host: int) -> None:
    os.sched_setaffinity(0, [core_of(host)])
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    with open(f"/run/netns/{network.name(host)}") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0) != 0:
            raise OSError(ctypes.get_errno(), "cannot enter a network namespace")


def floor_steps(setting: Setting, rank: int) -> Steps:
    """Load, forward and backward: no exchange and no update."""
    workload = ALL_WORKLOADS[setting.workload]
    model, dataset = workload.build()
    for x, y in workload.micro_batches(dataset, rank=rank, workers=setting.workers):
        model.zero_grad()
        setting.loss(model, x, y).backward()
        yield


def ddp_steps(setting: Setting, rank: int, *, tuned: bool) -> Steps:
    """DDP on Gloo, accumulating under `no_sync` when there are more engines than workers."""
    workload, brake = ALL_WORKLOADS[setting.workload], Brake(setting.slowdown if rank else 1)
    module, dataset = workload.build()
    model = DistributedDataParallel(module, gradient_as_bucket_view=tuned, static_graph=tuned)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True if tuned else None)
    batches = workload.micro_batches(dataset, rank=rank, workers=setting.workers)
    share = setting.engines // setting.workers

    def backward() -> None:
        x, y = next(batches)
        with brake:
            (setting.loss(model, x, y) / share).backward()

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
        serve(address, floor_steps(setting, rank))
        return
    store = address.with_suffix(".store").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=setting.workers)
    tuned = contender == TUNED_DDP
    serve(address, ddp_steps(setting, rank, tuned=tuned))
    dist.destroy_process_group()
