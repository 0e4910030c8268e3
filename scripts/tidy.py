#!/usr/bin/env python3
"""Runs clang-tidy on the units of the release preset, the Python module and the C++ programs."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TARGETS = {"build/release": "", "build/python": "/_core.dir/", "build/libtorch": ""}
"""For each build folder, what the commands of the units to check contain."""


def check(folder: str, unit: str) -> int:
    return subprocess.run(["clang-tidy", "--quiet", "-p", folder, unit], check=False).returncode


def main() -> None:
    units = [
        (folder, entry["file"])
        for folder, target in TARGETS.items()
        for entry in json.loads(Path(folder, "compile_commands.json").read_text())
        if target in entry["command"]
    ]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        sys.exit(any(list(pool.map(check, *zip(*units, strict=True)))))


if __name__ == "__main__":
    main()
