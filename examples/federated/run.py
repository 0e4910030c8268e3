"""Start a hub and three nodes, and train a CNN for two rounds from a Fed-BioMed 3.4 plan.

python examples/federated/run.py
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

HERE = Path(__file__).resolve().parent
FEDBIOMED_RUN = [sys.executable, "-m", "ripstop", "fedbiomed_run"]
NODES = {"node1.ini": ["--gpu"], "node2.ini": ["--gpu-only", "--gpunum", "1"], "node3.ini": []}
DEBIAN_DATA = Path("/usr/share/datasets/fashion-mnist")


@contextmanager
def running_node(config: str, flags: list[str], data: Path) -> Iterator[None]:
    node = [*FEDBIOMED_RUN, "node", "config", config]
    # The answers to its questions: MNIST's format, the default tags, and the folder.
    answers = f"2\ny\n{data}\n"
    subprocess.run([*node, "add"], input=answers, text=True, stdout=subprocess.DEVNULL, check=True)
    threads = max(1, len(os.sched_getaffinity(0)) // len(NODES))
    command = [*node, "start", *flags, f"--threads={threads}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if "Starting task manager\n" not in (process.stdout or ()):
                sys.exit(f"{config} has not come online.")
            yield
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = DEBIAN_DATA if DEBIAN_DATA.is_dir() else HERE.parent.parent / "data"
    text = "a folder in MNIST's format (default: Debian's Fashion-MNIST, else MNIST is downloaded)"
    parser.add_argument("--data", type=Path, default=default, help=text)
    data = parser.parse_args().data.absolute()

    # A home of its own, which leaves the user's hub and nodes alone.
    Path("runs").mkdir(exist_ok=True)
    os.environ["RIPSTOP_HOME"] = os.path.abspath(tempfile.mkdtemp(prefix="federated-", dir="runs"))
    with ExitStack() as stack:
        subprocess.run([*FEDBIOMED_RUN, "network"], check=True)
        stack.callback(subprocess.run, [*FEDBIOMED_RUN, "network", "stop"], check=True)
        for config, flags in NODES.items():
            stack.enter_context(running_node(config, flags, data))
        subprocess.run([sys.executable, "-m", "ripstop.compat", HERE / "researcher.py"], check=True)


if __name__ == "__main__":
    main()
