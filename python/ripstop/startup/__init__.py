"""What a Python process does before its script, once this folder is on its PYTHONPATH."""

import os
from collections.abc import MutableMapping

_FOLDER = os.path.dirname(__file__)


def pass_on(variables: MutableMapping[str, str]) -> None:
    """Has the processes that get `variables` run this folder's sitecustomize.py."""
    folders = variables.get("PYTHONPATH", "")
    if _FOLDER not in folders.split(os.pathsep):
        variables["PYTHONPATH"] = _FOLDER + (folders and os.pathsep + folders)
