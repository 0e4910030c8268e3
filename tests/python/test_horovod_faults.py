"""Bad input to horovod.torch, lost and late ranks, and the reports about them."""

import importlib
import json
import os
import signal
import threading
import time
from functools import partial

import pytest
import torch

import ripstop.compat.horovod.torch as hvd
from horovod_ranks import Ranks, on_all_ranks, ranks  # noqa: F401

ONES = torch.ones(6)


@pytest.fixture
def alone():
    hvd.init()
    yield
    hvd.shutdown()


@on_all_ranks
def test_ranks_that_disagree_all_learn_how_and_go_on(rank, size):
    reduce, gather = partial(hvd.allreduce, name="x"), partial(hvd.allgather, name="x")
    others = "rank 1" if size == 2 else "ranks 1, 2"
    for odd, usual, what, first, second in [
        (lambda: reduce(ONES.view(2, 3)), reduce, "the shape", "[2, 3]", "[6]"),
        (lambda: reduce(ONES.int()), reduce, "the type", "I32", "F32"),
        (lambda: reduce(ONES, op=hvd.Max), reduce, "the reduction", "Max", "Average"),
        (lambda: reduce(ONES, prescale_factor=2), reduce, "prescale_factor", "2", "1"),
        (lambda: gather(ONES), reduce, "the operation", "allgather", "allreduce"),
        (lambda: gather(ONES.view(2, 3)), gather, "the shape", "[any, 3]", "[any]"),
        (lambda: hvd.alltoall(ONES.int()), hvd.alltoall, "the type", "I32", "F32"),
        (lambda: hvd.reducescatter(ONES[:5]), hvd.reducescatter, "the shape", "[5]", "[6]"),
        (
            lambda: hvd.broadcast(ONES, 0),
            partial(hvd.broadcast, root_rank=1),
            "the root rank",
            0,
            1,
        ),
        (hvd.barrier, hvd.allreduce, "the operation", "barrier", "allreduce"),
    ]:
        usual(ONES)  # So that the cache has it.
        with pytest.raises(hvd.HorovodInternalError) as caught:
            odd() if rank == 0 else usual(ONES)
        assert f"on {what}: {first} on rank 0; {second} on {others}." in str(caught.value)
        assert ("'x' failed" in str(caught.value)) == (usual in (reduce, gather))
    with pytest.raises(RuntimeError, match=r"to add: \[0\] on rank 0; \[1\] on rank 1"):
        hvd.add_process_set([rank])
    model = torch.nn.Linear(2, 1 + rank)
    with pytest.raises(RuntimeError, match="broadcast 'weight' failed"):
        hvd.broadcast_parameters(model.state_dict(), 0)
    assert hvd.allreduce(ONES, name="bias").equal(ONES)


@on_all_ranks
def test_a_name_in_flight_is_refused_on_every_rank(rank, size):
    handle = hvd.allreduce_async(ONES, name="twice")
    with pytest.raises(ValueError, match=f"'twice': rank {rank} already has"):
        hvd.allreduce_async(ONES, name="twice")
    assert hvd.synchronize(handle).equal(ONES)
    with pytest.raises(ValueError, match="synchronized already"):
        hvd.synchronize(handle)


def optimizer(**options):
    model = torch.nn.Linear(1, 1)
    names = options.pop("names", lambda model: model.named_parameters())(model)
    return hvd.DistributedOptimizer(torch.optim.SGD(model.parameters()), names, **options)


