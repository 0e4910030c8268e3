"""Trains a CNN on Fashion-MNIST through IBM's FabricModel interface.

ripstop run -n 2 examples/fabric/elastic-main.py
python -m ripstop.compat examples/fabric/elastic-main.py --workers 2
"""

import argparse
import json
import os
import sys
from pathlib import Path

from torch import nn
from torch.utils.data import TensorDataset

sys.path.insert(0, str(Path(__file__).parent.parent))

import pth_parameter_mgr
from callbacks import Callback, LoggerCallback
from emetrics import EMetrics
from fabric_model import FabricModel

import fashion_mnist


def get_datasets() -> tuple[TensorDataset, TensorDataset]:
    folder = Path(pth_parameter_mgr.getTrainData(False))
    if not (folder / "train-images-idx3-ubyte.gz").exists():
        folder = fashion_mnist.find_data()
    return fashion_mnist.load(folder, "train"), fashion_mnist.load(folder, "t10k")


class Decay(Callback):  # type: ignore[misc]
    def __init__(self, scheduler: object) -> None:
        self.scheduler = scheduler

    def on_epoch_begin(self, epoch: int) -> None:
        if epoch > 0 and hasattr(self.scheduler, "step"):
            self.scheduler.step()


class Curves(LoggerCallback):  # type: ignore[misc]
    """Keeps every step's loss and accuracy, and writes them out at the end."""

    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []

    def log_train_metrics(
        self, loss: float, acc: float, completed_batch: int, worker: int = 0
    ) -> None:
        self.steps.append({"step": completed_batch, "loss": loss, "accuracy": acc})

    def log_test_metrics(
        self, loss: float, acc: float, completed_batch: int, worker: int = 0
    ) -> None:
        print(f"after {completed_batch} steps: test loss {loss:.4f}, accuracy {acc:.2f}%")
        with EMetrics.open() as metrics:
            metrics.record(EMetrics.TEST_GROUP, completed_batch, {"loss": loss, "accuracy": acc})

    def on_train_end(self) -> None:
        Path(os.environ["RESULT_DIR"], "curves.json").write_text(json.dumps(self.steps))
        print(f"{len(self.steps)} steps; the models are in {os.environ['RESULT_DIR']}/model/train")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a CNN on Fashion-MNIST with FabricModel.")
    parser.add_argument("--epochs", type=int, default=pth_parameter_mgr.getEpoch())
    parser.add_argument("--engines", type=int, default=16)
    parser.add_argument("--workers", type=int, help="to start, unless under `ripstop run`")
    args = parser.parse_args()

    model = fashion_mnist.cnn()
    optimizer = pth_parameter_mgr.getOptimizer(model)
    fabric = FabricModel(
        model,
        get_datasets,
        nn.functional.cross_entropy,
        optimizer,
        driver_logger=Curves(),
        user_callback=Decay(pth_parameter_mgr.getLearningRate(optimizer)),
    )
    batch_size = pth_parameter_mgr.getTrainBatchSize()
    fabric.train(args.epochs, batch_size, args.engines, worker_num=args.workers)


if __name__ == "__main__":
    main()
