"""A long job of short steps, with dropout, buffers, a scheduler and evaluations."""

import sys

import torch
from torch import nn
from torch.utils.data import TensorDataset

import ripstop

stages, epochs = map(int, sys.argv[1:])
ripstop.seed(0)
inputs = torch.randn(1990, 16)
data = TensorDataset(inputs, inputs[:, :4].argmax(1))
blocks = (nn.Sequential(nn.Linear(n, 64), nn.BatchNorm1d(64), nn.Dropout(0.1)) for n in (16, 64))
model = nn.Sequential(*blocks, nn.Tanh(), nn.Linear(64, 4))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
trainer = ripstop.Trainer(
    model,
    optimizer,
    nn.functional.cross_entropy,
    engines=5,
    scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999),
    clip_norm=1.0,
    checkpoint_every=15,
    stages=stages,
)
trainer.fit(data, TensorDataset(*data[:50]), batch_size=4, epochs=epochs)
