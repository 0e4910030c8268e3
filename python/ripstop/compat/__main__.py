"""`python -m ripstop.compat script.py ARGS`: plain Python, with the old module names."""

import runpy
import sys
from pathlib import Path

from ripstop import compat
from ripstop.compat import detection
from ripstop.launch import rendezvous

_USAGE = "usage: python -m ripstop.compat (SCRIPT | -m MODULE) [ARGS ...]"


def main() -> None:
    if sys.argv[1:2] == ["-m"] and len(sys.argv) > 2:
        del sys.argv[:2]
        compat._add_aliases()
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        return
    if len(sys.argv) < 2 or not Path(sys.argv[1]).is_file():
        problem = f"there is no script {sys.argv[1]!r}\n" if len(sys.argv) > 1 else ""
        print(problem + _USAGE, file=sys.stderr)
        sys.exit(2)
    del sys.argv[0]
    script = Path(sys.argv[0]).resolve()
    sys.path[0] = str(script.parent)
    has_ranks = rendezvous.launched() or detection.uses_ranks(script)
    if has_ranks and not detection.uses_fabric(script):
        compat._add_aliases()  # One seed for all ranks would change what such a script does.
    else:
        from ripstop import randomness

        compat.install()
        randomness.seed_process(0)  # As `ripstop run` does, for the same weights.
    runpy.run_path(str(Path(sys.argv[0]).absolute()), run_name="__main__")


if __name__ == "__main__":
    main()
