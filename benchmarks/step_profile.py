"""Show where a Trainer's step on two workers goes. It runs itself as a job."""

import json
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch.nn.functional import cross_entropy

import ripstop
import summary
from launchers import ENVIRONMENT, TIMEOUT_S, WORKERS, launch, ripstop_run
from ripstop import _core
from ripstop.loader import Loader
from workloads import WORKLOADS

FIRST_STEP = 33
"""No audit of the state falls between this and step 64."""
STEPS = 30
PARTS = MODEL, COPY, WAIT, UPDATE, BARRIERS, PYTHON = (
    "Loading, forward and backward",
    "Weighing the gradient into shared memory",
    "Waiting for the slower worker, and the commit",
    "The update",
    "Two barriers",
    "Ripstop's Python",
)
spent_s: dict[str, float] = defaultdict(float)


def time_calls(owner: object, method: str, part: str) -> None:
    original: Callable[..., Any] = getattr(owner, method)

    def timed(*arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        result = original(*arguments, **options)
        spent_s[part] += time.perf_counter() - start
        return result

    setattr(owner, method, timed)


class Report(ripstop.Callback):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._start = 0.0

    def on_step_end(self, trainer: ripstop.Trainer, step: ripstop.Step) -> None:
        if step.index == FIRST_STEP - 1:
            spent_s.clear()
            self._start = time.perf_counter()
        elif step.is_last:
            spent_s[PYTHON] = time.perf_counter() - self._start - sum(spent_s.values())
            self._path.write_text(json.dumps(spent_s))


def train(name: str, folder: Path) -> None:
    workload = WORKLOADS[name]
    model, dataset = workload.build()
    for owner, method in ((Loader, "load"), (model, "forward"), (torch.autograd, "backward")):
        time_calls(owner, method, MODEL)
    calls = {"submit": COPY, "next_batch": WAIT, "update": UPDATE}
    for method, part in (calls | {"next_step": BARRIERS, "begin_gradient": BARRIERS}).items():
        time_calls(_core.Job, method, part)
    report = Report(folder / f"{os.getpid()}.json")
    optimizer = torch.optim.AdamW(model.parameters())
    trainer = ripstop.Trainer(model, optimizer, cross_entropy, engines=WORKERS, callbacks=[report])
    trainer.fit(
        dataset, batch_size=workload.batch_size, shuffle=False, max_steps=FIRST_STEP + STEPS
    )


def profile(workload: str) -> list[str]:
    with tempfile.TemporaryDirectory(prefix="ripstop-bench-") as name:
        folder = Path(name)
        command = [*ripstop_run(folder / "job"), __file__, workload, name]
        with launch(command, folder / "log") as job:
            job.wait(timeout=TIMEOUT_S)
            workers = [json.loads(path.read_text()) for path in folder.glob("*.json")]
            return [f"{fmean(w[part] for w in workers) / STEPS * 1e3:.1f}" for part in PARTS]


def main() -> None:
    os.environ.update(ENVIRONMENT)
    rows = list(zip(PARTS, *map(profile, WORKLOADS), strict=True))
    print(f"### Where a step goes\n\n{summary.table(['part', *WORKLOADS], rows)}\n")
    print(f"Milliseconds, the mean of {STEPS} steps and both workers.\n{summary.machine()}")


if __name__ == "__main__":
    train(sys.argv[1], Path(sys.argv[2])) if sys.argv[1:] else main()
