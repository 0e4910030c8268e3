"""Train on Fashion-MNIST with Horovod and Keras, in a script that knows nothing of Ripstop.

ripstop launch -np 2 python examples/horovod_tensorflow.py
"""

import argparse
import gzip
from pathlib import Path
from typing import Any

import horovod.tensorflow.keras as hvd
import keras
import numpy as np

DEBIAN_DATA = Path("/usr/share/datasets/fashion-mnist")


def load(folder: Path | None) -> Any:
    """Return the training and the test split, each as images and labels."""
    if folder is None and not DEBIAN_DATA.is_dir():
        download = keras.datasets.fashion_mnist.load_data
        return hvd.broadcast_object(download() if hvd.rank() == 0 else None)

    def read(name: str, header_bytes: int) -> Any:
        data = gzip.decompress(((folder or DEBIAN_DATA) / f"{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header_bytes)

    return [
        (read(f"{split}-images-idx3", 16).reshape(-1, 28, 28), read(f"{split}-labels-idx1", 8))
        for split in ("train", "t10k")
    ]


def share(split: Any) -> Any:
    """This rank's samples. Every rank gets as many, and so takes as many steps."""
    return tuple(part[hvd.rank() :: hvd.size()][: len(part) // hvd.size()] for part in split)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on Fashion-MNIST with Horovod and Keras.")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--data", type=Path, help="a folder with the four idx files")
    args = parser.parse_args()

    hvd.init()
    keras.utils.set_random_seed(hvd.rank())
    train, test = map(share, load(args.data))
    model = keras.Sequential(
        [
            keras.Input((28, 28)),
            keras.layers.Rescaling(1 / 255),
            keras.layers.Flatten(),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(10),
        ]
    )
    rate = 1e-3 * hvd.size()
    model.compile(
        optimizer=hvd.DistributedOptimizer(keras.optimizers.Adam(rate)),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
        jit_compile=False,
    )
    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.MetricAverageCallback(),
        hvd.callbacks.LearningRateWarmupCallback(rate, warmup_epochs=1),
    ]
    history = model.fit(
        *train,
        batch_size=64,
        epochs=args.epochs,
        validation_data=test,
        callbacks=callbacks,
        verbose=2 if hvd.rank() == 0 else 0,
    )
    if hvd.rank() == 0:
        print(f"test accuracy {history.history['val_accuracy'][-1]:.2%}")


if __name__ == "__main__":
    main()
