"""Measure throughput when one of two workers is slowed threefold: Ripstop against tuned DDP."""

import os
from statistics import median

import summary
from launchers import ENVIRONMENT
from step_time import RIPSTOP, measure
from step_time_torch import TUNED_DDP, Setting
from workloads import WORKLOADS

ROUNDS = 8


def main() -> None:
    os.environ.update(ENVIRONMENT)
    rows = []
    for workload in WORKLOADS:
        setting = Setting(workload, engines=8, slowdown=3)
        times_s = measure(setting, (TUNED_DDP, RIPSTOP), rounds=ROUNDS, warm_up_steps=8)
        medians = [f"{median(values) * 1e3:.0f}" for values in times_s.values()]
        rows.append([workload, *medians, summary.ratio(times_s[TUNED_DDP], times_s[RIPSTOP])])
    header = ["workload", TUNED_DDP, RIPSTOP, "throughput against DDP"]
    print(f"### A slow worker\n\n{summary.table(header, rows)}\n")
    print(
        f"Milliseconds per step of 8 engines, the median of {ROUNDS} interleaved turns.\n"
        f"{summary.machine()}"
    )


if __name__ == "__main__":
    main()
