"""Tells from a script's text which system it was written for."""

import re
from collections.abc import Iterator
from pathlib import Path

_FABRIC_NAMES = re.compile(rb"\b(fabric_model|pth_parameter_mgr|FABRIC_HOME)\b")
_RANKED_NAMES = re.compile(rb"\b(import|from)\s+(horovod|apex)\b")
_IMPORTS = re.compile(rb"^\s*(?:import|from)\s+(\w+)", re.MULTILINE)


def uses_fabric(script: Path) -> bool:
    return any(_FABRIC_NAMES.search(source) for source in _sources(script))


def uses_ranks(script: Path) -> bool:
    return any(_RANKED_NAMES.search(source) for source in _sources(script))


def _sources(script: Path) -> Iterator[bytes]:
    """Those of the script, and of the files beside it that it imports."""
    files = [script]
    for file in files:
        yield (source := file.read_bytes())
        neighbours = (script.with_name(f"{name.decode()}.py") for name in _IMPORTS.findall(source))
        files += [path for path in set(neighbours) if path.is_file() and path not in files]
