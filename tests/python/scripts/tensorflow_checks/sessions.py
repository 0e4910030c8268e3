"""Scripts of TensorFlow 1. They switch the whole process over, so they come last."""

import horovod.tensorflow as hvd
import numpy as np
import tensorflow.compat.v1 as tf
from numpy.testing import assert_allclose
from regression import START, batch, gradient, trained


def train(rank, steps, **options):
    tf.disable_v2_behavior()
    tf.reset_default_graph()
    x, y = tf.placeholder(tf.float32, [None, 3]), tf.placeholder(tf.float32, [None, 1])
    weights = tf.get_variable("weights", initializer=START + rank)
    tf.get_variable("unused", [])
    optimizer = hvd.DistributedOptimizer(tf.train.MomentumOptimizer(0.1, 0.5), **options)
    counter = tf.train.get_or_create_global_step()
    update = optimizer.minimize(tf.reduce_mean((x @ weights - y) ** 2), counter)
    assert optimizer.get_slot(weights, "momentum") in optimizer.variables()
    hooks = [hvd.BroadcastGlobalVariablesHook(0)]
    with tf.train.MonitoredTrainingSession(hooks=hooks) as session:
        for step in range(steps):
            session.run(update, dict(zip((x, y), batch(rank, step), strict=True)))
        assert session.run(counter) == steps
        return session.run(weights)


def check_a_monitored_session(rank, size):
    assert_allclose(train(rank, 5), trained(size, [0.1] * 5, momentum=0.5), atol=1e-5)


def check_several_passes_for_a_step(rank, size):
    actual = train(rank, 7, backward_passes_per_step=2, average_aggregated_gradients=True)
    assert_allclose(actual, trained(size, [0.05] * 3, passes=2, momentum=0.5), atol=1e-5)


def check_adasum_combines_updates(rank, size):
    own = gradient(START, [rank], [0])
    actual = train(rank, 1, op=hvd.Adasum)
    with tf.Graph().as_default(), tf.Session() as session:
        assert_allclose(actual, START + session.run(hvd.allreduce(-0.1 * own, op=hvd.Adasum)), 1e-5)


def check_many_collectives_on_few_threads(rank, size):
    tf.reset_default_graph()
    x = tf.placeholder(tf.float32, [])
    variable = tf.Variable(float(rank))
    sums = [hvd.allreduce(x * i, op=hvd.Sum) for i in range(24)]
    (slope,) = tf.gradients(sums[2] + sums[3], x)
    start, share = tf.global_variables_initializer(), hvd.broadcast_global_variables(1)
    for threads in (1, 2, -1):
        config = tf.ConfigProto(inter_op_parallelism_threads=threads, use_per_session_threads=True)
        with tf.Session(config=config) as session:
            session.run(start)
            session.run(share)
            order = slice(None, None, -1 if rank % 2 else 1)
            assert session.run(sums[order], {x: 1})[order] == list(np.arange(24) * size)
            assert session.run([sums[5], slope, variable], {x: 2}) == [10 * size, 5 * size, 1]