def test_a_bad_argument_is_a_value_error(alone, tmp_path):
    for call, text in [
        (lambda: hvd.allreduce([1.0]), "takes tensors, but got a list"),
        (lambda: hvd.allreduce(ONES.to_sparse()), "sparse_allreduce_async"),
        (lambda: hvd.allreduce(ONES, average=True, op=hvd.Sum), "only one"),
        (lambda: hvd.allreduce(ONES, op="sum"), "op must be one of hvd.Average"),
        (lambda: hvd.allreduce(ONES, name=3), "name must be a string"),
        (lambda: hvd.allreduce(ONES, prescale_factor=None), "prescale_factor must be a number"),
        (lambda: hvd.allreduce(ONES.bool()), "Average is not defined"),
        (lambda: hvd.allreduce(ONES.int(), op=hvd.Adasum), "Adasum is not defined"),
        (lambda: hvd.allreduce(ONES, process_set=hvd.ProcessSet([0])), "not registered"),
        (lambda: hvd.allreduce(ONES.to("meta")), "has no values"),
        (lambda: hvd.allreduce(ONES, compression="fp16"), "compression must be"),
        (lambda: hvd.allreduce([1.0], compression=hvd.Compression.fp16), "takes tensors"),
        (lambda: hvd.remove_process_set([0]), "must be a ProcessSet"),
        (lambda: optimizer(compression="fp16"), "compression must be"),
        (lambda: optimizer(gradient_predivide_factor=None), "must be over 0"),
        (lambda: hvd.grouped_allreduce([]), "at least one tensor"),
        (lambda: hvd.grouped_allreduce(ONES), "takes a list"),
        (lambda: hvd.broadcast(ONES, 1, "w"), r"'w': root_rank must be one of \[0\], but is 1"),
        (lambda: hvd.alltoall(ONES, [7]), "at most the tensor's 6 rows"),
        (lambda: hvd.alltoall(ONES, torch.tensor([6.0])), "whole number"),
        (lambda: hvd.reducescatter(ONES[0]), "a scalar has no rows"),
        (lambda: hvd.poll("handle"), "is no handle"),
        (lambda: hvd.add_process_set([0, 1]), "ranks 0 to 0"),
        (lambda: hvd.broadcast_parameters(torch.nn.ReLU(), 0), "but is a ReLU"),
        (lambda: optimizer(names=lambda model: model.parameters()), "must be pairs"),
        (lambda: optimizer(names=lambda model: [("a", model.bias)] * 2), "must be unique"),
        (lambda: optimizer(names=lambda model: [("a", model.bias)]), r"lacks .* \[0\]"),
        (lambda: optimizer(backward_passes_per_step=0), "at least 1"),
        (lambda: optimizer(op=hvd.Sum, gradient_predivide_factor=2), "is for hvd.Average"),
        (lambda: optimizer(groups="all"), "groups must be"),
        (lambda: hvd.DistributedOptimizer(optimizer()), "only once"),
    ]:
        with pytest.raises(ValueError, match=text):
            call()
    assert hvd.allreduce(ONES).equal(ONES)


def test_use_before_init_says_so():
    for call in (
        hvd.rank,
        hvd.size,
        hvd.local_rank,
        hvd.join,
        optimizer,
        lambda: hvd.allreduce(ONES),
    ):
        with pytest.raises(ValueError, match=r"use hvd\.init"):
            call()


def test_variables_are_checked_and_those_without_effect_say_so_once(monkeypatch):
    monkeypatch.setenv("HOROVOD_CYCLE_TIME", "5")
    monkeypatch.setenv("HOROVOD_FUSION_THRESHOLD", "64MB")
    with pytest.warns(UserWarning, match="HOROVOD_CYCLE_TIME has no effect") as said:
        for _ in range(2):
            with pytest.raises(ValueError, match=r"HOROVOD_FUSION_THRESHOLD must be .* '64MB'"):
                hvd.init()
    assert len(said) == 1
    assert not hvd.is_initialized()


def test_mxnet_is_refused():
    with pytest.raises(ImportError, match="retired MXNet"):
        importlib.import_module("ripstop.compat.horovod.mxnet")


def failure_of(call):
    with pytest.raises(hvd.HorovodInternalError) as caught:
        call()
    return str(caught.value)


def lose_rank_1(rank, size, how):
    hvd.barrier()
    if rank != 1:
        return [failure_of(lambda: hvd.allreduce(ONES, name="loss")) for _ in range(2)]
    if how == "shutdown":
        return hvd.shutdown()
    if how == "orphan" and os.fork() == 0:  # A loader's process, which holds the sockets open.
        time.sleep(5)  # Longer than the others would wait.
        os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("hosts", "how"),
    [("aa", "shutdown"), ("aba", "shutdown"), ("aaa", "kill"), ("aba", "kill"), ("aa", "orphan")],
)
def test_a_lost_rank_is_named_on_all_others(hosts, how):
    with Ranks(hosts, HOROVOD_STALL_SHUTDOWN_TIME_SECONDS="4" if how == "orphan" else "") as job:
        job.begin(lose_rank_1, how)
        for errors in job.results({0, len(hosts) - 1} - {1}):
            assert errors == ["allreduce 'loss' failed: rank 1 died, exited or shut down."] * 2


