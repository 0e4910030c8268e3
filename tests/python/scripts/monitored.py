"""A Trainer with a validation, and a monitor whose state is the steps that it has seen."""

import probe
import torch
from torch import nn

import ripstop


class Watch(ripstop.Callback):
    def on_step_end(self, trainer, step):
        probe.step = step.index
        probe.reach("update")


class Seen(ripstop.Monitor):
    def __init__(self):
        self.steps = []

    def on_step(self, event):
        if not self.steps:
            probe.note("first step")
        self.steps.append(event["step"])

    def state_dict(self):
        return self.steps

    def load_state_dict(self, state):
        self.steps = state


ripstop.seed(0)
data = torch.utils.data.TensorDataset(torch.randn(80, 4), torch.randint(3, (80,)))
model, seen = nn.Linear(4, 3), Seen()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
trainer = ripstop.Trainer(
    model, optimizer, nn.CrossEntropyLoss(), callbacks=[Watch()], monitors=[seen]
)
history = trainer.fit(data, data, batch_size=2, epochs=4)
with ripstop.once("the end") as mine:
    if mine:
        probe.note("once")
probe.note("result", outcome={"history": history, "seen": seen.steps})
