"""The Ripstop contender of recovery.py, which passes the path of its gate."""

import sys
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

import ripstop
from gate import Gate
from launchers import WORKERS
from workloads import WORKLOADS


def train(gate: Gate) -> None:
    workload = WORKLOADS["cnn"]
    model, dataset = workload.build()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    job = ripstop.Job(model, optimizer, engines=WORKERS)
    for step in job.steps(
        dataset, batch_size=workload.batch_size, epochs=1, shuffle=False, loader_workers=0
    ):
        for x, y in step:
            step.backward(cross_entropy(model(x), y))
        optimizer.step()
        gate.pass_through()


if __name__ == "__main__":
    train(Gate(Path(sys.argv[1])))
