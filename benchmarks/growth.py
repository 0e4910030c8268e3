"""Measure how time and memory grow with ten times the parameters, the steps or the engines."""

import os
import tempfile
from pathlib import Path

import summary
from launchers import ENVIRONMENT
from memory import summed_pss_mb
from step_time import start_ripstop
from step_time_torch import Setting
from workloads import SMALL_MLP

STEPS = 150
BASE = "0.58 M parameters, 150 steps, 2 engines"
RUNS = {
    BASE: (Setting(SMALL_MLP, engines=2), STEPS),
    "ten times the parameters": (Setting("mlp", engines=2), STEPS),
    "ten times the steps": (Setting(SMALL_MLP, engines=2), 10 * STEPS),
    "ten times the engines": (Setting(SMALL_MLP, engines=20), STEPS),
}


def measure(setting: Setting, steps: int) -> tuple[float, float]:
    """Return the seconds that the steps take, and the megabytes in use after them."""
    with (
        tempfile.TemporaryDirectory(prefix="ripstop-bench-") as folder,
        start_ripstop(setting, Path(folder)) as turns,
    ):
        turns.step_time_s(4)
        return steps * turns.step_time_s(steps), summed_pss_mb()


def main() -> None:
    os.environ.update(ENVIRONMENT)
    results = {name: measure(*run) for name, run in RUNS.items()}
    base_s, base_mb = results[BASE]
    rows = [
        [name, f"{s:.2f}", f"{s / base_s:.1f}", f"{mb:,.0f}", f"{mb / base_mb:.2f}"]
        for name, (s, mb) in results.items()
    ]
    header = ["run", "seconds", "times the first", "summed PSS, MB", "times the first"]
    print(f"### Growth\n\n{summary.table(header, rows)}\n\n{summary.machine()}")


if __name__ == "__main__":
    main()
