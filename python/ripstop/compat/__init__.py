"""Lets scripts that were written for other systems import what they expect.

`ripstop run` and `python -m ripstop.compat` do that by themselves. A notebook calls `install()`.
"""

import re
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from ripstop.compat.fabric import environment

__all__ = ["install"]

_ALIASES = {
    "fabric_model": "fabric.model",
    "pyedt.fabric_model": "fabric.model",
    "callbacks": "fabric.callbacks",
    "emetrics": "fabric.logs",
    "elog": "fabric.logs",
    "pth_parameter_mgr": "fabric.parameters",
}
_PACKAGES = {name.partition(".")[0] for name in _ALIASES if "." in name}
_FABRIC_NAMES = re.compile(rb"\b(fabric_model|pth_parameter_mgr|FABRIC_HOME)\b")
_IMPORTS = re.compile(rb"^\s*(?:import|from)\s+(\w+)", re.MULTILINE)


class _Aliases(MetaPathFinder, Loader):
    """The last of the finders, so any module of the user's with such a name wins."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in _ALIASES and fullname not in _PACKAGES:
            return None
        return ModuleSpec(fullname, self, is_package=fullname in _PACKAGES)

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in _ALIASES:
            sys.modules[module.__name__] = import_module(f"{__name__}.{_ALIASES[module.__name__]}")


def _add_aliases() -> None:
    if not any(isinstance(finder, _Aliases) for finder in sys.meta_path):
        sys.meta_path.append(_Aliases())


def install() -> None:
    """Makes the old module names importable, and sets the variables that such scripts read."""
    _add_aliases()
    environment.set_defaults()


def _prepare(script: Path) -> None:
    """As `install`, but names such as DATA_DIR are left alone for scripts that do not need them."""
    _add_aliases()
    files = [script]
    for file in files:
        source = file.read_bytes()
        if _FABRIC_NAMES.search(source):
            environment.set_defaults()
            return
        neighbours = (script.with_name(f"{name.decode()}.py") for name in _IMPORTS.findall(source))
        files += [path for path in set(neighbours) if path.is_file() and path not in files]
