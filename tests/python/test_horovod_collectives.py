"""horovod.torch's collectives on two and three ranks, and on two hosts, against plain PyTorch."""

import itertools
import random
import time
from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import ripstop.compat.horovod.torch as hvd
from horovod_ranks import Ranks, on_all_ranks, ranks  # noqa: F401
from ripstop.compat.horovod.common import arrays
from ripstop.compat.horovod.common.operations import Kind

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
SHAPES = [(), (0, 2), (5,), (4, 3), (7, 2, 3)]
FOLDS = {hvd.Sum: torch.sum, hvd.Min: torch.amin, hvd.Max: torch.amax, hvd.Product: torch.prod}
FOLDS[hvd.Average] = torch.mean


def term(rank, shape, dtype=torch.float32):
    """Small whole numbers, so that no type overflows."""
    generator = torch.Generator().manual_seed(rank)
    least = -4 if dtype.is_signed else 0
    return torch.randint(least, 5, shape, generator=generator).to(dtype)


def folded(size, shape, dtype=torch.float32, op=hvd.Sum):
    terms = torch.stack([term(rank, shape, dtype).double() for rank in range(size)])
    return FOLDS[op](terms, 0).to(dtype)


def finished(start):
    return lambda *arguments, **options: hvd.synchronize(start(*arguments, **options))


@on_all_ranks
def test_the_basics_describe_the_job(rank, size):
    assert hvd.is_initialized()
    assert (hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size()) == (rank, size) * 2
    assert (hvd.cross_rank(), hvd.cross_size(), hvd.is_homogeneous()) == (0, 1, True)
    assert all(probe() for probe in (hvd.gloo_built, hvd.gloo_enabled, hvd.mpi_threads_supported))
    absent = "mpi_built mpi_enabled nccl_built ddl_built ccl_built cuda_built rocm_built"
    assert not any(getattr(hvd, name)() for name in absent.split())


@on_all_ranks
def test_allreduce_takes_every_type_shape_and_operation(rank, size):
    cases = list(itertools.product(INTEGERS + FLOATS, SHAPES, FOLDS))
    handles = [hvd.allreduce_async(term(rank, shape, dtype), op=op) for dtype, shape, op in cases]
    for (dtype, shape, op), handle in zip(cases, handles, strict=True):
        assert_close(hvd.synchronize(handle), folded(size, shape, dtype, op))
    big = torch.tensor([2**60 + 3 * rank])
    assert hvd.allreduce(big).item() == 2**60 + 3 * (size - 1) // 2
    assert hvd.allreduce(torch.tensor([rank == 1, False]), op=hvd.Sum).tolist() == [True, False]
    assert_close(hvd.allreduce(torch.tensor(1j * rank)), torch.tensor(0.5j * (size - 1)))


@on_all_ranks
def test_each_form_of_allreduce_gives_the_same(rank, size):
    for shape in [(3,), (700, 501)]:
        mean = folded(size, shape, op=hvd.Average)
        for form in hvd.allreduce, finished(hvd.allreduce_async):
            own = term(rank, shape)
            assert_close(form(own), mean)
            assert_close(form(own, average=False), mean * size)
            assert_close(form(own, prescale_factor=0.5, postscale_factor=6), mean * 3)
            assert_close(own, term(rank, shape))
        for form in hvd.allreduce_, finished(hvd.allreduce_async_):
            own = term(rank, shape)
            assert form(own, name="x") is own
            assert_close(own, mean)
    scaled = hvd.allreduce(torch.tensor([3, -3]), op=hvd.Sum, prescale_factor=0.5)
    assert scaled.tolist() == [size, -size]
    third = torch.tensor([1 / 3])
    assert hvd.allreduce(third, compression=hvd.Compression.fp16).item() == third.half().item()


@on_all_ranks
def test_a_group_may_mix_types_and_sizes(rank, size):
    layouts = [((3,), torch.int64), ((9000,), torch.float32), ((), torch.half), ((2,), torch.int64)]
    sums = [folded(size, *layout) for layout in layouts]
    for form, in_place in [
        (hvd.grouped_allreduce, False),
        (partial(hvd.grouped_allreduce, compression=hvd.Compression.fp16), False),
        (finished(hvd.grouped_allreduce_async), False),
        (hvd.grouped_allreduce_, True),
        (finished(hvd.grouped_allreduce_async_), True),
    ]:
        own = [term(rank, *layout) for layout in layouts]
        assert_close(form(own, op=hvd.Sum), sums)
        assert_close(own, sums if in_place else [term(rank, *layout) for layout in layouts])


