"""A Trainer that fits twice on an unseeded split, and unfreezes layers along the way.

Each epoch has 10 steps. The first `fit` takes steps 0 to 19, and the second 20 to 49.
"""

import os
import random

import numpy as np
import probe
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset, random_split

import ripstop


class Unfreeze(ripstop.Callback):
    def __init__(self):
        self.steps = 0

    def on_step_end(self, trainer, step):
        probe.step = step.index
        probe.reach("step_end")
        self.steps += 1
        if step.index == 5:
            model[2].requires_grad_(True)
        if step.index == 33:
            model[0].requires_grad_(True)
            optimizer.add_param_group({"params": list(model[0].parameters()), "lr": 0.003})

    def on_eval_end(self, trainer, metrics):
        probe.reach("eval_end")

    def on_epoch_end(self, trainer, epoch):
        probe.reach("epoch_end")

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


start = [torch.rand(1).item(), np.random.rand(), random.random(), hash("ripstop")]
probe.note("start", draws=start, environment=sorted(os.environ), group=os.getpgid(0))
x = torch.randn(200, 6)
train_set, val_set = random_split(TensorDataset(x, x[:, :3].argmax(1)), [157, 43])
model = nn.Sequential(
    nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 16), nn.Dropout(0.1), nn.Linear(16, 3)
)
model[:3].requires_grad_(False)
probe.note("initial", digests=[ripstop.digest(model[layer]) for layer in (0, 2)])
optimizer = torch.optim.AdamW(model[2:].parameters(), lr=0.01)
unfreeze = Unfreeze()
trainer = ripstop.Trainer(
    model, optimizer, F.cross_entropy, engines=4, clip_norm=1.0, callbacks=[unfreeze]
)

first = list(trainer.fit(train_set, val_set, batch_size=4, epochs=2))
digests = [ripstop.digest(model[layer]) for layer in (0, 2)]
probe.reach("between")
with torch.no_grad():
    model[4].weight += 0.01 * torch.randn(3, 16)
second = trainer.fit(train_set, val_set, batch_size=4, epochs=3)
predictions = trainer.job.evaluate(
    val_set, lambda batch: {"logits": model(batch[0])}, batch_size=5, gather=True
)
outcome = {
    "digest": ripstop.digest(model),
    "first": first,
    "second": second,
    "after_first": digests,
    "after_second": [ripstop.digest(model[layer]) for layer in (0, 2)],
    "steps": unfreeze.steps,
    "best": [trainer.best.epoch, trainer.best.step, trainer.best.value],
    "logits": predictions["logits"].tolist(),
}
probe.note("result", outcome=outcome)
