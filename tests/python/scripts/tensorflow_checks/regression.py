"""A linear regression whose training NumPy can follow."""

import numpy as np

START = np.array([[1.0], [-2.0], [0.5]], np.float32)


def batch(rank, step):
    data = np.random.default_rng([rank, step]).normal(size=(4, 4)).astype(np.float32)
    return data[:, :3], data[:, 3:]


def gradient(weights, ranks, steps):
    """Of the mean squared error: the mean over the ranks, and the sum over the steps."""
    batches = [batch(rank, step) for rank in ranks for step in steps]
    return sum(2 * x.T @ (x @ weights - y) / len(x) for x, y in batches) / len(ranks)


def trained(size, rates, passes=1, momentum=0.0):
    weights, velocity = START, 0
    for update, rate in enumerate(rates):
        steps = range(update * passes, (update + 1) * passes)
        velocity = momentum * velocity + gradient(weights, range(size), steps)
        weights = weights - rate * velocity
    return weights
