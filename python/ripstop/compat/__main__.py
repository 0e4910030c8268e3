"""`python -m ripstop.compat script.py ARGS`: plain Python, with the old module names."""

import importlib.util
import os
import runpy
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from ripstop import compat
from ripstop.compat import detection
from ripstop.launch import rendezvous

_USAGE = "usage: python -m ripstop.compat (SCRIPT | -m MODULE) [ARGS ...]"


def main() -> None:
    if sys.argv[1:2] == ["-m"] and len(sys.argv) > 2:
        del sys.argv[:2]
        _prepare(_source_of(sys.argv[0]))
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        return
    if len(sys.argv) < 2 or not Path(sys.argv[1]).is_file():
        problem = f"there is no script {sys.argv[1]!r}\n" if len(sys.argv) > 1 else ""
        print(problem + _USAGE, file=sys.stderr)
        sys.exit(2)
    del sys.argv[0]
    script = Path(sys.argv[0]).resolve()
    sys.path[0] = str(script.parent)
    _prepare(script)
    runpy.run_path(str(Path(sys.argv[0]).absolute()), run_name="__main__")


def _source_of(module: str) -> Path:
    """The file that `-m` will run, found without importing its packages."""
    top, *inner = module.split(".")
    spec = importlib.util.find_spec(top) if top else None
    for name in (*inner, "__main__"):
        if spec is not None and spec.submodule_search_locations:
            spec = PathFinder.find_spec(name, list(spec.submodule_search_locations))
    file = Path((spec and spec.origin) or os.devnull)
    return file if file.is_file() else Path(os.devnull)  # runpy will say what is missing.


def _prepare(script: Path) -> None:
    compat._prepare(script)
    has_ranks = rendezvous.launched() or detection.uses_ranks(script)
    # One seed for all ranks would change what a script with ranks does.
    if not has_ranks or detection.uses_fabric(script):
        from ripstop import randomness

        randomness.seed_process(0)  # As `ripstop run` does, for the same weights.


if __name__ == "__main__":
    main()
