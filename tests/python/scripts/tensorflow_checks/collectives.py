"""The collectives of horovod.tensorflow, eagerly and in tf.function, against NumPy."""

import functools

import horovod.tensorflow as hvd
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

DTYPES = [tf.uint8, tf.int8, tf.int32, tf.int64, tf.float16, tf.bfloat16, tf.float32, tf.float64]
traced = functools.partial(tf.function, autograph=False)
MODES = [lambda function: function, traced]


def values(rank, shape):
    return np.random.default_rng(rank).integers(1, 5, shape).astype(np.float64)


def check_basics(rank, size):
    assert (hvd.rank(), hvd.size(), hvd.local_rank(), hvd.cross_size()) == (rank, size, rank, 1)
    read = traced(lambda: [hvd.rank_op(), hvd.size_op(), hvd.local_rank_op(), hvd.local_size_op()])
    assert read() == [rank, size, rank, size]
    assert hvd.broadcast_object({"from": rank}, 1) == {"from": 1}
    assert hvd.broadcast_object_fn(1)(rank) == 1
    assert hvd.allgather_object(str(rank)) == [str(other) for other in range(size)]


def check_types_and_dimensions(rank, size):
    def collectives(x):
        if x.shape.rank == 0:
            return hvd.allreduce(x, op=hvd.Sum), hvd.broadcast(x, 1)
        return (
            hvd.allreduce(x, op=hvd.Sum),
            hvd.broadcast(x, 1),
            hvd.allgather(x[:rank]),
            hvd.alltoall(x),
            hvd.reducescatter(x, op=hvd.Sum),
        )

    shapes = [(), (6,), (6, 2), (6, 1, 3)]
    cases = [(MODES[0], dtype, shape) for dtype in DTYPES for shape in shapes]
    cases += [(traced, dtype, shapes[index % 4]) for index, dtype in enumerate(DTYPES)]
    for mode, dtype, shape in cases:
        everyone = [values(other, shape) for other in range(size)]
        expected = [sum(everyone), everyone[1]]
        if shape:
            expected.append(np.concatenate([x[:other] for other, x in enumerate(everyone)]))
            expected.append(np.concatenate([np.split(x, size)[rank] for x in everyone]))
            expected.append(np.split(sum(everyone), size)[rank])
        outputs = mode(collectives)(tf.cast(everyone[rank], dtype))
        for output, wanted in zip(outputs, expected, strict=True):
            assert (output.dtype, output.shape) == (dtype, wanted.shape)
            assert_array_equal(tf.cast(output, tf.float64), wanted)


def check_options_and_groups(rank, size):
    def collectives(x):
        slices = tf.IndexedSlices(x[:1], tf.constant([rank]), tf.shape(x))
        mixed = [x, slices, tf.cast(x, tf.int32), x[0]]
        return [
            *(hvd.allreduce(x, op=op) for op in (hvd.Average, hvd.Min, hvd.Max, hvd.Product)),
            hvd.allreduce(x, average=False, prescale_factor=0.5, postscale_factor=4.0),
            hvd.allreduce(x + 1e-5, op=hvd.Sum, compression=hvd.Compression.fp16),
            hvd.allreduce(tf.one_hot(rank, size), op=hvd.Adasum),
            *map(tf.convert_to_tensor, hvd.grouped_allreduce(mixed, op=hvd.Sum)),
            *hvd.grouped_allgather([x, x[0] > 2]),
            *hvd.grouped_reducescatter([x, 2 * x]),
            *hvd.alltoall(tf.fill([size * (rank + 1)], rank), splits=[rank + 1] * size),
        ]

    xs = np.stack([values(other, (4, 2)) for other in range(size)])
    share, counts = np.array_split(xs.mean(0), size)[rank], np.arange(size) + 1
    expected = [xs.mean(0), xs.min(0), xs.max(0), xs.prod(0), 2 * xs.sum(0), xs.sum(0), [1] * size]
    expected += [xs.sum(0), np.pad(xs[:, 0], [(0, 4 - size), (0, 0)]), xs.sum(0), xs.sum(0)[0]]
    expected += [np.concatenate(xs), xs[:, 0].ravel() > 2, share, 2 * share]
    expected += [np.repeat(counts - 1, counts), counts]
    for mode in MODES:
        outputs = mode(collectives)(tf.constant(xs[rank], tf.float32))
        for output, wanted in zip(outputs, expected, strict=True):
            assert_allclose(output, wanted, rtol=1e-6)


def check_gradients(rank, size):
    """Each rank weighs its output by its rank plus 1."""
    total = size * (size + 1) / 2
    cases = [
        (hvd.allreduce, total / size),
        (lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=2.0), 2 * total),
        (lambda x: hvd.grouped_allreduce([x, 3 * x])[1], 3 * total / size),
        (lambda x: hvd.allgather(x[: rank + 1]), total / size * (np.arange(size) <= rank)),
        (lambda x: hvd.allreduce(x + rank, op=hvd.Min), total * (rank == 0)),
        (lambda x: hvd.broadcast(x, 1), total / size * (rank == 1)),
        (lambda x: hvd.alltoall(x, [1] * size)[0], np.arange(size) + 1),
        (hvd.reducescatter, np.arange(size) + 1),
        (lambda x: hvd.reducescatter(x, op=hvd.Sum), size * (np.arange(size) + 1)),
    ]

    def gradients(x, wrap=MODES[0]):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            losses = [tf.reduce_sum(wrap(function)(x)) * (rank + 1) for function, _ in cases]
        return [tape.gradient(loss, x) for loss in losses]

    x = tf.ones(size)
    for results in (gradients(x), traced(gradients)(x), gradients(x, traced)):
        for result, (_, expected) in zip(results, cases, strict=True):
            assert_allclose(result, np.broadcast_to(expected, size), rtol=1e-6)


