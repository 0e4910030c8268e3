"""Starts ranks through `ripstop launch` or another launcher, and reads what they print."""

import json
import os
import re
import socket
import textwrap

from harness import RIPSTOP, Record, Run

# Runs the last argument here, as sshd would there. `ssh -G` gets no answer.
FAKE_SSH = (
    'sh -c \'[ "$1" = -G ] && exit; echo "$@" > "$TEST_SHARED/ssh-arguments"; '
    'for last; do :; done; exec sh -c "$last"\' ssh'
)

PRELUDE = """\
import json, os, signal, subprocess, sys, time
from pathlib import Path

rank = int(os.environ.get("RANK", -1))
shared = Path(os.environ["TEST_SHARED"])

def wait_for(*names):
    while not all((shared / name).exists() for name in names):
        time.sleep(0.01)

def tell(name):
    (shared / name).touch()

def report(**values):
    sys.stdout.write(json.dumps(values) + "\\n")
    sys.stdout.flush()

"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Launched(Run):
    def __init__(self, scratch, line, variables):
        Record.__init__(self, scratch)
        self.faults = []
        scratch.mkdir()
        environment = {k: v for k, v in os.environ.items() if not k.startswith("RIPSTOP_")}
        environment |= {"TEST_SCRATCH": str(scratch), "TEST_SHARED": str(scratch.parent)}
        self.spawn(line, environment | variables)

    def reports(self):
        """What the ranks have passed to `report`, in the order of their tags."""
        found = re.findall(r"^(?:\[(\d+)\] )?(\{.*\})\n", self.stdout, re.MULTILINE)
        return [json.loads(text) for _, text in sorted(found, key=lambda line: line[0])]

    def wait_for(self, *names):
        self.wait_until(lambda: all((self.scratch.parent / name).exists() for name in names))


class Launcher:
    def __init__(self, folder):
        self.folder = folder
        self._started = []

    def __call__(self, *arguments, **variables):
        return self.start(RIPSTOP, "launch", *arguments, **variables)

    def start(self, *line, **variables):
        scratch = self.folder / f"launch-{len(self._started)}"
        self._started.append(Launched(scratch, line, variables))
        return self._started[-1]

    def script(self, body, name="script.py"):
        (self.folder / name).write_text(PRELUDE + textwrap.dedent(body))
        return self.folder / name

    def close(self):
        for run in self._started:
            run.close()
