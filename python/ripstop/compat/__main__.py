"""`python -m ripstop.compat script.py ARGS`: plain Python, with the old module names."""

import runpy
import sys
from pathlib import Path

from ripstop import compat, randomness


def main() -> None:
    if len(sys.argv) < 2 or not Path(sys.argv[1]).is_file():
        problem = f"there is no script {sys.argv[1]!r}\n" if len(sys.argv) > 1 else ""
        print(f"{problem}usage: python -m ripstop.compat SCRIPT [ARGS ...]", file=sys.stderr)
        sys.exit(2)
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    compat.install()
    randomness.seed_process(0)  # As `ripstop run` does, for the same weights.
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
