"""Jobs as people have them. Each function trains one, and returns its models and its results.

Every job takes at least 9 steps, in epochs of more than 3. `watch` lets a test's faults strike.
"""

import os
import random

import numpy as np
import torch
import zoo
from torch import nn
from torch.nn import functional as F
from torch.utils.data import WeightedRandomSampler

import ripstop


def trainer_for(model, watch, *, callbacks=(), loss_fn=F.cross_entropy, **options):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
    options = {"engines": 4, "seed": 0, "callbacks": [watch(model), *callbacks]} | options
    return ripstop.Trainer(model, optimizer, loss_fn, **options)


def fitted(watch, data, val_set=None, **options):
    model = zoo.mlp(nn.Dropout(0.1), nn.BatchNorm1d(9))
    return model, trainer_for(model, watch).fit(data, val_set, **options)


class Shard:
    """Of `length` noisy points. `starts` lists the positions at which it began to be read."""

    def __init__(self, number, length, starts=None):
        self.number, self.length, self.position = number, length, 0
        self.epoch = 0
        self.starts = [] if starts is None else starts

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.starts.append(self.position)
        while self.position < self.length:
            x = torch.randn(6) + np.random.rand() + random.random() + self.epoch
            self.position += 1
            yield self.sample(x)

    def sample(self, x):
        return x, x[:3].argmax()

    def state_dict(self):
        return {"position": torch.tensor(self.position)}

    def load_state_dict(self, state):
        self.position = int(state["position"])


def uneven_stream(lengths=(10, 28, 0, 18)):
    return ripstop.Stream(lambda engine, _: Shard(engine, lengths[engine]))


def weighted_sampler(watch):
    sampler = WeightedRandomSampler(range(1, 46), 70)
    return fitted(watch, zoo.points(), batch_size=4, epochs=2, sampler=sampler)


def sampler_with_its_own_generator(watch):
    generator = torch.Generator().manual_seed(5)
    sampler = WeightedRandomSampler(range(1, 46), 32, generator=generator)
    model, data = zoo.mlp(), zoo.points()
    trainer = trainer_for(model, watch)
    return model, [trainer.fit(data, batch_size=2, epochs=n, sampler=sampler) for n in (1, 2)]


def sampler_that_follows_the_loss(watch):
    model, data = zoo.mlp(), zoo.points()
    sampler = WeightedRandomSampler([1.0] * 45, 32)

    class Mining(ripstop.Callback):
        def on_step_end(self, trainer, step):
            sampler.weights = F.cross_entropy(model(x), y, reduction="none").detach()

        def state_dict(self):
            return {"weights": sampler.weights}

        def load_state_dict(self, state):
            sampler.weights = state["weights"]

    x, y = data.tensors
    trainer = trainer_for(model, watch, callbacks=[Mining()])
    return model, trainer.fit(data, batch_size=2, epochs=3, sampler=sampler)


def fickle_sampler(watch):
    class Fickle:
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter(random.Random(self.epoch * os.getpid()).sample(range(45), 44))

    return fitted(watch, zoo.points(), batch_size=4, epochs=2, sampler=Fickle())


class ByLength:
    """Batches of 2 to 5 samples, whose number differs between epochs."""

    def __iter__(self):
        order = sorted(range(70), key=lambda index: index % 7 + random.random())
        while len(order) > 5:
            size = random.randint(2, 5)
            yield order[:size]
            order = order[size:]
        yield [*order, 0]


def batch_sampler(watch):
    return fitted(watch, zoo.points(70), epochs=2, batch_sampler=ByLength(), loader_workers=1)


def stream(watch):
    model, data = zoo.mlp(nn.BatchNorm1d(9)), uneven_stream()
    trainer = trainer_for(model, watch)
    first = trainer.fit(data, batch_size=4, max_steps=1)
    second = trainer.fit(data, uneven_stream(), batch_size=4, epochs=2, loader_workers=2)
    return model, [first, second]


def step_limits(watch):
    return fitted(watch, zoo.points(64), zoo.points(), batch_size=4, max_steps=11, eval_every=3)


def growing_engines(watch):
    model = zoo.mlp()
    trainer = trainer_for(model, watch, engines=lambda epoch: [2, 5, 3][epoch])
    return model, trainer.fit(zoo.points(), batch_size=5, epochs=3)


