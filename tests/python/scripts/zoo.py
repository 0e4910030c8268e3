"""Models, optimizers and schedulers that must just work, each a small training problem."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import Dataset, TensorDataset

EPOCHS = 3


def classify(model, batch):
    x, y = batch
    return F.cross_entropy(model(x), y)


def sgd(model):
    return optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)


@dataclass
class Case:
    model: nn.Module
    data: Dataset
    loss: Callable = classify
    weight: Callable | None = None
    optimizer: Callable = sgd
    scheduler: Callable | None = None
    engines: int = 4
    batch_size: int = 4
    tolerance: float | None = None


def points(size=45, dtype=torch.float32):
    x = torch.randn(size, 6, dtype=dtype)
    return TensorDataset(x, x[:, :3].argmax(1))


def mlp(*middle, bias=True):
    return nn.Sequential(nn.Linear(6, 9, bias), *middle, nn.Tanh(), nn.Linear(9, 3, bias))


def tokens(size=45):
    x = torch.randint(40, (size, 5))
    return TensorDataset(x, x[:, 0] % 3)


class Augmented(Dataset):
    def __init__(self):
        self.points = points()

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        x, y = self.points[index]
        return x + torch.rand(6) + np.random.rand() + random.random(), y


class Experts(nn.Module):
    """`rare` sees only a few samples, so that whole steps go without it, and `idle` sees none."""

    def __init__(self):
        super().__init__()
        self.common, self.rare, self.idle = mlp(), mlp(), mlp()

    def forward(self, x):
        chosen = x[:, :1] == 3
        return self.common(x) + chosen * self.rare(x) if chosen.any() else self.common(x)


class Recomputed(nn.Module):
    def __init__(self, reentrant, *middle):
        super().__init__()
        self.first, self.rest, self.reentrant = nn.Linear(6, 6), mlp(*middle), reentrant

    def forward(self, x):
        return checkpoint(self.rest, self.first(x), use_reentrant=self.reentrant)


def two_passes():
    def loss(model, batch):
        x, y = batch
        return classify(model, (x, y)) + classify(model, (-2 * x, y))

    return Case(mlp(nn.BatchNorm1d(9)), points(47), loss)


def frozen():
    model = mlp()
    model[0].requires_grad_(False)
    return Case(model, points())


def unused():
    data = points()
    data.tensors[0][[6, 44], 0] = 3
    return Case(Experts(), data)


def language_model():
    return nn.Sequential(nn.Embedding(40, 8), nn.Tanh(), nn.Linear(8, 40))


def predict_tokens(model, batch):
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


def tied():
    model = language_model()
    model[2].weight = model[0].weight
    return Case(model, TensorDataset(*torch.randint(40, (2, 45, 5))), predict_tokens)


def uneven_tokens():
    x, y = torch.randint(40, (2, 45, 5))
    y[:, 1:][torch.rand(45, 4) < 0.5] = -100
    y[:4] = y[24:28] = -100
    return Case(
        language_model(), TensorDataset(x, y), predict_tokens, lambda b: int((b[1] >= 0).sum())
    )


def sparse(optimizer):
    model = nn.EmbeddingBag(40, 3, sparse=True).double()
    return Case(model, tokens(), optimizer=lambda model: optimizer(model.parameters(), lr=0.05))


def sparse_and_dense():
    model = nn.Sequential(nn.Embedding(40, 4, sparse=True), nn.Flatten(), nn.Linear(20, 3))
    return Case(model, tokens(), optimizer=lambda model: optim.SGD(model.parameters(), lr=0.1))


def channels_last():
    model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Tanh(), nn.Flatten(), nn.Linear(60, 3))
    data = TensorDataset(torch.randn(45, 3, 6, 5), torch.randint(3, (45,)))
    return Case(model.to(memory_format=torch.channels_last), data)


def fused_channels_last():
    case = channels_last()
    case.optimizer = lambda model: optim.SGD(model.parameters(), 0.05, momentum=0.9, fused=True)
    return case


def groups():
    def optimizer(model):
        first = {"params": model[0].parameters(), "lr": 0.2, "momentum": 0.5}
        return optim.SGD([first, {"params": model[2].parameters()}], lr=0.01)

    return Case(mlp(), points(), optimizer=optimizer)


def dict_batches():
    data = [{"inputs": {"x": x}, "label": y, "name": "point"} for x, y in points()]
    return Case(mlp(), data, lambda model, b: classify(model, (b["inputs"]["x"], b["label"])))


def with_optimizer(kind, **options):
    return Case(
        mlp(bias=False).double(),
        points(dtype=torch.float64),
        optimizer=lambda model: kind(model.parameters(), **options),
        tolerance=0.02 if kind.__name__ == "Muon" else None,  # It works in bfloat16.
    )


def with_scheduler(scheduler):
    return Case(mlp(), points(), scheduler=scheduler)


def two_schedulers(optimizer):
    return [lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.MultiStepLR(optimizer, [2, 7])]


# No plain loop draws the same random numbers as these.
RANDOM = {
    "dropout": lambda: Case(mlp(nn.Dropout(0.3)), points()),
    "augmentation": lambda: Case(mlp(), Augmented()),
    "recomputed_dropout": lambda: Case(Recomputed(False, nn.Dropout(0.3)), points()),
}
# A plain loop equals these only if it takes the same micro-batches.
NORMALISED = {
    "batch_norm": lambda: Case(mlp(nn.BatchNorm1d(9)), points(47)),
    "cumulative_batch_norm": lambda: Case(mlp(nn.BatchNorm1d(9, momentum=None)), points(47)),
    "batch_norm_with_two_passes": two_passes,
}
MODELS = {
    **RANDOM,
    **NORMALISED,
    "frozen": frozen,
    "unused": unused,
    "tied": tied,
    "recomputed": lambda: Case(Recomputed(False), points()),
    "recomputed_reentrant": lambda: Case(Recomputed(True), points()),
    "sparse_adam": partial(sparse, optim.SparseAdam),
    "sparse_adagrad": partial(sparse, optim.Adagrad),
    "sparse_and_dense": sparse_and_dense,
    "channels_last": channels_last,
    "fused_channels_last": fused_channels_last,
    "float64": lambda: Case(mlp().double(), points(dtype=torch.float64), tolerance=1e-12),
    "bfloat16": lambda: Case(mlp().bfloat16(), points(dtype=torch.bfloat16), tolerance=0.02),
    "groups": groups,
    "dict_batches": dict_batches,
    "uneven_tokens": uneven_tokens,
    "less_than_a_batch": lambda: Case(mlp(), points(6)),
    "one_sample": lambda: Case(mlp(), points(1)),
    "prime_size": lambda: Case(mlp(), points(53)),
    "1_engine": lambda: Case(mlp(), points(13), engines=1),
    "7_engines": lambda: Case(mlp(), points(67), engines=7),
    "100_engines": lambda: Case(mlp(), points(131), engines=100, batch_size=1),
}
OPTIMIZERS = {
    **{
        name: partial(with_optimizer, getattr(optim, name))
        for name in (
            *("ASGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW"),
            *("Adamax", "Muon", "NAdam", "RAdam", "RMSprop", "Rprop"),
        )
    },
    "fused_AdamW": partial(with_optimizer, optim.AdamW, fused=True, amsgrad=True),
    "tensor_rate": lambda: with_optimizer(optim.Adam, lr=torch.tensor(0.01)),
}
SCHEDULERS = {
    name: partial(with_scheduler, scheduler)
    for name, scheduler in {
        "MultiStepLR": lambda o: lr_scheduler.MultiStepLR(o, [2, 7]),
        "LambdaLR": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
        "OneCycleLR": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=10),
        "CyclicLR": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2, mode="triangular2"),
        "WarmRestarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2, 2),
        "SequentialLR": lambda o: lr_scheduler.SequentialLR(o, two_schedulers(o), [5]),
        "ChainedScheduler": lambda o: lr_scheduler.ChainedScheduler(two_schedulers(o)),
        "ReduceLROnPlateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, "max", 0.5, 1),
        "SWALR": lambda o: optim.swa_utils.SWALR(o, 0.01, 8),
    }.items()
}
CASES = MODELS | OPTIMIZERS | SCHEDULERS


def build(name):
    torch.default_generator.manual_seed(0)
    case = CASES[name]()
    optimizer = case.optimizer(case.model)
    return case, optimizer, case.scheduler and case.scheduler(optimizer)


def update(optimizer, scheduler, loss):
    optimizer.step()
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        scheduler.step(loss)
    elif scheduler:
        scheduler.step()
