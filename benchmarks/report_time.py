"""Times `ripstop report` on the log of a long, made-up run."""

import argparse
import json
import math
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from summary import machine

WORKERS = 8


def events(steps: int) -> Iterator[dict[str, Any]]:
    """Two metrics a step, a checkpoint every 1,000 steps, 50 evaluations and some deaths."""
    rng = random.Random(0)
    roster = list(range(1, WORKERS + 1))
    yield {"event": "start", "version": 1, "pid": 100, "workers": WORKERS, "seed": 0}
    yield from ({"event": "join", "worker": worker, "pid": 100 + worker} for worker in roster)
    for step in range(steps):
        trend = 0.3 + 2 * math.exp(-5 * step / steps)
        loss = trend * rng.lognormvariate(0, 0.1)
        common = {"epoch": 50 * step // steps, "samples": 256, "call": 0}
        own = {"loss": loss, "workers": WORKERS, "end_step": steps}
        metrics = {"accuracy": math.exp(-loss / 2)}
        yield {"event": "step", "step": step, **common, **own, "metrics": metrics}
        if (step + 1) % 1000 == 0:
            yield {"event": "checkpoint", "step": step + 1, "path": "checkpoints/000001.json"}
        if 50 * (step + 1) // steps > common["epoch"]:
            metrics = {"loss": trend + 0.1, "accuracy": math.exp(-trend / 2) - 0.04}
            yield {"event": "eval", "step": step + 1, **common, "metrics": metrics}
        if rng.random() < 10 / steps:
            roster.append(roster[-1] + 1)
            dead = roster.pop(rng.randrange(WORKERS))
            yield {"event": "leave", "worker": dead, "pid": 100 + dead, "cause": "died"}
            yield {"event": "join", "worker": roster[-1], "pid": 100 + roster[-1]}
    yield {"event": "done", "message": ""}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        log, page = Path(name, "events.jsonl"), Path(name, "report.html")
        began = time.time()
        with log.open("w") as file:
            for count, event in enumerate(events(options.steps)):
                print(json.dumps({"time": round(began + 0.05 * count, 6), **event}), file=file)
        times_s = []
        for _ in range(options.rounds):
            start = time.perf_counter()
            command = [sys.executable, "-m", "ripstop", "report", name]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            times_s.append(time.perf_counter() - start)
        memory_mb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6
        print(machine())
        print(
            f"{options.steps:,} steps, a log of {log.stat().st_size / 1e6:.0f} MB: "
            f"median {median(times_s):.2f} s ({min(times_s):.2f} to {max(times_s):.2f}), "
            f"{memory_mb:.0f} MB of memory, a page of {page.stat().st_size / 1e3:.0f} kB"
        )


if __name__ == "__main__":
    main()
