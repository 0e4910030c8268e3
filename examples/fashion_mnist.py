"""Train a small CNN on Fashion-MNIST. The digest is the same on any number of workers.

python examples/fashion_mnist.py
ripstop run -n 2 examples/fashion_mnist.py
"""

import argparse
import fcntl
import gzip
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import ripstop

DEBIAN_DATA = Path("/usr/share/datasets/fashion-mnist")
DOWNLOADS = Path(__file__).resolve().parent.parent / "data"


def find_data() -> Path:
    """Return the folder of Debian's dataset-fashion-mnist, else of torchvision's download."""
    if DEBIAN_DATA.is_dir():
        return DEBIAN_DATA
    from torchvision.datasets import FashionMNIST

    DOWNLOADS.mkdir(exist_ok=True)
    with (DOWNLOADS / "download.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # One worker downloads; the others wait for it.
        return Path(FashionMNIST(DOWNLOADS, download=True).raw_folder)


def load(folder: Path, split: str) -> TensorDataset:
    """Read the normalised images and the labels of a split, "train" or "t10k"."""

    def read(name: str, header_bytes: int) -> torch.Tensor:
        data = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=header_bytes)

    images = read("images-idx3", 16).view(-1, 1, 28, 28).float().div_(255).sub_(0.286).div_(0.353)
    return TensorDataset(images, read("labels-idx1", 8).long())


def cnn() -> nn.Module:
    """Build the model: two convolutions and two linear layers, 1.2 M parameters."""
    return nn.Sequential(
        nn.Conv2d(1, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Dropout(0.25),
        nn.Flatten(),
        nn.Linear(9216, 128),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Linear(128, 10),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small CNN on Fashion-MNIST.")
    parser.add_argument("--epochs", type=int, default=1)
    args = parser.parse_args()

    ripstop.seed(0)
    folder = find_data()
    train_set, test_set = load(folder, "train"), load(folder, "t10k")
    model = cnn()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    # The global batch is 8 engines of 24 images, however many workers share them.
    trainer = ripstop.Trainer(model, optimizer, nn.functional.cross_entropy, engines=8)
    history = trainer.fit(train_set, test_set, batch_size=24, epochs=args.epochs)

    if ripstop.is_leader():
        print(f"test accuracy   {history[-1]['val_accuracy']:.2%}")
        print(f"weights digest  {ripstop.digest(model)}")


if __name__ == "__main__":
    main()
