"""The old module names, as other names for the modules of this package.

Installed libraries probe for `horovod` and `apex`, and then count on the real thing. So those names
exist only for the user's own code.
"""

import builtins
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

PACKAGES_VARIABLE = "RIPSTOP_COMPAT_PACKAGES"
"""Names installed packages, with commas between them, that count as the user's own code."""

_FABRIC = {
    "fabric_model": "fabric.model",
    "pyedt.fabric_model": "fabric.model",
    "callbacks": "fabric.callbacks",
    "emetrics": "fabric.logs",
    "elog": "fabric.logs",
    "pth_parameter_mgr": "fabric.parameters",
}
_EMPTY_PACKAGES = {name.partition(".")[0] for name in _FABRIC if "." in name}
_PROBED = {"horovod": "horovod", "apex": "apex", "amp_C": "apex.amp_C", "fedbiomed": "fedbiomed"}

_find_spec = importlib.util.find_spec


def add() -> None:
    """Makes the names importable in this process."""
    if _TopLevel not in sys.meta_path:
        sys.meta_path[:] = [_Submodules, *sys.meta_path, _TopLevel]


class _Alias:
    """A loader that puts the module `target` in the place of the one that it is given."""

    def __init__(self, target: str | None) -> None:
        self._target = target

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if self._target is not None:
            sys.modules[module.__name__] = import_module(f"{__package__}.{self._target}")
        if module.__name__ in _PROBED:
            _hide_from_libraries()


def _spec(name: str, target: str | None) -> ModuleSpec:
    return ModuleSpec(name, _Alias(target), is_package=target is None)  # type: ignore[arg-type]


class _TopLevel:
    """The last of the finders, so any module of the user's with such a name wins."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None, /
    ) -> ModuleSpec | None:
        if name in _FABRIC or name in _EMPTY_PACKAGES:
            return _spec(name, _FABRIC.get(name))
        if name in _PROBED and not _a_library_asks():
            return _spec(name, _PROBED[name])
        return None


class _Submodules:
    """The first of the finders, or Python would load each file again under its old name."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None, /
    ) -> ModuleSpec | None:
        if "." in name and _is_aliased(name) and _find_spec(f"{__package__}.{name}"):
            return _spec(name, name)
        return None


def _is_aliased(name: str) -> bool:
    top = name.partition(".")[0]
    if top not in _PROBED:
        return False
    return getattr(sys.modules.get(top), "__name__", "") == f"{__package__}.{_PROBED[top]}"


def _a_library_asks() -> bool:
    """Judges by the nearest caller outside this file and the standard library."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if module != __name__ and package not in sys.stdlib_module_names:
            folders = frame.f_code.co_filename.split(os.sep)
            installed = "site-packages" in folders or "dist-packages" in folders
            return installed and package not in _own_packages()
        frame = frame.f_back
    return False


def _own_packages() -> set[str]:
    # The package of `python -m package.module` is imported before it is `__main__`.
    words = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    main = getattr(sys.modules.get("__main__"), "__package__", None)
    modules = [*(words[-1:] if words[-2:-1] == ["-m"] else []), main or "", "__main__", "ripstop"]
    modules += os.environ.get(PACKAGES_VARIABLE, "").split(",")
    return {name.strip().partition(".")[0] for name in modules}


def _hide_from_libraries() -> None:
    """Once the user has imported a name, probes find it in sys.modules and ask no finder."""
    if importlib.util.find_spec is _find_spec_unless_hidden:
        return
    plain_import = builtins.__import__

    def import_unless_hidden(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        if level == 0 and _is_aliased(name) and _a_library_asks():
            raise ModuleNotFoundError(
                f"No module named {name!r}. Ripstop provides it only to your own code, and to "
                f"the packages in {PACKAGES_VARIABLE}.",
                name=name.partition(".")[0],
            )
        return plain_import(name, globals, locals, fromlist, level)

    builtins.__import__ = import_unless_hidden
    importlib.util.find_spec = _find_spec_unless_hidden


def _find_spec_unless_hidden(name: str, package: str | None = None) -> ModuleSpec | None:
    return None if _is_aliased(name) and _a_library_asks() else _find_spec(name, package)
