"""The models and the synthetic data that every contender trains on."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, default_collate

Sample = tuple[Tensor, Tensor]

VOCABULARY = 50_265
POOL_SAMPLES = 8192
EPOCH_SAMPLES = 4_000_000  # No benchmark reaches the end of an epoch, and its checkpoint.


class Synthetic(Dataset[Sample]):
    """One very long epoch that cycles through a pool of random samples."""

    def __init__(self, inputs: Tensor, targets: Tensor) -> None:
        self.inputs = inputs
        self.targets = targets

    def __len__(self) -> int:
        return EPOCH_SAMPLES

    def __getitem__(self, index: int) -> Sample:
        return self.inputs[index % POOL_SAMPLES], self.targets[index % POOL_SAMPLES]


class Encoder(nn.Module):
    """A small transformer that classifies a sequence of tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 256)
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(4))
        )
        self.head = nn.Linear(256, 2)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.layers(self.embedding(tokens)).mean(dim=1))
        return logits


def cnn() -> nn.Module:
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


def mlp(width: int = 2048) -> nn.Module:
    return nn.Sequential(
        nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
    )


@dataclass(frozen=True)
class Workload:
    """A model, a way to draw inputs for it, and the size of a micro-batch."""

    make_model: Callable[[], nn.Module]
    make_inputs: Callable[[int], Tensor]
    classes: int
    batch_size: int

    def build(self) -> tuple[nn.Module, Synthetic]:
        """Return the model and the data set, the same in every process."""
        torch.manual_seed(0)
        targets = torch.randint(self.classes, (POOL_SAMPLES,))
        return self.make_model(), Synthetic(self.make_inputs(POOL_SAMPLES), targets)

    def micro_batches(
        self, dataset: Synthetic, *, rank: int, workers: int, first_step: int = 0
    ) -> Iterator[Sample]:
        """Yield one rank's share, fetched sample by sample and collated as a loader would."""
        for index in itertools.count(first_step * workers + rank, workers):
            start = index * self.batch_size
            x, y = default_collate([dataset[start + i] for i in range(self.batch_size)])
            yield x, y


WORKLOADS = {
    "cnn": Workload(cnn, lambda n: torch.randn(n, 1, 28, 28), classes=10, batch_size=48),
    "mlp": Workload(mlp, lambda n: torch.randn(n, 784), classes=10, batch_size=64),
    "encoder": Workload(
        Encoder, lambda n: torch.randint(VOCABULARY, (n, 64)), classes=2, batch_size=8
    ),
}
SMALL_MLP = "small mlp"
"""It has a tenth of `mlp`'s parameters."""
ALL_WORKLOADS = WORKLOADS | {SMALL_MLP: replace(WORKLOADS["mlp"], make_model=lambda: mlp(462))}
