"""A user's own loop, with every source of randomness and a fault point at each stage.

It takes 13 steps an epoch, of which the last is short. The model's `uses` counts how often each
sample reached a committed gradient in each epoch.
"""

import random
import sys
import traceback

import numpy as np
import probe
import torch
from torch import nn
from torch.nn import functional as F

import ripstop

SAMPLES = 199
EPOCHS = 6


class Points(torch.utils.data.Dataset):
    def __init__(self, size, seed):
        self.x = torch.randn(size, 6, generator=torch.Generator().manual_seed(seed))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        probe.reach("load", [index])
        noise = torch.randn(6) + np.random.rand() + random.random()
        return index, self.x[index] + 0.1 * noise, self.x[index, :3].argmax()


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(6, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, 3)
        )
        self.tally = nn.Parameter(torch.zeros(SAMPLES))
        self.register_buffer("uses", torch.zeros(EPOCHS, SAMPLES))


class Average:
    """Carried state, which also lets a fault strike while state is given or received."""

    def __init__(self):
        self.loss = 0.0

    def state_dict(self):
        if any(frame.name == "capture" for frame in traceback.extract_stack()):
            probe.reach("give")
        return {"loss": self.loss}

    def load_state_dict(self, state):
        probe.reach("receive")
        self.loss = state["loss"]


def score(batch):
    probe.reach("evaluate")
    _, x, y = batch
    return {"loss": F.cross_entropy(model.net(x), y)}


def prelude(step):
    """Changes to the state before the inner loop, which a retry must not make twice."""
    match probe.option("prelude"):
        case "buffer":
            model.net[1].running_mean.add_(1)
        case "replaced":
            job.state["trace"] = job.state.get("trace", torch.zeros(2)) + 1
        case "moment" if step.index:
            optimizer.state[model.net[0].bias]["exp_avg"].mul_(0.5)
        case "group":
            group["eps"] *= 1.1


def compute(step, indices, x, y):
    samples = indices.tolist()
    probe.note("batch", step=step.index, samples=samples)
    tally = model.tally[indices].mean()
    loss = F.cross_entropy(model.net(x), y) + tally - tally.detach()
    if probe.reach("loss", samples):
        loss = loss * float("nan")
    loss.register_hook(lambda _: (probe.reach("backward", samples), None)[1])
    step.backward(loss)
    probe.reach("computed")


def update(step):
    probe.reach("commit")
    shares = model.tally.grad
    model.uses[step.epoch] += shares * shares.count_nonzero()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    if probe.reach("spoil"):
        model.net[3].bias.grad[0] = float("nan")
    optimizer.step()
    probe.reach("update")
    scheduler.step()
    group["weight_decay"] *= 0.99
    losses.append(step.loss)
    average.loss = 0.9 * average.loss + 0.1 * float(step.loss)
    job.state["steps"] = job.state.get("steps", 0) + 1
    with torch.no_grad():
        model.net[3].bias += 1e-3 * torch.randn(3)
        if probe.reach("drift"):
            model.net[3].weight[0, 0] += 1


probe.reach("start")
probe.note("set-up", threads=torch.get_num_threads())
print(f"worker {probe.WORKER} has arguments {sys.argv[1:]}", flush=True)
ripstop.seed(0)
model = Model(probe.option("width", 16))
optimizer = torch.optim.AdamW(model.net.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [10, 25, 40], gamma=0.5)
average = Average()
train_set = Points(probe.option("samples", SAMPLES), probe.option("data_seed", 1))
val_set = Points(37, 2)
job = ripstop.Job(
    model,
    optimizer,
    engines=probe.option("engines", 4),
    seed=probe.option("seed", 0),
    checkpoint_every=probe.option("checkpoint_every"),
    exact=probe.option("exact", True),
    state={"scheduler": scheduler, "average": average},
)
group, losses = optimizer.param_groups[0], job.state.setdefault("losses", [])
for step in job.steps(
    train_set,
    batch_size=probe.option("batch_size", 4),
    epochs=probe.option("epochs", 4),
    max_steps=probe.option("max_steps"),
    loader_workers=probe.option("loader_workers", 0),
):
    probe.step = step.index
    probe.reach("begin")
    prelude(step)
    for batch in step:
        compute(step, *batch)
    update(step)
    if step.ends_epoch:
        job.state[f"val_{step.epoch}"] = float(job.evaluate(val_set, score, batch_size=5)["loss"])
    if probe.reach("stop"):
        job.stop()
    if step.index == probe.option("break_at") or probe.reach("break"):
        break

probe.reach("end")
if "trace" in job.state:
    job.state["trace"] = job.state["trace"].tolist()
probe.note(
    "result",
    leader=ripstop.is_leader(),
    threads=torch.get_num_threads(),
    outcome={"digest": ripstop.digest(model), "average": average.loss, **job.state},
)