@on_all_ranks
def test_tensors_may_have_any_strides(rank, size):
    own = term(rank, (4, 6))
    expected = own.clone()
    expected[:, ::2] = folded(size, (4, 6))[:, ::2]
    hvd.allreduce_(own[:, ::2].T, op=hvd.Sum)
    assert_close(own, expected)
    assert_close(hvd.broadcast(term(rank, (1,)).expand(3), 1), term(1, (1,)).expand(3))


@on_all_ranks
def test_operations_match_by_name_in_any_order(rank, size):
    for step in range(3):
        order = random.Random(rank + step).sample(range(60), 60)
        handles = {
            i: hvd.allreduce_async(term(rank, (i * i * 3,)), name=f"tensor {i}", op=hvd.Sum)
            for i in order
        }
        for i, handle in handles.items():
            assert_close(hvd.synchronize(handle), folded(size, (i * i * 3,)))


@on_all_ranks
def test_poll_tells_when_all_ranks_have_come(rank, size):
    early = hvd.allreduce_async(torch.ones(1), name="x") if rank == 0 else None
    assert not (early and hvd.poll(early))
    hvd.barrier()
    handle = early or hvd.allreduce_async(torch.ones(1), name="x")
    while not hvd.poll(handle):
        time.sleep(0)
    assert hvd.synchronize(handle).item() == 1


@on_all_ranks
def test_allgather_takes_different_numbers_of_rows(rank, size):
    for dtype, rest in itertools.product([*INTEGERS, *FLOATS, torch.bool], [(), (2, 3)]):
        parts = [term(peer, (2 * peer, *rest), dtype) for peer in range(size)]
        assert_close(hvd.allgather(parts[rank]), torch.cat(parts))
    assert finished(hvd.allgather_async)(torch.tensor(rank)).tolist() == list(range(size))
    large = [term(peer, (300_000 + peer,)) for peer in range(size)]
    for form in hvd.grouped_allgather, finished(hvd.grouped_allgather_async):
        assert_close(form([large[rank], parts[rank]]), [torch.cat(large), torch.cat(parts)])


@on_all_ranks
def test_broadcast_takes_any_root(rank, size):
    cases = itertools.product([*INTEGERS, *FLOATS, torch.bool, torch.complex128], SHAPES)
    forms = [hvd.broadcast, finished(hvd.broadcast_async)]
    forms += [hvd.broadcast_, finished(hvd.broadcast_async_)]
    for i, (dtype, shape) in enumerate(cases):
        own, root = term(rank, shape, dtype), i % size
        assert_close(forms[i % 4](own, root), term(root, shape, dtype))
        assert_close(own, term(rank if i % 4 < 2 else root, shape, dtype))


@on_all_ranks
def test_alltoall_sends_each_rank_its_rows(rank, size):
    for dtype in INTEGERS + FLOATS:
        even = [term(peer, (2 * size, 3), dtype) for peer in range(size)]
        assert_close(hvd.alltoall(even[rank]), torch.cat([x.chunk(size)[rank] for x in even]))
    splits = [[peer + to for to in range(size)] for peer in range(size)]
    rows = [term(peer, (sum(splits[peer]),)).split(splits[peer]) for peer in range(size)]
    expected = torch.cat([x[rank] for x in rows]), torch.tensor(splits[rank], dtype=torch.int32)
    assert_close(hvd.alltoall(torch.cat(rows[rank]), splits[rank]), expected)
    given = torch.tensor(splits[rank])
    assert_close(finished(hvd.alltoall_async)(torch.cat(rows[rank]), given), expected)


