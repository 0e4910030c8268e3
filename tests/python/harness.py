"""Starts the scripts as real jobs, and reads what they leave behind."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

SCRIPTS = Path(__file__).with_name("scripts")
RIPSTOP = Path(sys.executable).with_name("ripstop")
TIME_LIMIT_S = 150


@dataclass(frozen=True)
class Fault:
    """An action that a worker suffers at a point of its script; see scripts/probe.py."""

    action: str
    point: str
    step: int = -1
    who: int | str | None = None  # A worker's id, "leader" or "follower".
    sample: int | None = None
    always: bool = False
    seconds: float = 0


def muster(step, point="update"):
    """Holds the job until all of its workers, replacements included, are ready to train."""
    return Fault("muster", point, step)


def ripstop_command(*arguments, prefix=()):
    command = [*prefix, RIPSTOP, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)


def assert_same_bits(actual, expected, label=""):
    assert actual.keys() == expected.keys()
    for name, tensor in actual.items():
        other = expected[name]
        assert (tensor.dtype, tensor.shape) == (other.dtype, other.shape), f"{label} {name}"
        pair = [t.contiguous().reshape(-1).view(torch.uint8) for t in (tensor, other)]
        assert torch.equal(*pair), f"{label} {name} differs"


def read_lines(path):
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


class Record:
    """The files of one start of a job. `scratch` is the test's side, and `dir` is Ripstop's."""

    def __init__(self, scratch, directory=None):
        self.scratch = scratch
        self.dir = directory or scratch / "run"
        self.plans = scratch  # The plan and the notes, which the hosts of a job share.

    @property
    def stdout(self):
        return (self.scratch / "stdout").read_text()

    @property
    def stderr(self):
        return (self.scratch / "stderr").read_text()

    def events(self, *kinds):
        events = read_lines(self.dir / "events.jsonl")
        return [event for event in events if not kinds or event["event"] in kinds]

    def notes(self, kind):
        return [note for note in read_lines(self.plans / "notes.jsonl") if note["kind"] == kind]

    def steps(self):
        return [event["step"] for event in self.events("step")]

    def causes(self):
        """Why workers left before the end."""
        return [event["cause"] for event in self.events("leave") if event["cause"] != "finished"]

    def weights(self):
        return load_file(self.dir / "final.safetensors")

    def manifests(self):
        return sorted((self.dir / "checkpoints").glob("*.json"))

    def outcome(self):
        """What the script ended with, which must be the same on all workers."""
        first, *others = (note["outcome"] for note in self.notes("result"))
        assert all(other == first for other in others)
        return first

    def assert_equals(self, other):
        assert_same_bits(self.weights(), other.weights())
        assert self.outcome() == other.outcome()


class Run(Record):
    """A live job: `ripstop run -n workers`, without -n for 0, or plain `python` for None."""

    def __init__(
        self,
        scratch,
        script="loop.py",
        *,
        workers=None,
        faults=(),
        flags=(),
        arguments=(),
        directory=None,
        name_directory=True,
        worker_options=None,
        prefix=(),
        through=None,
        terminal=None,
        beside=None,
        variables=None,
        **options,
    ):
        super().__init__(scratch, directory)
        self.faults = beside.faults if beside else list(faults)
        self.plans = beside.plans if beside else scratch
        self.script = script
        # A command reaches a job only from within its network namespace.
        self.prefix = prefix[:4] if prefix and prefix[0] == "ip" else ()
        scratch.mkdir()
        plan = {
            "dir": str(self.dir),
            "faults": [asdict(fault) for fault in faults],
            "options": options,
            "worker_options": worker_options or {},
        }
        (scratch / "plan.json").write_text(json.dumps(plan))
        environment = {k: v for k, v in os.environ.items() if not k.startswith("RIPSTOP_")}
        environment |= {"TEST_SCRATCH": str(scratch), "TERM": "xterm", "COLUMNS": "160"}
        environment |= {
            "TEST_PLANS": str(self.plans),
            "RIPSTOP_DEVICES": "cpu",
            **(variables or {}),
        }
        if workers is None:
            command = [sys.executable, *(["-m", through, *flags] if through else [])]
            environment |= {"RIPSTOP_DIR": str(self.dir)} if name_directory else {}
        else:
            command = [RIPSTOP, "run", *(["-n", workers] if workers else []), *flags]
            command += ["--dir", self.dir] if name_directory else []
        self.spawn([*prefix, *command, SCRIPTS / script, *arguments], environment, terminal)

    def spawn(self, line, environment, terminal=None):
        scratch = self.scratch
        with open(scratch / "stdout", "w") as stdout, open(scratch / "stderr", "w") as stderr:
            self.process = subprocess.Popen(
                list(map(str, line)),
                cwd=scratch,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=terminal or stdout,
                stderr=terminal or stderr,
                start_new_session=True,
                # A shell leaves SIGINT ignored in what it runs in the background.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def finish(self, code=0):
        """Waits for the end, and checks the exit code, the faults and that nothing lives on."""
        self.wait_until(lambda: self.process.poll() is not None)
        assert self.process.returncode == code, self.stderr
        assert not [fault for fault in self.faults if not self.struck(fault)], self.stderr
        self.wait_until(lambda: not self.processes(), outlasts_job=True)
        return self

    def wait_until(self, condition, *, outlasts_job=False):
        deadline = time.monotonic() + (10 if outlasts_job else TIME_LIMIT_S)
        while True:
            ended = self.process.poll() is not None
            if condition():
                return
            assert outlasts_job or not ended, f"the job ended early:\n{self.stderr}"
            assert time.monotonic() < deadline, f"timed out:\n{self.stderr}"
            time.sleep(0.02)

    def struck(self, fault):
        return [note for note in self.notes("fault") if note["number"] == self.faults.index(fault)]

    @contextlib.contextmanager
    def held_at(self, hold):
        self.wait_until(lambda: self.struck(hold))
        yield
        (self.plans / f"release-{self.faults.index(hold)}").touch()

    def command(self, name, *arguments):
        result = ripstop_command(name, self.dir, *arguments, prefix=self.prefix)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def start_command(self, name):
        return subprocess.Popen([RIPSTOP, name, self.dir], stdout=subprocess.DEVNULL)

    def status(self):
        return json.loads(self.command("status", "--json"))

    def wait_for_workers(self, count):
        self.wait_until(
            lambda: sum(w["state"] != "starting" for w in self.status()["workers"]) == count
        )

    def kill_a_worker(self):
        """From outside, in the middle of training."""
        self.wait_until(self.steps)
        os.kill(self.events("join")[0]["pid"], signal.SIGKILL)

    def processes(self):
        """The live descendants of this job, which are known by the environment it was given."""
        mark = f"TEST_SCRATCH={self.scratch}\0".encode()
        pids = []
        for path in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if mark in (path / "environ").read_bytes():
                    pids.append(int(path.name))
        return pids

    def tcp_sockets(self):
        """The local address of each that the job has open, as /proc writes it."""
        links = set()
        for pid in self.processes():
            for path in Path(f"/proc/{pid}/fd").glob("*"):
                with contextlib.suppress(OSError):
                    links.add(os.readlink(path))
        tables = [path.read_text().splitlines()[1:] for path in Path("/proc/net").glob("tcp*")]
        rows = [line.split() for table in tables for line in table]
        return [row[1].partition(":")[0] for row in rows if f"socket:[{row[9]}]" in links]

    def close(self):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.kill()
        self.process.wait()