def gan_parts():
    models = [
        zoo.mlp(nn.BatchNorm1d(9)),
        nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)),
    ]
    return models, [torch.optim.Adam(model.parameters(), lr=0.01) for model in models]


def gan_losses(generator, critic, batch):
    real, fake = batch[0][:, :3], generator(torch.randn_like(batch[0]))
    critic_loss = F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()
    return F.softplus(-critic(fake)).mean(), critic_loss


def gan_with_two_passes(watch):
    models, optimizers = gan_parts()
    watcher = watch(models[0])
    job = ripstop.Job(models, optimizers, engines=4, seed=0)
    for step in job.steps(uneven_stream(), batch_size=4, epochs=2):
        for turn in (1, 0):
            for batch in step:
                step.backward(gan_losses(*models, batch)[turn])
            optimizers[turn].step()
        watcher.on_step_end(None, step)
    return models, None


def gan_with_alternating_steps(watch):
    models, optimizers = gan_parts()

    def step_fn(batch, step):
        turn = step.index % 2
        loss = gan_losses(*models, batch)[turn]
        step.backward(loss, inputs=models[turn].parameters())
        return {("generator", "critic")[turn]: loss}

    schedulers = [torch.optim.lr_scheduler.ExponentialLR(o, 0.9) for o in optimizers]
    trainer = ripstop.Trainer(
        models,
        optimizers,
        engines=4,
        seed=0,
        scheduler=schedulers,
        clip_norm=1.0,
        step_fn=step_fn,
        eval_fn=lambda batch: gan_losses(*models, batch)[0],
        callbacks=[watch(models[0])],
    )
    return models, trainer.fit(zoo.points(64), zoo.points(), batch_size=4, epochs=3)


def averaging_and_early_stopping(watch):
    model = zoo.mlp(nn.BatchNorm1d(9))
    average = ripstop.AveragedWeights(model, decay=0.8)
    callbacks = [average, ripstop.EarlyStopping(patience=4, min_delta=10)]
    trainer = trainer_for(model, watch, callbacks=callbacks)
    history = trainer.fit(zoo.points(64), zoo.points(), batch_size=4, epochs=9, eval_every=2)
    assert history[-1]["step"] == 9
    return [model, average.model], history


def f1(logits, targets):
    guessed, true = logits.argmax(1) == 0, targets == 0
    return 2 * (guessed & true).sum() / (guessed.sum() + true.sum())


def auc(logits, targets):
    scores = logits.softmax(1)[:, 0]
    return (scores[targets == 0, None] > scores[targets != 0]).double().mean()


def custom_step_and_metrics(watch):
    model = zoo.mlp()

    def step_fn(batch, step):
        logits = model(batch[0] + 0.1 * torch.randn_like(batch[0]))
        penalty = logits.square().mean()
        loss = F.cross_entropy(logits, batch[1]) + 0.1 * penalty
        return {"loss": loss, "outputs": logits, "penalty": penalty}

    metrics = {name: ripstop.Metric(fn, gather=True) for name, fn in (("f1", f1), ("auc", auc))}
    trainer = trainer_for(model, watch, step_fn=step_fn, metrics=metrics, keep_best="auc")
    history = trainer.fit(zoo.points(64), zoo.points(), batch_size=4, epochs=3)
    return model, [history, trainer.best.step]


def bf16(watch):
    model = zoo.mlp(nn.Dropout(0.1))
    trainer = trainer_for(model, watch, precision="bf16")
    return model, trainer.fit(zoo.points(64), zoo.points(), batch_size=4, epochs=3)


def steep_loss(logits, y):
    """It overflows in fp16 until the scale has been halved several times."""
    return 300 * F.cross_entropy(logits, y)


def fp16(watch):
    model = zoo.mlp(nn.Dropout(0.1))
    trainer = trainer_for(model, watch, precision="fp16", loss_fn=steep_loss, engines=2)
    return model, trainer.fit(zoo.points(64), batch_size=8, epochs=4)


def compiled(watch):
    model = torch.compile(zoo.mlp(nn.Dropout(0.1)))
    return model, trainer_for(model, watch).fit(zoo.points(62), batch_size=4, epochs=3)
