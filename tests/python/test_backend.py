"""The torch.distributed back end gives what Gloo gives."""

import copy
import os
import subprocess
import sys
from functools import reduce

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed import ReduceOp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from harness import SCRIPTS
from ranks import TIME_LIMIT_S, run_ranks

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int32, torch.int64]
LARGE = 150_001  # Takes several rounds, and ends in a ragged one.


def sample(seed, rows, dtype=torch.float32, strided=False):
    """Small whole numbers, so that sums and products are exact in any type and order."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randint(-3, 4, (rows, 2), generator=generator).to(dtype)
    return values.T.contiguous().T if strided else values


def assert_equal(actual, expected, label=None):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=lambda text: f"{label} {text}")


def every_collective(group, rows, strided=False, **options):
    """Returns the outputs by name. With `async_op`, all are under way before any is awaited."""
    rank, size = group.rank(), group.size()
    root = dist.get_global_rank(group, size - 1)
    is_root = rank == size - 1
    outputs, works = {}, []

    def new(seed, rows=rows):
        return sample(100 * seed + rank, rows, strided=strided)

    def each(seed):
        return [new(seed + peer) for peer in range(size)]

    def call(name, output, *arguments, **more):
        outputs[f"{name} {len(outputs)}"] = output
        works.append(getattr(dist, name)(output, *arguments, group=group, **more, **options))

    call("all_reduce", new(1))
    call("all_reduce_coalesced", [new(2), new(3, 5)], ReduceOp.MAX)
    call("broadcast", new(4), root)
    call("all_gather", each(5), new(6))
    call("all_gather_into_tensor", new(7, rows * size), new(8))
    call("reduce_scatter", new(9), each(10))
    call("reduce_scatter_tensor", new(11), new(12, rows * size), ReduceOp.MIN)
    if dist.get_backend(group) == "gloo":  # In PyTorch 2.11, it cannot exchange lists.
        outputs["all_to_all"] = [sample(100 * (20 + rank) + peer, rows) for peer in range(size)]
    else:
        outputs["all_to_all"] = each(13)
        works.append(dist.all_to_all(outputs["all_to_all"], each(20), group, **options))
    call("all_to_all_single", new(14, rows * size), new(15, rows * size))
    given = [rows * ((rank + 2 * peer) % 3) for peer in range(size)]
    expected = [rows * ((peer + 2 * rank) % 3) for peer in range(size)]
    call("all_to_all_single", new(16, sum(expected)), new(17, sum(given)), expected, given)
    call("scatter", new(18), each(19) if is_root else None, root)
    gathered, reduced = each(21) if is_root else None, new(22)
    works.append(dist.gather(new(23), gathered, root, group, **options))
    works.append(dist.reduce(reduced, root, group=group, **options))
    works.append(dist.barrier(group, **options))
    for work in filter(None, reversed(works)):
        work.wait()
    return outputs | ({"gather": gathered, "reduce": reduced} if is_root else {})


def collectives(rank):
    world, gloo = dist.group.WORLD, dist.new_group(backend="gloo")
    for rows in (1, 7, LARGE):
        expected = every_collective(gloo, rows)
        assert_equal(every_collective(world, rows), expected, rows)
        assert_equal(every_collective(world, rows, strided=True, async_op=True), expected, rows)
    assert every_collective(world, 0)["all_reduce 0"].shape == (0, 2)

    members = sorted({0, world.size() - 1})
    ours, theirs = dist.new_group(members), dist.new_group(members, backend="gloo")
    if rank in members:
        assert_equal(every_collective(ours, 7), every_collective(theirs, 7))

    if hasattr(dist, "gather_single"):
        whole = sample(0, 3 * world.size(), strided=True)
        dist.gather_single(sample(rank, 3), whole if rank == 0 else None, dst=0)
        if rank == 0:
            assert_equal(whole, torch.cat([sample(peer, 3) for peer in range(world.size())]))
    lists = [[[sample(9, 2), sample(9, 3)] for _ in range(world.size())] for _ in range(2)]
    for group, outputs in zip((world, gloo), lists, strict=True):
        dist.all_gather_coalesced(outputs, [sample(rank, 2), sample(rank + 5, 3)], group)
    assert_equal(*lists)
    if not torch.__version__.startswith("2.11."):  # That allows it only on Gloo.
        dist.monitored_barrier()
    assert_equal(functional.all_reduce(torch.ones(2), "sum", world) / world.size(), torch.ones(2))

    objects = [None] * world.size()
    dist.all_gather_object(objects, {"rank": rank})
    assert objects == [{"rank": peer} for peer in range(world.size())]

    tensor = torch.ones(3, requires_grad=True)
    future = dist.all_reduce(tensor, async_op=True).get_future()
    # The callback itself waits for a collective, as those of DDP's compression hooks do.
    chained = future.then(
        lambda f: dist.all_reduce(f.value()[0], async_op=True).get_future().wait()
    )
    assert chained.wait()[0].tolist() == [world.size() ** 2] * 3

    sparse = [sample(rank, 7).relu().to_sparse(1) for _ in range(2)]
    dist.all_reduce(sparse[0])
    dist.all_reduce(sparse[1], group=gloo)
    assert_equal(sparse[0].to_dense(), sparse[1].to_dense())


@pytest.mark.parametrize("hosts", ["a", "aa", "aaa", "abab", "aab"])
def test_every_collective_equals_gloo(tmp_path, hosts):
    assert not any(run_ranks(tmp_path, hosts, collectives))


def reductions(rank):
    gloo = dist.new_group(backend="gloo")
    size = gloo.size()
    arithmetic = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
    bitwise = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
    cases = [(dtype, op) for dtype in FLOATS + INTEGERS for op in arithmetic]
    cases += [(dtype, op) for dtype in INTEGERS for op in bitwise]
    cases += [(torch.complex64, ReduceOp.SUM), (torch.complex128, ReduceOp.SUM)]
    for dtype, op in cases:
        for rows in (5, 9001):
            ours, theirs = sample(rank, rows, dtype), sample(rank, rows, dtype)
            dist.all_reduce(ours, op)
            dist.all_reduce(theirs, op, gloo)
            assert_equal(ours, theirs, (dtype, op))

    # Gloo lacks these, in some releases or in all.
    for dtype, op, fold in [
        *((dtype, ReduceOp.AVG, lambda terms: sum(terms) / size) for dtype in FLOATS),
        *((dtype, ReduceOp.SUM, sum) for dtype in (torch.int16, torch.float8_e4m3fn)),
        *(
            (dtype, ReduceOp.MAX, lambda terms: reduce(torch.maximum, terms))
            for dtype in (torch.uint16, torch.uint32, torch.uint64, torch.float8_e5m2)
        ),
        (torch.bool, ReduceOp.SUM, lambda terms: sum(terms) > 0),
        (torch.bool, ReduceOp.PRODUCT, lambda terms: sum(terms) == size),
        (torch.float32, dist._make_nccl_premul_sum(0.5), lambda terms: sum(terms) / 2),
    ]:
        terms = [sample(peer, 6).abs().to(dtype) for peer in range(size)]
        expected = fold([term.double() for term in terms]).to(dtype).double()
        scattered = torch.empty_like(terms[rank])
        dist.reduce_scatter(scattered, [terms[rank]] * size, op)
        dist.all_reduce(terms[rank], op)
        assert_equal([terms[rank].double(), scattered.double()], [expected] * 2, (dtype, op))

    halves = torch.full((5,), 60_000 - 64 * rank, dtype=torch.float16)  # No sum of two is finite.
    dist.all_reduce(halves, ReduceOp.AVG)
    assert halves.tolist() == [torch.tensor(60_000 - 32 * (size - 1)).half().item()] * 5

    for count in (100, LARGE):
        terms = [torch.randn(count, generator=torch.manual_seed(peer)) for peer in range(size)]
        expected = sum(terms)  # In the order of the ranks, which rounding would give away.
        dist.all_reduce(terms[rank])
        assert_equal(terms[rank], expected)


@pytest.mark.parametrize("hosts", ["aa", "aaa", "aab"])
def test_every_type_and_reduce_operation(tmp_path, hosts):
    assert not any(run_ranks(tmp_path, hosts, reductions))


def messages(rank):
    size = dist.get_world_size()
    after, before = (rank + 1) % size, (rank - 1) % size
    for rows in (3, LARGE):
        received = [sample(99, rows, strided=True) for _ in range(3)]
        sends = [
            dist.P2POp(dist.isend, sample(10 * rank + i, rows, strided=True), after, tag=tag)
            for i, tag in enumerate([7, 7, 0])
        ]
        receives = [
            dist.P2POp(dist.irecv, received[i], before, tag=tag)
            for i, tag in [(2, 0), (0, 7), (1, 7)]
        ]
        for work in reversed(dist.batch_isend_irecv(receives + sends)):
            work.wait()
        assert_equal(received, [sample(10 * before + i, rows) for i in range(3)])

    if rank == 0:
        tensor = torch.zeros(1)
        senders = {dist.recv(tensor, tag=1): tensor.item() for _ in range(size - 1)}
        assert senders == {peer: peer for peer in range(1, size)}
    else:
        dist.send(torch.tensor([float(rank)]), 0, tag=1)
    dist.barrier()


@pytest.mark.parametrize("hosts", ["aaa", "aab"])
def test_messages_match_by_source_tag_and_order(tmp_path, hosts):
    assert not any(run_ranks(tmp_path, hosts, messages))


def training(rank):
    gloo = dist.new_group(backend="gloo")
    torch.manual_seed(rank)  # DDP has to broadcast the first rank's weights.
    layers = [nn.Linear(16, 600), nn.BatchNorm1d(600), nn.Linear(600, 600), nn.Linear(600, 3)]
    initial = nn.Sequential(nn.Embedding(50, 16, sparse=True), *layers)

    def train(group, hook=None, **options):
        model = copy.deepcopy(initial)
        ddp = DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.1, **options)
        if hook:
            ddp.register_comm_hook(group, hook)
        optimizer = torch.optim.SGD(ddp.parameters(), lr=0.1)
        torch.manual_seed(rank)
        with ddp.join():
            for _ in range(3 + rank):
                optimizer.zero_grad()
                nn.functional.cross_entropy(
                    ddp(torch.randint(50, (8,))), torch.randint(3, (8,))
                ).backward()
                optimizer.step()
        return model.state_dict()

    # A sum of two terms has only one order, so the bits are Gloo's.
    assert_equal(train(None), train(gloo))
    initial[0].sparse = False
    for options in (
        {"find_unused_parameters": True, "gradient_as_bucket_view": True},
        {"hook": default_hooks.fp16_compress_hook},
    ):
        trained = train(None, **options)
        assert not torch.equal(trained["4.weight"], initial[4].weight)
        assert_equal(trained, train(gloo, **options), options)


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_ddp_trains_to_the_weights_that_gloo_gives(tmp_path, hosts):
    assert not any(run_ranks(tmp_path, hosts, training))


def test_a_torchrun_script_needs_no_import():
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    result = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, SCRIPTS / "ddp_script.py"],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=TIME_LIMIT_S,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert sorted(result.stdout.splitlines()) == ["ripstop 0 1.5", "ripstop 1 1.5"]
