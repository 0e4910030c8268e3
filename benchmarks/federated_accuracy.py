"""Reproduce NIID-Bench's FedAvg result on Fashion-MNIST with `federated.simulate`.

It takes about an hour of CPU time. Start it again with the same --dir, and it goes on.
"""

import argparse
import json
from pathlib import Path

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

import summary
from ripstop import federated

PUBLISHED = "88.09 ± 0.29"


class Lenet(federated.Plan):
    """Pooling before the ReLU is the same function, and with channels last it is faster."""

    def build_model(self) -> nn.Module:
        model = nn.Sequential(
            *(nn.Conv2d(1, 6, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
        )
        for weight in (p for p in model.parameters() if p.ndim == 4):
            weight.data = weight.data.to(memory_format=torch.channels_last)
        return model

    def build_optimizer(self, model: nn.Module) -> Optimizer:
        return torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=1e-5, fused=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--dir", type=Path, default="build/federated-accuracy")
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    source = federated.Source("mnist", options.data)
    images, labels = next(iter(DataLoader(source.load(test=True), 10_000)))
    torch.set_num_threads(1)

    @torch.no_grad()
    def test(last: federated.Round, model: nn.Module) -> None:
        right = int((model(images).argmax(1) == labels).sum())
        with (options.dir / "accuracy.jsonl").open("a") as notes:
            print(json.dumps([last.number, 100 * right / len(labels)]), file=notes)

    federated.simulate(
        Lenet,
        source,
        rounds=options.rounds,
        nodes=10,
        split=federated.Dirichlet(0.5, capped=True),
        training=federated.Training(epochs=10, batch_size=64),
        seed=options.seed,
        dir=options.dir,
        workers=options.workers,
        on_round=test,
    )
    by_round = dict(map(json.loads, (options.dir / "accuracy.jsonl").read_text().splitlines()))
    best, last = max(by_round, key=by_round.__getitem__), max(by_round)
    rows = [
        [f"best, in round {best}", f"{by_round[best]:.2f}", PUBLISHED],
        [f"after round {last}", f"{by_round[last]:.2f}", ""],
    ]
    print(summary.table(["test accuracy, %", "Ripstop", "Flower's NIID-Bench"], rows))
    print(f"\n{summary.machine()}")


if __name__ == "__main__":
    main()
