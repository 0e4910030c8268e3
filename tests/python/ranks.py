"""Runs a function on several ranks, each a fork of a server that has imported torch once."""

import multiprocessing
import os
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

TIME_LIMIT_S = 60

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pytest", "torch", "torch._dynamo", "ripstop.backend.group"])


def _run_rank(body, arguments, rank, hosts, folder):
    os.environ.update(RIPSTOP_HOST=hosts[rank], GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    try:
        dist.init_process_group(
            "ripstop",
            f"file://{folder}/store",
            timedelta(seconds=TIME_LIMIT_S),
            world_size=len(hosts),
            rank=rank,
        )
        body(rank, *arguments)
        dist.destroy_process_group()
    except BaseException:
        (folder / f"failure-{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
        raise


def run_ranks(folder, hosts, body, *arguments):
    """`hosts` has a letter for each rank: the host that it claims. Returns the exit codes."""
    processes = [
        _CONTEXT.Process(target=_run_rank, args=(body, arguments, rank, hosts, folder))
        for rank in range(len(hosts))
    ]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(TIME_LIMIT_S)
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
                process.join()
    failures = [path.read_text() for path in sorted(folder.glob("failure-*"))]
    assert not failures, "\n".join(failures)
    return [process.exitcode for process in processes]
