"""The examples for Apex and for Horovod with Keras, on a small stand-in for Fashion-MNIST."""

import gzip
import re
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(launch, tmp_path):
    random = np.random.default_rng(0)
    patterns = random.integers(0, 128, (10, 784))
    for split, count in (("train", 1025), ("t10k", 200)):
        labels = random.integers(0, 10, count)
        images = patterns[labels] + random.integers(0, 128, (count, 784))
        for name, header, data in (("images-idx3", 16, images), ("labels-idx1", 8, labels)):
            content = gzip.compress(bytes(header) + data.astype(np.uint8).tobytes(), 1)
            (tmp_path / f"{split}-{name}-ubyte.gz").write_bytes(content)

    def example(name, *arguments):
        run = launch("-np", 2, sys.executable, EXAMPLES / name, *arguments, "--data", tmp_path)
        assert float(re.findall(r"test accuracy (\S+)%", run.finish().stdout)[-1]) > 90
        return run.stdout

    return example


def test_the_apex_example_learns_and_resumes(example, tmp_path):
    arguments = ["apex_ddp.py", "--opt-level", "O2", "--checkpoint", tmp_path / "apex.pt"]
    first, second = (example(*arguments, "--epochs", epochs) for epochs in "12")
    (before,), (after,) = (re.findall(r"loss (\S+),", output) for output in (first, second))
    assert "epoch 2" in second
    assert float(after) < float(before)


def test_the_keras_example_learns(example):
    assert example("horovod_tensorflow.py", "--epochs", "3").count("val_loss") == 3