def check_many_collectives_in_opposite_orders(rank, size):
    @traced
    def step(x):
        order = range(24) if rank % 2 else reversed(range(24))
        sums = {i: hvd.allreduce(x * i, op=hvd.Sum, name=f"tensor {i}") for i in order}
        return [sums[i] for i in range(24)]

    for number in range(3):
        assert step(tf.constant(number)) == [number * i * size for i in range(24)]


def check_loops_nested_functions_and_retracing(rank, size):
    inner = traced(lambda x: hvd.allreduce(x, op=hvd.Sum))

    @tf.function
    def outer(x, unused):
        terms = [inner(x), hvd.allreduce(2 * x, op=hvd.Sum), inner(3 * x)]
        hvd.allreduce(x, name="a result that nothing reads")
        looped = 0
        for i in tf.range(12):
            if i % 2 == 0:
                looped += i * hvd.allreduce(i, op=hvd.Sum)
        return [*terms, looped]

    for number in range(2):
        results = outer(tf.constant(1), number * rank)  # Rank 0 alone does not trace again.
        assert results == [size, 2 * size, 3 * size, 220 * size]


def check_process_sets_and_join(rank, size):
    ends = hvd.add_process_set([0, size - 1] if size > 2 else [1])
    for mode in MODES:
        if ends.included():
            assert mode(hvd.allreduce)(rank, op=hvd.Sum, process_set=ends) == size - 1
        assert mode(hvd.allreduce)(1, op=hvd.Sum) == size
        assert mode(lambda: hvd.size_op(ends.process_set_id))() == len(ends.ranks)
    hvd.remove_process_set(ends)
    in_a_graph = traced(hvd.join)
    for join in hvd.join, in_a_graph, in_a_graph:
        for step in range(rank):
            assert traced(hvd.allreduce)(1.0, op=hvd.Sum) == size - 1 - step
        assert join() == size - 1


def check_the_tape_and_broadcast_variables(rank, size):
    for mode, options in [(MODES[0], {}), (traced, {}), (traced, {"sparse_as_dense": True})]:
        variables = {name: tf.Variable([1.0 + rank] * 3) for name in ("dense", "table", "unused")}

        def step(variables=variables, options=options):
            hvd.broadcast_variables(variables.values(), root_rank=1)
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(variables["dense"] ** 2) * rank
                loss += tf.gather(variables["table"], [rank])
            tape = hvd.DistributedGradientTape(tape, gradient_predivide_factor=2.0, **options)
            return tape.gradient(loss, variables)

        gradients = mode(step)()
        assert_allclose(gradients["dense"], [2 * (size - 1)] * 3, rtol=1e-6)
        assert isinstance(gradients["table"], tf.Tensor if options else tf.IndexedSlices)
        assert_allclose(tf.convert_to_tensor(gradients["table"]), (np.arange(3) < size) / size)
        assert gradients["unused"] is None
    with hvd.DistributedGradientTape(tf.GradientTape(), op=hvd.Sum) as tape:
        loss = variables["dense"] * rank
    assert_array_equal(tape.gradient(loss, variables["dense"]), [sum(range(size))] * 3)


def check_disagreements_reach_every_rank(rank, size):
    odd = rank == 1
    for call in [
        lambda: hvd.allreduce(tf.ones(2 + odd), name="culprit"),
        lambda: hvd.allreduce(tf.ones(2, tf.int32 if odd else tf.float32), name="culprit"),
        lambda: hvd.allreduce(1.0, op=hvd.Min if odd else hvd.Max, name="culprit"),
        lambda: hvd.broadcast(1.0, int(odd), name="culprit"),
        lambda: (hvd.allgather if odd else hvd.allreduce)([1.0], name="culprit"),
    ]:
        with pytest.raises(hvd.HorovodInternalError, match=r"(?s)culprit.*rank") as raised:
            call()
        assert isinstance(raised.value, tf.errors.FailedPreconditionError)
        with pytest.raises(tf.errors.OpError, match=r"(?s)HorovodInternalError.*culprit.*rank"):
            traced(call)()
    assert traced(hvd.allreduce)(1, op=hvd.Sum, name="culprit") == size


def check_bad_arguments(rank, size):
    for call, message in [
        (lambda: hvd.allreduce("text"), "broadcast_object"),
        (lambda: hvd.allreduce(1.0, average=True, op=hvd.Sum), "average"),
        (lambda: hvd.broadcast(1.0, size), "root"),
        (lambda: hvd.alltoall(tf.ones(3), splits=[2] * size), "splits"),
        (lambda: hvd.DistributedGradientTape(None), "tf.GradientTape"),
        (lambda: hvd.DistributedOptimizer("adam"), "Keras 3"),
        (lambda: hvd.broadcast_global_variables(0), "disable_v2_behavior"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(tf.errors.InvalidArgumentError, match="root"):
        traced(hvd.broadcast)(1.0, size)


def check_a_rank_that_leaves_and_init_after_shutdown(rank, size):
    step = traced(lambda: hvd.allreduce(1, op=hvd.Sum, name="step"))
    assert step() == size
    hvd.barrier()
    if rank != 1:
        with pytest.raises(tf.errors.OpError, match="rank 1"):
            step()
    hvd.shutdown()
    for mode in MODES:
        with pytest.raises(ValueError, match="init"):
            mode(hvd.allreduce)(1.0)
    hvd.init()
    assert step() == size
