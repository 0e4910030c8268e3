"""Plans for the tests. A node knows itself by its data's file, and `args` tell it what to do."""

import os
import signal
import time
from pathlib import Path

import torch
from torch import nn

from ripstop import federated

LEARNING_RATE = 0.125


def small_model(width=8):
    layers = nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout(0.25), nn.Linear(width, 2)
    return nn.Sequential(*layers)


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


class Small(federated.Plan):
    """`args["faults"]` has a word by node. `args["gate"]` is a folder for signs to the test."""

    def build_model(self):
        model = small_model(self.args.get("width", 8))
        model.register_buffer("ballast", torch.zeros(self.args.get("ballast", 1)))
        return model

    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), LEARNING_RATE)

    def load_data(self, source):
        self.source, self.node = source, source.path.stem[-1]
        return source.load()

    def finish(self, model):
        gate = Path(self.args.get("gate", "/nonexistent"))
        if (gate / f"hold-{self.node}").exists():
            (gate / f"held-{self.node}").write_text(str(os.getpid()))
            wait_for(gate / f"go-{self.node}")
        match self.args.get("faults", {}).get(self.node):
            case "nan":
                model[0].bias.data[1] = torch.nan
            case "huge":
                model.ballast += 1e10
            case "name":
                model.extra = nn.Linear(1, 1)
            case "shape":
                model[3] = nn.Linear(8, 3)
            case "size":
                model.ballast = torch.zeros(1 << 20)
            case "raise":
                raise KeyError(f"{self.source.path} has {self.source.texts(0)}")
            case "exit":
                raise SystemExit(str(self.source.path))
            case "crash":
                os.kill(os.getpid(), signal.SIGSEGV)
            case "column":
                self.source.columns("age")


class Line(federated.Plan):
    """Without any randomness, if a batch has all of a node's samples."""

    def build_model(self):
        return nn.Linear(3, 2).double()

    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), LEARNING_RATE, self.args.get("momentum", 0))

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0].double()), batch[1])
