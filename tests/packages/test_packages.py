"""What `make dist` has built, and the repository itself, in new environments.

`make test-dist` runs these. They compile the core twice, and download PyTorch twice.
"""

import os
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.timeout(3600)

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


def built(pattern):
    (path,) = (ROOT / "dist").glob(pattern)
    return path


def test_the_wheel_is_portable_and_installs_only_ripstop():
    report = subprocess.check_output([BIN / "auditwheel", "show", built("*.whl")], text=True)
    tag = re.search(r'platform\s+tag:\s+"(manylinux\w+)"', report)[1]
    assert tag in built("*.whl").name
    with zipfile.ZipFile(built("*.whl")) as wheel:
        folders = {name.split("/")[0] for name in wheel.namelist()}
    assert folders == {"ripstop", "ripstop.libs", f"ripstop-{VERSION}.dist-info"}


@pytest.mark.parametrize(
    ("source", "torch"),
    [("*.whl", "torch==2.11.*"), ("*.whl", "torch"), ("*.tar.gz", "torch"), ("git", "torch")],
)
def test_it_installs_and_runs_the_readmes_example(tmp_path, source, torch):
    scripts = tmp_path / "env" / "bin"
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("RIPSTOP", "PYTHON"))}
    outside = [folder for folder in variables["PATH"].split(":") if Path(folder) != BIN]
    variables["PATH"] = ":".join([str(scripts), *outside])

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "venv", "env")
    # uv links PyTorch from its cache, where pip would unpack several GB each time.
    run(BIN / "uv", "pip", "install", "--python", scripts / "python", torch)
    run("pip", "install", f"git+file://{ROOT}" if source == "git" else built(source))
    assert run("python", "-c", "import ripstop; print(ripstop.__file__)").startswith(str(tmp_path))
    assert run("ripstop", "--version") == f"ripstop {VERSION}\n"

    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "train.py").write_text(example)
    digest = run("python", "train.py")
    assert re.fullmatch(r"[0-9a-f]{64}\n", digest)
    assert run("ripstop", "run", "-n", "4", "train.py") == digest
    report = run("ripstop", "doctor")
    assert "Self-test passed" in report and ("2.11." in report) == (torch != "torch")
    print(source, re.search(r"PyTorch +\S+", report)[0])