@on_all_ranks
def test_reducescatter_gives_the_first_ranks_the_rest(rank, size):
    def share(*arguments):
        return folded(size, *arguments).tensor_split(size)[rank]

    for dtype, op in itertools.product(INTEGERS + FLOATS, [hvd.Sum, hvd.Average]):
        assert_close(hvd.reducescatter(term(rank, (7, 2), dtype), op=op), share((7, 2), dtype, op))
    scales = {"op": hvd.Sum, "prescale_factor": 2, "postscale_factor": 3}
    assert_close(finished(hvd.reducescatter_async)(term(rank, (1,)), **scales), 6 * share((1,)))
    for form in hvd.grouped_reducescatter, finished(hvd.grouped_reducescatter_async):
        shapes = [(5,), (400_001,)]
        outputs = form([term(rank, shape) for shape in shapes], op=hvd.Sum)
        assert_close(outputs, [share(shape) for shape in shapes])


@on_all_ranks
def test_sparse_tensors_are_averaged(rank, size):
    result = hvd.sparse_allreduce_async(term(rank, (6, 2)).to_sparse(1), "x", hvd.Average)()
    assert result.is_sparse
    assert_close(result.to_dense(), folded(size, (6, 2), op=hvd.Average))


@on_all_ranks
def test_adasum_follows_its_formula(rank, size):
    def pair(a, b):
        return (1 - a @ b / (2 * a @ a)) * a + (1 - a @ b / (2 * b @ b)) * b

    terms = [term(peer, (1001,), torch.float64) + 1 for peer in range(size)]
    expected = pair(*terms[:2]) if size == 2 else pair(pair(*terms[:2]), terms[2])
    assert_close(hvd.allreduce(terms[rank], op=hvd.Adasum), expected)
    halves = hvd.allreduce(terms[rank].half(), op=hvd.Adasum)
    assert_close(halves, expected.half(), atol=0.01, rtol=0.002)


@on_all_ranks
def test_gradients_are_those_of_the_ranks_losses_together(rank, size):
    """Each case is the call, its plain form for one rank, and Horovod's factor."""

    def rows(terms, peer):
        return torch.cat([x.tensor_split(size)[peer] for x in terms])

    def fold(op, terms, peer):
        return FOLDS[op](torch.stack(terms) * 2, 0)

    def share(op, terms, peer):
        return fold(op, terms, peer).tensor_split(size)[peer]

    cases = [
        (
            lambda x: hvd.allgather(x[:rank]),
            lambda t, _: torch.cat([t[i][:i] for i in range(size)]),
        ),
        (lambda x: hvd.grouped_allgather([x, x.long()])[0], lambda t, _: torch.cat(t)),
        (partial(hvd.broadcast, root_rank=1), lambda t, _: t[1]),
    ]
    cases = [(*case, 1 / size) for case in cases]
    cases += [
        (hvd.alltoall, rows, 1),
        (lambda x: hvd.alltoall(x, [1] * size)[0], lambda t, r: torch.stack([x[r] for x in t]), 1),
        (lambda x: sum(hvd.grouped_allreduce([x, x])), partial(fold, hvd.Average), 1),
    ]
    for op in FOLDS:
        cases.append((partial(hvd.allreduce, op=op, prescale_factor=2), partial(fold, op), 1))
        scatter = partial(hvd.reducescatter, op=op, prescale_factor=2)
        cases.append((scatter, partial(share, op), size))

    def loss(output, peer):
        return output.mul_(term(10 + peer, output.shape)).sum()

    for call, plain, factor in cases:
        terms = [term(peer, (6, 2), torch.float64).requires_grad_() for peer in range(size)]
        total = sum(loss(plain(terms, peer).clone(), peer) for peer in range(size))
        (expected,) = torch.autograd.grad(total, terms[rank], materialize_grads=True)
        loss(call(terms[rank]), rank).backward()
        assert_close(terms[rank].grad, expected * factor)


@on_all_ranks
def test_join_lets_ranks_run_out_of_data(rank, size):
    for _ in range(2):
        for step in range(2 * rank):
            present = sum(2 * peer > step for peer in range(size))
            assert_close(hvd.allreduce(torch.ones(3)), torch.full((3,), present / size))
            assert hvd.allreduce(torch.tensor(-5), op=hvd.Max) == -5
        assert hvd.join() == size - 1
        assert hvd.allreduce(torch.ones(1)) == 1


