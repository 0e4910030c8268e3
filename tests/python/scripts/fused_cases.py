"""Workloads for train_workloads.py, in which the script meddles with a fused optimizer's state."""

import copy
import hashlib
import pickle

import probe
import torch
import zoo
from torch import nn, optim
from torch.nn import functional as F

import ripstop
from ripstop import fused, moments

STEPS = 12


def wide(width=70):
    """Its middle layer lies in several workers' slices."""
    return nn.Sequential(
        nn.Linear(6, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 3)
    )


def digest(state):
    tensors = [t for entry in state.values() for _, t in sorted(entry.items())]
    return hashlib.sha256(b"".join(t.contiguous().numpy().tobytes() for t in tensors)).hexdigest()


class Meddle(ripstop.Callback):
    def __init__(self, action):
        self.action = action

    def on_step_end(self, trainer, step):
        probe.note("loan", step=step.index, lent=moments.loan_of(trainer.optimizer) is not None)
        self.action(step.index, trainer.job.state)


def train(watch, model, optimizer, action=None, data=None, **options):
    callbacks = [watch(model), *([Meddle(action)] if action else [])]
    trainer = ripstop.Trainer(model, optimizer, F.cross_entropy, callbacks=callbacks, **options)
    trainer.fit(zoo.points(400) if data is None else data, batch_size=4, max_steps=STEPS)
    return model, [digest(optimizer.state_dict()["state"]), trainer.job.state]


def reads(watch):
    model = wide()
    optimizer = optim.AdamW(model.parameters())

    def action(step, seen):
        ways = {
            2: lambda: optimizer.state_dict()["state"],
            4: lambda: optimizer.state,
            6: lambda: copy.deepcopy(optimizer).state,
            8: lambda: pickle.loads(pickle.dumps(optimizer.state)),
        }
        if step in ways:
            seen[step] = digest(ways[step]())

    return train(watch, model, optimizer, action, clip_norm=0.1, checkpoint_every=5)


def writes(watch):
    model = wide()
    optimizer = optim.Adam(model.parameters(), weight_decay=0.1)

    def action(step, seen):
        if step == 2:
            optimizer.state[model[2].weight]["exp_avg"].data[::2] = 0
        elif step == 4:
            saved = copy.deepcopy(optimizer.state_dict())
            saved["state"][2]["exp_avg_sq"] *= 4
            optimizer.load_state_dict(saved)
        elif step == 6:
            model[2].weight.data.clamp_(-0.05, 0.05)
        elif step == 7:
            state = optimizer.state
            state[model[2].weight]["exp_avg"].neg_()
            optimizer.state = state
        elif step == 10:
            optimizer.state.clear()

    return train(watch, model, optimizer, action)


def hands_its_state_on(watch):
    model = wide()
    old, new = optim.AdamW(model.parameters()), optim.AdamW(model.parameters(), lr=0.01)
    train(watch, model, old)
    new.state = old.state  # While both refer to it, the core must keep it up to date.
    return train(watch, model, new)


def hooked_midway(watch):
    model = wide()
    optimizer = optim.AdamW(model.parameters())

    def action(step, seen):
        if step == 1:
            optimizer.register_step_post_hook(lambda *_: None)

    return train(watch, model, optimizer, action)


def keeps_references(watch):
    model = wide()
    optimizer, kept = optim.AdamW(model.parameters()), []
    ways = [
        (lambda: optimizer.state, lambda state: state[model[2].weight]["exp_avg"]),
        (lambda: optimizer.state[model[2].weight], lambda entry: entry["exp_avg"]),
        (lambda: optimizer.state[model[2].weight]["exp_avg"].view(-1), lambda flat: flat),
    ]

    def action(step, seen):
        keep, moment_in = ways[step // 4]
        if step % 4 == 1:
            kept.append(keep())
        elif step % 4 == 3:
            seen[step] = moment_in(kept.pop()).double().sum().item()

    return train(watch, model, optimizer, action)


def changes_what_is_trained(watch):
    model = wide()
    model[0].requires_grad_(False)
    optimizer = optim.SGD(model[2:].parameters(), lr=0.1, momentum=0.9, nesterov=True)

    def action(step, seen):
        if step == 2:
            model[0].requires_grad_(True)
            optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.01})
        elif step in (4, 6):
            model[2].requires_grad_(step == 6)
        elif step in (8, 9):
            optimizer.param_groups[0]["momentum"] = 0.5 * (step - 8)

    return train(watch, model, optimizer, action)


class Convolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(4000, 8)
        self.first = nn.Conv2d(8, 40, 3, padding=1).to(memory_format=torch.channels_last)
        self.rare = nn.Parameter(torch.zeros(1500))
        self.head = nn.Linear(40, 3)

    def forward(self, x):
        out = self.head(self.first(self.words(x).mT[..., None]).mean((2, 3)))
        return out * (1 + self.rare.mean()) if x[0, 0] < 3 else out


def has_gaps_and_strides(watch):
    model = Convolution()
    optimizer = optim.AdamW(model.parameters())
    return train(watch, model, optimizer, data=zoo.tokens(400), engines=5, checkpoint_every=5)


def long_update(watch):
    """A fault at "fuse" strikes just before the core's update, which takes many milliseconds."""
    apply = fused.FusedUpdate.apply

    def watched(*arguments):
        probe.reach("fuse")
        outcome = apply(*arguments)
        probe.note("fused", step=probe.step)
        return outcome

    fused.FusedUpdate.apply = watched
    model = wide(2500)
    return train(watch, model, optim.AdamW(model.parameters()), engines=3)


def hooked_on_the_leader(watch):
    model = wide()
    optimizer = optim.AdamW(model.parameters())

    def action(step, seen):
        if step == 2 and ripstop.is_leader():
            optimizer.register_step_post_hook(lambda *_: None)

    return train(watch, model, optimizer, action)
