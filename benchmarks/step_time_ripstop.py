"""The Ripstop contender of step_time.py, which passes a Setting as JSON, and the socket."""

import json
import os
import sys
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import ripstop
from brake import Brake
from step_time_torch import Setting
from turns import Pace
from workloads import ALL_WORKLOADS


class TakeTurns(ripstop.Callback):
    def __init__(self, address: Path, workers: int) -> None:
        self._pace = Pace(address)
        self._workers = workers

    def on_step_end(self, trainer: ripstop.Trainer, step: ripstop.Step) -> None:
        # The first workers must keep stepping until the last has joined.
        if step.workers == self._workers and not self._pace.go_on():
            trainer.stop()


def train(setting: Setting, address: Path) -> None:
    workload = ALL_WORKLOADS[setting.workload]
    model, dataset = workload.build()
    brake = Brake(1 if int(os.environ["RIPSTOP_WORKER"]) % 2 else setting.slowdown)

    def braked(batch: tuple[Tensor, Tensor], step: ripstop.Step) -> None:
        with brake:
            step.backward(cross_entropy(model(batch[0]), batch[1]))

    trainer = ripstop.Trainer(
        model,
        torch.optim.AdamW(model.parameters()),
        cross_entropy,
        engines=setting.engines,
        precision=setting.precision,
        callbacks=[TakeTurns(address, setting.workers)],
        step_fn=braked if setting.slowdown > 1 else None,
    )
    trainer.fit(dataset, batch_size=workload.batch_size, shuffle=False)


if __name__ == "__main__":
    train(Setting(**json.loads(sys.argv[1])), Path(sys.argv[2]))