@on_all_ranks
def test_gradients_and_broadcasts_do_without_a_rank_that_has_joined(rank, size):
    if rank:
        own = torch.full((rank,), float(rank), requires_grad=True)
        gathered = hvd.allgather(own)
        (gradient,) = torch.autograd.grad(gathered, own, gathered.detach())
        assert_close(gradient, own * (size - 1) / size)
        (gradient,) = torch.autograd.grad(hvd.allreduce(own[0], op=hvd.Max), own)
        assert gradient[0] == (size - 1) * (rank == size - 1)
        assert hvd.broadcast(torch.tensor(rank), 1) == 1
    hvd.join()


@on_all_ranks
def test_a_script_may_bring_its_own_compressor(rank, size):
    class Signs:
        compress = staticmethod(lambda tensor: (tensor.sign(), 10))
        decompress = staticmethod(lambda tensor, factor: tensor * factor)

    own = torch.full((size,), rank + 2.0)
    assert hvd.allreduce(own, compression=Signs).tolist() == [10] * size
    assert hvd.reducescatter(own, compression=Signs).tolist() == [10]


def test_operations_need_no_fusion_cache_or_stall_check():
    variables = {"FUSION_THRESHOLD": "0", "CACHE_CAPACITY": "0", "STALL_CHECK_DISABLE": "1"}
    with Ranks("aa", **{f"HOROVOD_{name}": value for name, value in variables.items()}) as job:
        job.run(test_operations_match_by_name_in_any_order)


@on_all_ranks
def test_objects_travel(rank, size):
    assert hvd.broadcast_object({"from": rank, "f": lambda: 1}, 1)["from"] == 1
    assert hvd.allgather_object("x" * rank * 70_000) == ["x" * i * 70_000 for i in range(size)]


@on_all_ranks
def test_numpy_arrays_need_no_framework(rank, size):
    own = np.full((2, 2), rank, np.int16).T
    assert hvd.synchronize(arrays.submit(Kind.ALLREDUCE, [own]))[0][0, 0] == sum(range(size))
    assert hvd.synchronize(arrays.submit(Kind.ALLGATHER, [own]))[0].shape == (2 * size, 2)


@on_all_ranks
def test_process_sets_run_side_by_side(rank, size):
    ends, first = hvd.add_process_set([size - 1]), hvd.add_process_set(hvd.ProcessSet([0]))
    pair = hvd.add_process_set([1, 2]) if size == 3 else hvd.global_process_set
    assert (ends.process_set_id, ends.size(), ends.included()) == (1, 1, rank == size - 1)
    assert first.rank() == (0 if rank == 0 else -1)
    everyone = hvd.allreduce_async(torch.ones(1), name="everyone") if rank == 0 else None
    for members in ends, first, pair:
        own = torch.tensor([float(rank)], requires_grad=True)
        if not members.included():
            with pytest.raises(ValueError, match=f"rank {rank} is no member"):
                hvd.allreduce(own, process_set=members)
            continue
        hvd.barrier(members)
        assert hvd.allreduce(own, process_set=members) == sum(members.ranks) / members.size()
        assert hvd.allgather(own, process_set=members).tolist() == members.ranks
        assert hvd.allgather_object(rank, process_set=members) == members.ranks
        root = members.ranks[-1]
        copy = hvd.broadcast(own, root, process_set=members)
        copy.backward()
        assert (copy, own.grad) == (root, rank == root)
    hvd.synchronize(everyone or hvd.allreduce_async(torch.ones(1), name="everyone"))

    with pytest.raises(ValueError, match="already"):
        hvd.add_process_set([0])
    removed = [hvd.remove_process_set(each) for each in (ends, ends, first, pair)]
    assert removed == [True, False, True, size == 3]
    assert (ends.process_set_id, ends.size(), ends.rank()) == (None,) * 3


@on_all_ranks
def test_init_works_after_shutdown(rank, size):
    last = hvd.ProcessSet([size - 1])
    for options in {"process_sets": [last]}, {}, {"process_sets": "dynamic"}:
        stale = hvd.allreduce_async(torch.ones(1), name=f"only rank {rank}")
        hvd.shutdown()
        hvd.shutdown()
        assert not hvd.is_initialized()
        hvd.init(**options)
        hvd.init()
        assert last.size() == (None if options.get("process_sets") == "dynamic" else 1)
        assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == size
        with pytest.raises(hvd.HorovodInternalError, match="before the last init"):
            hvd.synchronize(stale)
