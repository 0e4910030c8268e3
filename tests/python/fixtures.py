import fcntl
import os
import shutil
import sys
from contextlib import closing
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest

pytest.register_assert_rewrite("harness", "launching", "several_hosts")
# The scripts are written for CPUs. Tests of GPUs name their --devices.
os.environ["RIPSTOP_DEVICES"] = "cpu"
os.environ["HF_HUB_OFFLINE"] = "1"  # Tests use only loopback.
# TensorBoard's own switch. Without it, its readers spend seconds importing TensorFlow.
sys.modules["tensorboard.compat.notf"] = ModuleType("notf")
sys.path.append(str(Path(__file__).with_name("scripts")))

from harness import Record, Run  # noqa: E402
from launching import Launcher  # noqa: E402
from several_hosts import Hosts  # noqa: E402


@pytest.fixture
def start(tmp_path):
    """Starts jobs, and ends what is left of them after the test."""
    runs = []

    def start(*arguments, **options):
        runs.append(Run(tmp_path / f"start-{len(runs)}", *arguments, **options))
        return runs[-1]

    yield start
    for run in runs:
        run.close()


@pytest.fixture
def launch(tmp_path):
    """Starts `ripstop launch` and other launchers of ranks, and ends what is left of them."""
    with closing(Launcher(tmp_path)) as launcher:
        yield launcher


@pytest.fixture
def hosts(start):
    return Hosts(start)


@pytest.fixture(scope="session")
def run_once(tmp_path_factory):
    """Runs a job once for all tests that give its name, in whichever process they run."""
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent

    def run_once(name, *arguments, code=0, **options):
        scratch = root / f"once-{name}"
        with open(root / f"once-{name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not scratch.exists():
                with closing(Run(scratch, *arguments, **options)) as run:
                    run.finish(code)
                (scratch / "passed").touch()
        record = Record(scratch)
        assert (scratch / "passed").exists(), record.stderr
        return record

    return run_once


@pytest.fixture
def undisturbed(run_once):
    """loop.py under plain `python`: what every other run of it must equal."""
    return run_once("undisturbed")


@pytest.fixture
def finished_dir(undisturbed, tmp_path):
    """A copy of the undisturbed job's folder."""
    return shutil.copytree(undisturbed.dir, tmp_path / "finished")


@pytest.fixture
def in_process(tmp_path, monkeypatch):
    """For a test that trains in pytest's own process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RIPSTOP_DIR", raising=False)


@pytest.fixture
def fabric_environment():
    """Takes away the variables that FabricModel sets, before the test and after it."""
    with mock.patch.dict(os.environ):
        for name in ("DATA_DIR", "RESULT_DIR", "LOG_DIR", "FABRIC_HOME", "JOB_STATE_DIR"):
            os.environ.pop(name, None)
        yield
