"""Lets scripts that were written for other systems import what they expect.

`ripstop run`, `ripstop launch` and `python -m ripstop.compat` do that by themselves. A notebook
calls `install()`.
"""

import os
from pathlib import Path

from ripstop import startup
from ripstop.compat import aliases, detection
from ripstop.compat.fabric import environment

__all__ = ["install"]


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
    if detection.uses_fabric(script):
        environment.set_defaults()