def reduce_for_ever(rank, size, fault):
    large = torch.zeros(1 << 21)
    hvd.allreduce_(large)
    if rank == 1:
        threading.Timer(0.05, os.kill, (os.getpid(), fault)).start()

    def loop():
        while True:
            hvd.allreduce_(large, name="large")

    error = failure_of(loop)
    hvd.shutdown()
    return error


@pytest.mark.parametrize("hosts", ["aaa", "aba"])
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_rank_that_dies_or_freezes_among_transfers_hangs_nobody(hosts, fault):
    limit_s = "2" if fault == signal.SIGSTOP else ""
    with Ranks(hosts, HOROVOD_STALL_SHUTDOWN_TIME_SECONDS=limit_s) as job:
        job.begin(reduce_for_ever, fault)
        for error in job.results([0, 2]):
            assert error.startswith("allreduce 'large' failed")
            assert fault == signal.SIGSTOP or "rank 1 " in error


def stall(rank, size, report):
    os.dup2(os.open(report, os.O_WRONLY | os.O_APPEND), 2)
    if rank != 1:
        return failure_of(lambda: hvd.allreduce(ONES, name="loss"))


def call_late(rank, size):
    return failure_of(hvd.barrier)


def test_a_rank_that_never_calls_is_reported_and_then_fails_all(tmp_path):
    (report := tmp_path / "report").touch()
    limits = {"HOROVOD_STALL_CHECK_TIME_SECONDS": "0.2", "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "1"}
    with Ranks("aaa", **limits) as job:
        errors = job.run(stall, report) + job.run(call_late)
    errors.remove(None)
    assert all("1 has not submitted allreduce 'loss'" in error for error in errors), errors
    assert "Rank 0 has waited for over 0.2 s: rank 1 has not submitted" in report.read_text()


def reach_two_models_in_turn(rank, size):
    optimizers = [optimizer(), optimizer()]
    for each in optimizers[::-1] if rank else optimizers:
        each.param_groups[0]["params"][0].sum().backward()
    return failure_of(lambda: [each.synchronize() for each in optimizers])


def test_gradients_of_the_same_name_in_another_order_are_an_error():
    with Ranks("aa", HOROVOD_STALL_SHUTDOWN_TIME_SECONDS="1") as job:
        assert all("optimizer)" in error for error in job.run(reach_two_models_in_turn))


def interrupt_a_wait(rank, size):
    if rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # Ignored in a background job.
        handle = hvd.allreduce_async(ONES, name="late")
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            hvd.synchronize(handle)
    hvd.barrier()
    return hvd.synchronize(hvd.allreduce_async(ONES, name="late") if rank else handle).tolist()


def fork_and_shut_down(rank, size):
    if (child := os.fork()) == 0:
        try:
            hvd.barrier()
        except ValueError as error:
            hvd.shutdown()
            os._exit("forked" not in str(error))
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1], hvd.allreduce(ONES).tolist()


def test_neither_ctrl_c_nor_a_forked_child_harms_the_job():
    with Ranks("ab") as job:
        assert job.run(interrupt_a_wait) == [ONES.tolist()] * 2
        assert job.run(fork_and_shut_down) == [(0, ONES.tolist())] * 2


def trace(rank, size, path):
    for _ in range(2):
        hvd.grouped_allreduce([ONES, ONES], name='a "quoted" name')
    hvd.start_timeline(path, mark_cycles=True)
    hvd.allgather(ONES, name="rows")
    hvd.stop_timeline()
    hvd.barrier()


def test_the_timeline_is_a_chrome_trace(tmp_path):
    first, second = tmp_path / "first.json", tmp_path / "second.json"
    with Ranks("aa", HOROVOD_TIMELINE=str(first)) as job:
        job.run(trace, second)
    events = json.loads(first.read_text())
    assert {"name": 'a "quoted" name'} in [event["args"] for event in events if event["ph"] == "M"]
    spans = [event for event in events if event["ph"] == "X"]
    assert [span["name"] for span in spans] == ["NEGOTIATE_ALLREDUCE", "ALLREDUCE"] * 2
    assert [span["args"]["cached"] for span in spans[::2]] == [False, True]
    assert spans[1]["args"] == {"tensors": ["F32 [6]"] * 2, "fused": 2}
    assert spans[0]["ts"] + spans[0]["dur"] <= spans[1]["ts"]
    names = {event["name"] for event in json.loads(second.read_text()) if event["ph"] != "M"}
    assert names == {"CYCLE_START", "NEGOTIATE_ALLGATHER", "ALLGATHER", "rank 0", "rank 1"}
