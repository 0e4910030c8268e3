"""Lets scripts that were written for other systems import what they expect.

`ripstop run`, `ripstop launch` and `python -m ripstop.compat` do that by themselves. A notebook
calls `install()`.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ripstop import startup
from ripstop.compat import aliases
from ripstop.compat.fabric import environment

__all__ = ["install"]

_FABRIC_NAMES = re.compile(rb"\b(fabric_model|pth_parameter_mgr|FABRIC_HOME)\b")
_IMPORTS = re.compile(rb"^\s*(?:import|from)\s+(\w+)", re.MULTILINE)


def install() -> None:
    """Makes the old module names importable, here and in the Python processes that this one starts.

    It also sets the variables that FabricModel scripts read.
    """
    _add_aliases()
    environment.set_defaults()


def _add_aliases() -> None:
    aliases.add()
    startup.pass_on(os.environ)


def _prepare(script: Path) -> None:
    """As `install`, but names such as DATA_DIR are left alone for scripts that do not need them."""
    _add_aliases()
    if _mentions(script, _FABRIC_NAMES):
        environment.set_defaults()


def _mentions(script: Path, names: re.Pattern[bytes]) -> bool:
    return any(names.search(source) for source in _sources(script))


def _sources(script: Path) -> Iterator[bytes]:
    """Those of the script, and of the files beside it that it imports."""
    files = [script]
    for file in files:
        yield (source := file.read_bytes())
        neighbours = (script.with_name(f"{name.decode()}.py") for name in _IMPORTS.findall(source))
        files += [path for path in set(neighbours) if path.is_file() and path not in files]
