"""An ordinary Horovod script that trains a CNN on Fashion-MNIST. It knows nothing of Ripstop.

ripstop launch -np 2 python examples/horovod_torch.py
"""

import argparse
import gzip
import itertools
from pathlib import Path

import horovod.torch as hvd
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset


def find_data(folder: Path) -> Path:
    """Return `folder` if it exists, else the folder of torchvision's download."""
    if folder.is_dir():
        return folder
    from torchvision.datasets import FashionMNIST

    if hvd.local_rank() == 0:
        FashionMNIST("data", download=True)
    hvd.barrier()
    return Path("data/FashionMNIST/raw")


def load(folder: Path, split: str) -> TensorDataset:
    """Read the images and the labels of a split, "train" or "t10k"."""
    images, labels = (
        torch.frombuffer(bytearray(gzip.decompress(path.read_bytes())), dtype=torch.uint8)
        for path in sorted(folder.glob(f"{split}-*-ubyte.gz"))
    )
    return TensorDataset(images[16:].view(-1, 1, 28, 28) / 127.5 - 1, labels[8:].long())


def cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for channels in (1, 16), (16, 32):
        layers += [nn.Conv2d(*channels, 5), nn.GELU(), nn.AvgPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 128), nn.GELU(), nn.Linear(128, 10))


def accuracy(model: nn.Module, test_set: TensorDataset) -> float:
    """Each rank tests a share of the images."""
    share = Subset(test_set, range(hvd.rank(), len(test_set), hvd.size()))
    with torch.no_grad():
        right = sum((model(x).argmax(1) == y).sum() for x, y in DataLoader(share, batch_size=500))
    return float(hvd.allreduce(right, name="right", op=hvd.Sum)) / len(test_set)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a CNN on Fashion-MNIST with Horovod.")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--steps", type=int, help="end each epoch after so many")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--save", type=Path, help="a file for the final weights")
    args = parser.parse_args()

    hvd.init()
    torch.set_num_threads(1)
    torch.manual_seed(hvd.rank())
    folder = find_data(args.data)
    train_set, test_set = load(folder, "train"), load(folder, "t10k")
    sampler = DistributedSampler[int](train_set, num_replicas=hvd.size(), rank=hvd.rank())
    loader = DataLoader(train_set, batch_size=32, sampler=sampler)

    model = cnn()
    sgd = torch.optim.SGD(model.parameters(), lr=0.02 * hvd.size(), momentum=0.9)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(sgd, root_rank=0)
    optimizer = hvd.DistributedOptimizer(sgd, named_parameters=model.named_parameters())

    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for x, y in itertools.islice(loader, args.steps):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        score = accuracy(model, test_set)
        if hvd.rank() == 0:
            print(f"epoch {epoch}: test accuracy {score:.2%}")
    if args.save and hvd.rank() == 0:
        torch.save(model.state_dict(), args.save)


if __name__ == "__main__":
    main()
