"""The torch.distributed back end raises errors that name the rank, and never hangs."""

import os
import signal
import threading
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import DistBackendError, ReduceOp
from torch.nn.parallel import DistributedDataParallel

from ranks import run_ranks
from ripstop import UsageError
from ripstop.backend import register

LAYOUTS = ["aaa", "aab"]
SHORT = timedelta(seconds=0.3)


def mismatches(rank):
    odd = rank == 2
    tensor = torch.ones(4)
    for call, message in [
        (lambda: dist.all_reduce(torch.ones(4 + odd)), "SUM of 4 F32.*rank 2 .*SUM of 5 F32"),
        (lambda: dist.all_reduce(tensor.int() if odd else tensor), "rank 2 .* I32"),
        (lambda: dist.all_reduce(tensor, ReduceOp.MAX if odd else ReduceOp.SUM), "rank 2 .*MAX"),
        (lambda: dist.barrier() if odd else dist.all_reduce(tensor), "rank 2 called barrier"),
        (lambda: dist.broadcast(tensor, int(odd)), "rank 2 called broadcast from rank 1"),
        (lambda: dist.broadcast(torch.ones(4 + odd), 0), "16 bytes to rank 2, which expects 20"),
    ]:
        with pytest.raises(DistBackendError, match=message):
            call()
    dist.all_reduce(tensor)
    assert tensor.tolist() == [3] * 4


@pytest.mark.parametrize("hosts", LAYOUTS)
def test_mismatched_calls_raise_on_every_rank_and_the_group_goes_on(tmp_path, hosts):
    assert not any(run_ranks(tmp_path, hosts, mismatches))


def bad_arguments(rank):
    tensor = torch.ones(4)
    for call, message in [
        (lambda: dist.all_reduce(tensor, ReduceOp.BAND), "BAND is not defined .* F32"),
        (lambda: dist.all_reduce(tensor.int(), ReduceOp.AVG), "AVG is not defined .* I32"),
        (lambda: dist.all_reduce(tensor.to("meta")), "on meta"),
        (lambda: dist.all_reduce(tensor.to_sparse(), ReduceOp.MAX), "only be reduced by SUM"),
        (lambda: dist.broadcast(tensor, 2), "no rank 2"),
        (lambda: dist.all_gather([tensor], tensor), "as many tensors, not 1"),
        (lambda: dist.all_gather_into_tensor(torch.ones(7), tensor), "of 8, but it has 7"),
        (lambda: dist.all_to_all_single(tensor, tensor, [1, 1], [2, 2]), "cannot split 4 rows"),
        (lambda: dist.isend(tensor, 5), "no peer 5"),
        (lambda: dist.new_group(pg_options=object()), "has no options"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()
    if rank == 0:
        dist.send(tensor, 1)
    else:
        with pytest.raises(DistBackendError, match="rank 0 sent 16 bytes"):
            dist.recv(torch.ones(5), 0)
    dist.barrier()


def test_bad_arguments_are_refused(tmp_path):
    assert not any(run_ranks(tmp_path, "aa", bad_arguments))


def death(rank):
    subgroup = dist.new_group([1, 2])
    model = DistributedDataParallel(torch.nn.Linear(2, 2), process_group=dist.new_group())
    loss = model(torch.ones(2)).sum()
    dist.barrier()
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    for _ in range(2):
        with pytest.raises(DistBackendError, match=r"rank 2\b.* died"):
            dist.all_reduce(torch.ones(1 << 20))
    with pytest.raises(RuntimeError, match=r"rank 2\b.* died"):
        loss.backward()
    if rank == 1:
        with pytest.raises(DistBackendError, match=r"rank 2\b.* died"):
            dist.recv(torch.ones(1), 2, subgroup)


@pytest.mark.parametrize("hosts", LAYOUTS)
def test_a_killed_rank_is_named(tmp_path, hosts):
    assert run_ranks(tmp_path, hosts, death) == [0, 0, -signal.SIGKILL]


def death_with_a_child(rank, pipe):
    if rank == 0:
        with pipe.open("w"), pytest.raises(DistBackendError, match="rank 1 died"):
            dist.barrier()
    elif os.fork() == 0:  # Like a loader process, it holds the sockets open.
        pipe.read_text()
        os._exit(0)
    else:
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_rank_is_noticed_while_its_child_lives(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert run_ranks(tmp_path, "aa", death_with_a_child, tmp_path / "pipe") == [0, -signal.SIGKILL]


def lateness(rank):
    hasty, patient = dist.new_group(), dist.new_group()
    hasty.set_timeout(SHORT)
    if rank == 0:
        with pytest.raises(DistBackendError, match=r"rank 2\b"):
            dist.recv(torch.ones(1), 2, hasty)
        work = dist.barrier(patient, async_op=True)
        with pytest.raises(DistBackendError, match="has not finished"):
            work.wait(SHORT)
        assert not work.is_completed()
    dist.barrier()
    (work if rank == 0 else dist.barrier(patient, async_op=True)).wait()

    hasty = dist.new_group()
    hasty.set_timeout(SHORT)
    if rank == 0:
        with pytest.raises(DistBackendError, match=r"rank.* 1\b"):
            dist.all_reduce(torch.ones(1), group=hasty)
        with pytest.raises(DistBackendError, match="rank 1 did not join"):
            dist.new_group([0, 1], timeout=SHORT, use_local_synchronization=True)
    dist.barrier()


@pytest.mark.parametrize("hosts", LAYOUTS)
def test_timeouts_are_honoured_and_name_the_late_rank(tmp_path, hosts):
    assert not any(run_ranks(tmp_path, hosts, lateness))


def interruption(rank):
    group = dist.new_group()
    if rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            dist.barrier(group)
    dist.barrier()


def test_ctrl_c_ends_a_wait(tmp_path):
    assert not any(run_ranks(tmp_path, "aa", interruption))


def test_a_failure_to_register_does_not_break_the_import_of_torch():
    with (
        mock.patch.object(dist.Backend, "register_backend", side_effect=TypeError("changed")),
        pytest.warns(UserWarning, match="cannot register"),
    ):
        register()
