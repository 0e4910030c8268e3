"""Starts its own workers, with classes and functions that only `__main__` has."""

import probe
import torch
from torch import nn
from torch.nn import functional as F

import ripstop
from workloads import uneven_stream


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        hidden = nn.utils.parametrizations.weight_norm(nn.Linear(6, 9))
        self.layers = nn.Sequential(hidden, nn.BatchNorm1d(9), nn.Dropout(0.1), nn.Linear(9, 3))

    def forward(self, x):
        return self.layers(x)


class Watch(ripstop.Callback):
    def on_step_end(self, trainer, step):
        probe.step = step.index
        probe.reach("update")

    def on_train_end(self, trainer):
        model.layers[3].bias.data += 1


def loss_fn(logits, y):
    probe.step = scheduler.last_epoch
    probe.reach("loss")
    return F.cross_entropy(logits, y)


ripstop.seed(0)
model = Net()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
trainer = ripstop.Trainer(
    model, optimizer, loss_fn, engines=4, scheduler=scheduler, callbacks=[Watch()]
)
x = torch.randn(20, 6)
data, val_set = uneven_stream(), list(zip(x, x[:, :3].argmax(1), strict=True))
sampler = torch.utils.data.RandomSampler(val_set, generator=torch.Generator().manual_seed(1))
histories, error = [], None
try:
    for steps, workers in probe.option("fits"):
        source = {"train_set": data}
        if probe.option("sampled"):
            source = {"train_set": val_set, "sampler": sampler}
        options = {"val_set": val_set, "batch_size": 4, "max_steps": steps, "workers": workers}
        histories.append([trainer.fit(**source, **options), torch.rand(1).item()])
except (ripstop.JobFailed, KeyboardInterrupt) as caught:
    error = repr(caught)
moments = [state["exp_avg"].tolist() for state in optimizer.state.values()]
outcome = [ripstop.digest(model), moments, scheduler.last_epoch, optimizer.param_groups[0]["lr"]]
probe.note("result", outcome=[outcome, histories, trainer.best and trainer.best.step], error=error)
