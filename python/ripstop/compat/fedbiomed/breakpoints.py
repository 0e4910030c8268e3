"""A breakpoint is a folder with an experiment's rounds and settings. It has no pickle."""

import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from ripstop import values
from ripstop.compat.fedbiomed.researcher.aggregators import Aggregator
from ripstop.compat.fedbiomed.researcher.environ import environ
from ripstop.compat.fedbiomed.researcher.strategies import Strategy
from ripstop.compat.fedbiomed.settings import folder_for
from ripstop.errors import StorageError, UsageError
from ripstop.federated import _core
from ripstop.federated.console import say

_FILE = "breakpoint.json"


@dataclass(frozen=True)
class Breakpoint:
    path: Path
    round: int
    state: dict[str, Any]
    aggregator: Any
    strategy: Any

    def continued_in(self) -> Path:
        """The experiment's own folder, unless that would lose later rounds or is elsewhere."""
        own = self.path.parent
        is_home = own.parent == Path(environ["EXPERIMENTS_DIR"]).resolve()
        if is_home and _core.last_round(own) == self.round:
            return own
        _core.copy_rounds(self.path, folder := folder_for(None))
        say(f"going on from {self.path} in {folder}")
        return folder


def save(
    folder: Path, rounds: int, state: Mapping[str, Any], aggregator: Any, strategy: Any
) -> None:
    whole = {**state, "aggregator": _described(aggregator), "strategy": _described(strategy)}
    text = values.encode_inline(whole, "the breakpoint")
    path = folder / f"breakpoint_{rounds - 1:04}"
    if _core.last_round(path) != rounds:
        shutil.rmtree(path, ignore_errors=True)
        _core.copy_rounds(folder, path)
    _core.write_record(path / _FILE, "fedbiomed-breakpoint", {"rounds": rounds, "state": text})


def load(given: str | PathLike[str] | None) -> Breakpoint:
    if given is None:
        found = Path(environ["EXPERIMENTS_DIR"]).glob(f"*/breakpoint_*/{_FILE}")
        if (newest := max(found, key=lambda f: (f.stat().st_mtime_ns, f), default=None)) is None:
            raise UsageError(f"{environ['EXPERIMENTS_DIR']} has no breakpoint.")
        given = newest.parent
    path = Path(given).resolve()
    if not (record := _core.read_record(path / _FILE, "fedbiomed-breakpoint")):
        raise StorageError(f"{path} is no breakpoint of Ripstop's: it has no {_FILE}.")
    state = values.decode_inline(record["state"])
    aggregator = _revived(state["aggregator"], Aggregator)
    return Breakpoint(
        path, record["rounds"], state, aggregator, _revived(state["strategy"], Strategy)
    )


def _described(thing: Any) -> dict[str, Any]:
    """Its class by name, and its attributes. The experiment gives it `_fds` anew."""
    attributes = {name: value for name, value in vars(thing).items() if name != "_fds"}
    return {"module": type(thing).__module__, "name": type(thing).__qualname__, "vars": attributes}


def _revived(description: Mapping[str, Any], base: type) -> Any:
    """Imports nothing, since that would run code which the file names."""
    kind: Any = sys.modules.get(description["module"])
    for name in description["name"].split("."):
        kind = getattr(kind, name, None)
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise UsageError(
            f"the breakpoint needs the class {description['name']} of {description['module']}. "
            "Define or import it first."
        )
    thing: Any = object.__new__(kind)
    vars(thing).update(description["vars"])
    return thing
