"""Measure how long a checkpoint of `encoder` holds up training, against a blocking torch.save.

It runs itself as a job on two workers, in which checkpoints and torch.save take turns.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from torch.nn.functional import cross_entropy

import ripstop
import summary
from launchers import ENVIRONMENT, TIMEOUT_S, WORKERS, launch, ripstop_run
from workloads import WORKLOADS

EVERY = 10
"""Steps between checkpoints, which leaves time to write each before the next torch.save."""
ROUNDS = 8


class Stopwatch(ripstop.Callback):
    """A pause lasts from the end of one step to the next forward pass."""

    def __init__(self, folder: Path) -> None:
        self.times_s: dict[str, list[float]] = {"pause": [], "torch.save": []}
        self._file = folder / "saved.pt"
        self._paused_at: float | None = None

    def on_step_end(self, trainer: ripstop.Trainer, step: ripstop.Step) -> None:
        if not ripstop.is_leader() or step.index < EVERY:
            return
        if step.index % EVERY == EVERY - 4:
            state = [trainer.model.state_dict(), trainer.optimizer.state_dict()]
            self._file.unlink(missing_ok=True)
            start = time.perf_counter()
            torch.save(state, self._file)
            self.times_s["torch.save"].append(time.perf_counter() - start)
        elif step.index % EVERY == EVERY - 1:
            self._paused_at = time.perf_counter()

    def before_forward(self, *_: object) -> None:
        if self._paused_at is not None:
            self.times_s["pause"].append(time.perf_counter() - self._paused_at)
            self._paused_at = None


def train(folder: Path) -> None:
    workload, watch = WORKLOADS["encoder"], Stopwatch(folder)
    model, dataset = workload.build()
    model.register_forward_pre_hook(watch.before_forward)
    optimizer = torch.optim.AdamW(model.parameters())
    trainer = ripstop.Trainer(
        model, optimizer, cross_entropy, engines=WORKERS, checkpoint_every=EVERY, callbacks=[watch]
    )
    trainer.fit(dataset, batch_size=workload.batch_size, max_steps=EVERY * (ROUNDS + 1) + 1)
    if ripstop.is_leader():
        (folder / "times.json").write_text(json.dumps(watch.times_s))


def main() -> None:
    os.environ.update(ENVIRONMENT)
    with tempfile.TemporaryDirectory(prefix="ripstop-bench-") as name:
        folder = Path(name)
        with launch([*ripstop_run(folder / "job"), __file__, name], folder / "log") as job:
            job.wait(timeout=TIMEOUT_S)
            times_s = json.loads((folder / "times.json").read_text())
    row = [f"{1e3 * median(values):.0f}" for values in times_s.values()]
    table = summary.table([*times_s, "ratio"], [[*row, summary.ratio(*times_s.values())]])
    print(f"### The pause for a checkpoint\n\n{table}\n")
    print(f"Milliseconds, the median of {ROUNDS} rounds.\n{summary.machine()}")


if __name__ == "__main__":
    train(Path(sys.argv[1])) if sys.argv[1:] else main()
