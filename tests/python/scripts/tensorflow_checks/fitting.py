"""Horovod's Keras packages."""

import horovod.keras
import horovod.tensorflow.keras as hvd
import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from regression import START, batch, trained


def compiled(rank, optimizer, dtype="float32"):
    start = keras.initializers.Constant(START + rank)
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer=start, dtype=dtype)
    model = keras.Sequential([keras.Input([3]), layer])
    model.dtype_policy = dtype
    model.compile(optimizer, "mse")
    return model


def fit(model, batches, epochs, *callbacks):
    xs, ys = map(np.stack, zip(*batches, strict=True))
    data = tf.data.Dataset.from_tensor_slices((xs, ys)).repeat()
    callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0), *callbacks]
    steps = len(xs) // epochs
    options = {"steps_per_epoch": steps, "callbacks": callbacks, "verbose": 0, "shuffle": False}
    return model.fit(data, epochs=epochs, **options).history


def assert_equal_on_all_ranks(value):
    assert all(np.array_equal(value, other) for other in hvd.allgather_object(value))


def check_plain_values(rank, size):
    assert horovod.keras.DistributedOptimizer is hvd.DistributedOptimizer
    assert hvd.allreduce(np.float32(rank), "mean") == (size - 1) / 2
    assert hvd.broadcast(rank, 1, "epoch") == 1
    assert_array_equal(hvd.allgather([rank]), range(size))
    assert hvd.reducescatter([1] * size, op=hvd.Sum) == size


def check_fit_with_warmup_schedules_and_averaged_metrics(rank, size):
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1, momentum=0.5))
    assert isinstance(optimizer, keras.optimizers.SGD)
    model = compiled(rank, optimizer)
    history = fit(
        model,
        [batch(rank, step) for step in range(10)],
        5,
        hvd.callbacks.MetricAverageCallback(),
        hvd.callbacks.LearningRateWarmupCallback(0.1, warmup_epochs=2),
        hvd.callbacks.LearningRateScheduleCallback(0.1, 0.5, start_epoch=2, end_epoch=4),
        hvd.callbacks.LearningRateScheduleCallback(0.1, lambda e: 1 / e, 4, staircase=False),
    )
    rates = [*np.linspace(0.1 / size, 0.1, 5)[1:], 0.1, 0.1, 0.05, 0.05, 0.1 / 4, 0.1 / 4.5]
    assert_allclose(history["lr"], rates[1::2], rtol=1e-6)
    assert_allclose(model.get_weights()[0], trained(size, rates, momentum=0.5), atol=1e-5)
    assert_equal_on_all_ranks(history["loss"])
    losses = [
        np.mean((x @ trained(size, rates[:step], momentum=0.5) - y) ** 2)
        for step in range(2)
        for x, y in (batch(other, step) for other in range(size))
    ]
    assert_allclose(history["loss"][0], np.mean(losses), rtol=1e-5)


def check_several_passes_for_a_keras_step(rank, size):
    for eagerly in (False, True):
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), backward_passes_per_step=2)
        model = compiled(rank, optimizer)
        model.run_eagerly = eagerly
        fit(model, [batch(rank, step) for step in range(6)], 2)
        assert_allclose(model.get_weights()[0], trained(size, [0.1] * 3, passes=2), atol=1e-5)
        assert optimizer.iterations == 6


def check_a_model_that_only_rank_0_has_loaded(rank, size):
    model = compiled(rank, hvd.DistributedOptimizer(keras.optimizers.Adam(0.1)))
    if rank == 0:
        saved = compiled(0, model.optimizer)
        saved.optimizer.build(saved.trainable_weights)
        saved.optimizer.iterations.assign(7)
        saved.save("model.keras")
        assert type(keras.saving.load_model("model.keras").optimizer) is keras.optimizers.Adam
        model = hvd.load_model("model.keras")
    fit(model, [batch(rank, step) for step in range(3)], 1)
    assert model.optimizer.iterations == 10
    for variable in [*model.weights, *model.optimizer.variables]:
        assert_equal_on_all_ranks(variable.numpy())


def check_one_ranks_overflow_makes_all_skip(rank, size):
    def distributed():
        return hvd.DistributedOptimizer(keras.optimizers.SGD(0.1))

    batches = [(x / 10, y / 10) for x, y in (batch(rank, step) for step in range(3))]
    batches[1] = (batches[1][0] * (1e4 if rank == 1 else 1), batches[1][1])
    model = compiled(rank, distributed(), "mixed_float16")
    fit(model, batches, 1)
    assert (model.optimizer.iterations.numpy(), model.optimizer.dynamic_scale.numpy()) == (2, 2**14)
    assert_equal_on_all_ranks(model.get_weights()[0])
    with pytest.raises(ValueError, match="inside the DistributedOptimizer"):
        keras.optimizers.LossScaleOptimizer(distributed()).apply([START], model.trainable_weights)
