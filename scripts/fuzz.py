#!/usr/bin/env python3
"""Runs the targets of the fuzz preset, two at a time, and fails if any has a finding.

The inputs that reached new code stay in build/fuzz/corpus, and the next run begins with them.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

BUILD = Path("build/fuzz")
PROGRAM = BUILD / "tests/fuzz/ripstop_fuzz"
LIMITS = ("-rss_limit_mb=2048", "-malloc_limit_mb=256", "-timeout=10", "-max_len=8192")
ROW = "{:<16} {:>11} {:>7}  {}"


def last_number(pattern: str, log: str) -> int:
    return int(["0", *re.findall(pattern, log)][-1])


def fuzz(target: str, seconds: int) -> bool:
    """Prints the target's row, and returns whether it is free of findings."""
    log = BUILD / "logs" / f"{target}.log"
    command = [
        str(PROGRAM),
        f"--target={target}",
        f"-max_total_time={seconds}",
        f"-artifact_prefix={BUILD}/findings/{target}-",
        "-print_final_stats=1",
        *LIMITS,
        str(BUILD / "corpus" / target),
    ]
    # Some targets sync the files that they write, which is slow on a disk.
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(dir=memory) as scratch, log.open("w") as output:
        environment = {"UBSAN_OPTIONS": "print_stacktrace=1", **os.environ, "TMPDIR": scratch}
        status = subprocess.call(command, stdout=output, stderr=output, env=environment)
    text = log.read_text(errors="replace")
    runs = last_number(r"number_of_executed_units: (\d+)", text)
    edges = last_number(r" cov: (\d+)", text)
    print(ROW.format(target, f"{runs:,}", f"{edges:,}", log if status else "none"), flush=True)
    return status == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("targets", nargs="*", help="by default, all")
    options = parser.parse_args()
    known = subprocess.check_output([PROGRAM], text=True).split()
    if unknown := set(options.targets) - set(known):
        parser.error(f"there is no target {min(unknown)}. Choose from {', '.join(known)}.")
    if options.seconds < 1:
        parser.error("--seconds must be at least 1.")
    for folder in ("logs", "findings"):
        (BUILD / folder).mkdir(exist_ok=True)
    subprocess.check_call([PROGRAM, f"--seeds={BUILD}/corpus"])
    print(ROW.format("target", "runs", "edges", "finding"), flush=True)
    with ThreadPoolExecutor(2) as pool:
        clean = list(pool.map(partial(fuzz, seconds=options.seconds), options.targets or known))
    sys.exit(not all(clean))


if __name__ == "__main__":
    main()
