"""The variables that FabricModel scripts read without a default."""

import os
from pathlib import Path

from ripstop import _core, runs


def set_defaults() -> None:
    if not os.environ.get("RESULT_DIR"):
        run = os.environ.get(runs.DIRECTORY_VARIABLE) or os.environ.get("RIPSTOP_DIR")
        _set("RESULT_DIR", Path(run, "results") if run else _core.new_run_folder("results"))
    _set("LOG_DIR", Path(os.environ.get("JOB_STATE_DIR") or os.environ["RESULT_DIR"], "logs"))
    _set("DATA_DIR", Path("data"))
    _set("FABRIC_HOME", Path(os.environ["RESULT_DIR"], "fabric"))


def _set(name: str, folder: Path) -> None:
    if not os.environ.get(name):
        folder.mkdir(parents=True, exist_ok=True)
        os.environ[name] = str(folder.absolute())


def job_name() -> str:
    return os.environ.get("TRAINING_ID") or os.environ.get("DLI_EXECID") or "ripstop"
