"""The Ripstop contender of recovery.py, which passes the engines and the path of its gate."""

import sys
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

import ripstop
from gate import Gate
from workloads import WORKLOADS


def train(gate: Gate, engines: int) -> None:
    workload = WORKLOADS["cnn"]
    model, dataset = workload.build()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    job = ripstop.Job(model, optimizer, engines=engines)
    for step in job.steps(
        dataset, batch_size=workload.batch_size, epochs=1, shuffle=False, loader_workers=0
    ):
        for x, y in step:
            step.backward(cross_entropy(model(x), y))
        optimizer.step()
        gate.pass_through()


if __name__ == "__main__":
    train(Gate(Path(sys.argv[2])), int(sys.argv[1]))
