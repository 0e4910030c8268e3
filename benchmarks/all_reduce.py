"""Times an in-place float32 all-reduce from Python on two ranks: Ripstop, Gloo and Open MPI.

The same two processes, started by mpirun, run all three on the same tensor, in turns.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from statistics import median

from launchers import ENVIRONMENT, WORKERS
from summary import machine, ratio, table

SIZES = [4 << 10 << 2 * step for step in range(8)]
TURN_S = 0.04


def size_name(size: int) -> str:
    return f"{size >> 20} MiB" if size >= 1 << 20 else f"{size >> 10} KiB"


def measure(store: str, rounds: int) -> None:
    import torch
    import torch.distributed as dist
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    dist.init_process_group("ripstop", f"file://{store}", rank=world.rank, world_size=world.size)
    gloo = dist.new_group(backend="gloo")

    def seconds_per_call(call: Callable[[], object], count: int) -> float:
        call()  # Untimed: brings the ranks into step and refills the caches.
        start = time.perf_counter()
        for _ in range(count):
            call()
        return float(world.allreduce((time.perf_counter() - start) / count, MPI.MAX))

    rows = []
    order = random.Random(0)
    for size in SIZES:
        tensor = torch.zeros(size // 4)
        calls: dict[str, Callable[[], object]] = {
            "Gloo": partial(dist.all_reduce, tensor, group=gloo),
            "Open MPI": partial(world.Allreduce, MPI.IN_PLACE, tensor.numpy()),
            "Ripstop": partial(dist.all_reduce, tensor),
        }
        for name, call in calls.items():
            tensor.fill_(world.rank + 1)
            call()
            if not tensor.eq(sum(range(world.size + 1))).all():
                raise RuntimeError(f"{name} gave a wrong sum")
        tensor.zero_()  # Stays finite however often it is summed.
        calls["One pass"] = tensor.neg_  # Reads and writes each element, as any all-reduce must.
        counts = {
            name: max(3, round(TURN_S / seconds_per_call(call, 5))) for name, call in calls.items()
        }
        times: dict[str, list[float]] = {name: [] for name in calls}
        for _ in range(rounds):
            for name in order.sample(list(calls), len(calls)):
                times[name].append(seconds_per_call(calls[name], counts[name]))
        rows.append(
            [
                size_name(size),
                *(f"{median(each) * 1e6:,.1f}" for each in times.values()),
                ratio(times["Gloo"], times["Ripstop"]),
                ratio(times["Open MPI"], times["Ripstop"]),
            ]
        )
    dist.destroy_process_group()
    if world.rank == 0:
        print("Microseconds per all-reduce, and the others' time over Ripstop's.\n")
        print(table(["Size", *calls, "Against Gloo", "Against Open MPI"], rows))
        print(f"\n{machine()} {MPI.Get_library_version().partition(',')[0]}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--store", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.store:
        measure(arguments.store, arguments.rounds)
        return
    mpirun = ["mpirun", "-n", str(WORKERS), "--use-hwthread-cpus"]
    mpirun += ["--mca", "btl", "self,vader"]  # Shared memory.
    mpirun += ["--bind-to", "none"]  # Else Gloo's threads would have to share one core.
    if os.geteuid() == 0:
        mpirun.append("--allow-run-as-root")
    with tempfile.TemporaryDirectory() as folder:
        script = [__file__, "--store", f"{folder}/store", "--rounds", str(arguments.rounds)]
        subprocess.run([*mpirun, sys.executable, *script], env=os.environ | ENVIRONMENT, check=True)


if __name__ == "__main__":
    main()
