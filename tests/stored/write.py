"""Writes samples of all that Ripstop stores, for later releases to open.

    python tests/stored/write.py tests/stored/VERSION

After `make libtorch`, run it for each release that changes a format. Never change the samples of
an earlier one.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "python"))

from federation import Home  # noqa: E402

PLACEHOLDER = "/sample"
LASTING = shutil.ignore_patterns("lock", "*.lock", "spool", "logs", "*.log", "*.out", "tensorboard")


def write_jobs(folder):
    for kind, workers in (("trainer", 1), ("stream", 1), ("stages", 2)):
        command = ["ripstop", "run", f"-n{workers}", "--threads=1", "--host-name=sample"]
        command += ["--keep-checkpoints=1", f"--dir={kind}", HERE / "job.py", kind, "stop"]
        assert subprocess.run(command, cwd=folder, check=False).returncode == 3


def write_program(folder):
    program, variables = HERE.parents[1] / "build/libtorch/cases", {"RIPSTOP_DIR": "libtorch"}
    assert subprocess.run([program, "term"], cwd=folder, env=variables, check=False).returncode == 3
    (folder / "term").unlink()


def write_federation(folder):
    with closing(Home(folder / "home")) as home:
        home.start_hub()
        home.run("node", "--name=a", "join", home.invite("node", "a"))
        (home.path / "invitation.txt").write_text(home.invite("researcher", "guest", "--days=3650"))
        home.add_table("a")
        home.run("node", "--name=a", "policy", "--budget=50", "--min-samples=5")
        home.run("node", "--name=a", "approve", "--file", HERE / "plan.py", "--yes")
        registering = ["fedbiomed_run", "node", "config", "a.ini", "register-model"]
        home.run(*registering, input=f"line\n\n{HERE / 'fedbiomed_plan.py'}\n")
        home.start_node("a")
        home.run(HERE / "researcher.py", "begin", program=[sys.executable, "-m", "ripstop.compat"])


def main():
    target = Path(sys.argv[1])
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as scratch:
        write_jobs(Path(scratch))
        write_program(Path(scratch))
        write_federation(Path(scratch))
        shutil.copytree(scratch, target, ignore=LASTING)
    for path in target.rglob("*.json*"):
        text = path.read_text().replace(scratch, PLACEHOLDER)
        text = text.replace(f'"host": "{os.uname().nodename}"', '"host": "sample"')
        path.write_text(text.replace(str(HERE), PLACEHOLDER))


if __name__ == "__main__":
    main()
