"""The Ripstop contender of step_time.py, which passes WORKLOAD ENGINES SLOWDOWN SOCKET."""

import os
import sys
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

import ripstop
from turns import Brake, Steps, serve
from workloads import WORKLOADS, Workload


def ripstop_steps(workload: Workload, *, engines: int, slowdown: float) -> Steps:
    """Yield after each update, from the first step that both workers share."""
    model, dataset = workload.build()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    job = ripstop.Job(model, optimizer, engines=engines)
    parity = float(int(os.environ["RIPSTOP_WORKER"]) % 2)
    brake = Brake(1 if parity else slowdown)
    shared = False
    for step in job.steps(
        dataset, batch_size=workload.batch_size, epochs=1, shuffle=False, loader_workers=0
    ):
        for x, y in step:
            with brake:
                step.backward(cross_entropy(model(x), y))
            if not shared:
                step.record(parity=parity)
        optimizer.step()
        # The first worker must keep stepping until the second has joined. A mean between 0 and 1
        # tells both, at the same step, that each computed a part of it.
        shared = shared or 0 < step.metrics["parity"] < 1
        if shared:
            yield


if __name__ == "__main__":
    name, engine_count, factor, address = sys.argv[1:]
    serve(
        Path(address),
        ripstop_steps(WORKLOADS[name], engines=int(engine_count), slowdown=float(factor)),
    )
