"""Measure the memory of `encoder` on four workers: Ripstop against default DDP."""

import contextlib
import os
import tempfile
from pathlib import Path

import summary
from launchers import ENVIRONMENT_WITH_OWN_ALLOCATOR
from step_time import RIPSTOP, start
from step_time_torch import DEFAULT_DDP, Setting

SAMPLES = 8


def descendants(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for path in lists for child in path.read_text().split()]
    return children + [other for child in children for other in descendants(child)]


def summed_pss_mb() -> float:
    """Of all the processes that this one has started, in which each shared page counts once."""
    total_kib = 0
    for pid in descendants(os.getpid()):
        with contextlib.suppress(ProcessLookupError, FileNotFoundError):
            lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
            total_kib += sum(int(line.split()[1]) for line in lines if line.startswith("Pss:"))
    return total_kib * 1024 / 1e6


def main() -> None:
    # Each contender keeps its own allocator settings, since those decide what memory is held.
    os.environ.update(ENVIRONMENT_WITH_OWN_ALLOCATOR)
    rows = []
    # One at a time, and DDP last, because its fork server stays.
    for contender in (RIPSTOP, DEFAULT_DDP):
        with (
            tempfile.TemporaryDirectory(prefix="ripstop-bench-") as folder,
            start(contender, Setting("encoder", engines=4, workers=4), Path(folder)) as turns,
        ):
            turns.step_time_s(4)
            sizes_mb = []
            for _ in range(SAMPLES):
                turns.step_time_s(1)
                sizes_mb.append(summed_pss_mb())
        rows.append([contender, f"{max(sizes_mb):,.0f}"])
    print(f"### Memory\n\n{summary.table(['contender', 'summed PSS, MB'], rows)}\n")
    print(f"The greatest of {SAMPLES} samples, each taken after an update.\n{summary.machine()}")


if __name__ == "__main__":
    main()
