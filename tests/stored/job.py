"""The jobs of the samples. With `stop`, one ends after seven steps as by `ripstop stop`.

Their data are whole numbers, so that a resume recognises them on any machine.
"""

import os
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import ripstop
from ripstop import session

kind, *flags = sys.argv[1:]
inputs = (torch.arange(180).view(60, 3) * 7 % 11 - 5).float()
data = TensorDataset(inputs, (inputs.sum(1) > 0).long())


class Shard:
    def __init__(self, engine, engines):
        self.next, self.stride = engine, engines

    def __iter__(self):
        while self.next < len(data):
            self.next += self.stride
            yield data[self.next - self.stride]

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Stopper(ripstop.Callback):
    def on_step_end(self, trainer, step):
        trainer.job.state["seen"] = [*trainer.job.state.get("seen", []), step.index]
        if "stop" in flags and step.index == 6:
            session.current().worker.request_stop("stopped for a sample")


class Counter(ripstop.Monitor):
    steps = 0

    def on_step(self, event):
        self.steps += 1

    def on_train_end(self):
        Path(os.environ["RIPSTOP_RUN_DIR"], "monitored").write_text(str(self.steps))

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 2))
for number, parameter in enumerate(model.parameters()):
    parameter.data = ((torch.arange(parameter.numel()) + number) % 5 / 4 - 0.5).view_as(parameter)
model[0].bias.requires_grad_(False)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01, eps=1e-3)
trainer = ripstop.Trainer(
    model,
    optimizer,
    nn.functional.cross_entropy,
    engines=2,
    scheduler=torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 9], 0.5),
    callbacks=[Stopper()],
    monitors=[Counter()] if kind == "trainer" else [],
    stages=2 if kind == "stages" else 1,
)
train_set = ripstop.Stream(Shard) if kind == "stream" else data
history = trainer.fit(train_set, data, batch_size=6, epochs=3)
assert len(history) == 3 and trainer.job.state["seen"] == list(range(15))
