"""horovod.tensorflow and its Keras packages. The checks are in scripts/tensorflow_checks/."""

import re
import subprocess
import sys

import pytest

from harness import SCRIPTS

CHECKS = SCRIPTS / "tensorflow_checks"
MODULES = ["collectives", "fitting", "sessions"]


@pytest.mark.parametrize(
    ("ranks", "inter_op_threads"), [(2, 1), pytest.param(3, 4, marks=pytest.mark.long)]
)
def test_ranks_agree_with_numpy(tmp_path, ranks, inter_op_threads):
    command = [sys.executable, CHECKS, str(ranks), str(inter_op_threads), *MODULES]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    sources = "".join((CHECKS / f"{module}.py").read_text() for module in MODULES)
    assert re.findall(r"passed (\w+)", result.stdout) == re.findall(r"def (check_\w+)", sources)
