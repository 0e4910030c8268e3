"""Seeded faults against one job, from outside and at any moment of its steps."""

import contextlib
import json
import os
import random
import signal
import time
from collections import Counter
from pathlib import Path

import ripstop
from harness import TIME_LIMIT_S
from ripstop import _core
from several_hosts import TOKEN, signal_host

SCRIPT = Path(__file__).with_name("train.py")
RULES = ["--threads=1", "--evict-after=0.5"]
WORKERS = 3


class Storm:
    """`weights` has the odds of each fault, which is a method. The seed decides their order, their
    victims and the pauses. Where in a step they strike is up to the machine."""

    def __init__(self, start, arguments, weights, seed, *, spares_one=False):
        self.struck = Counter()
        self.footprints = []
        self._start, self._arguments, self._weights = start, arguments, weights
        self._random = random.Random(seed)
        self._spares_one, self._spared = spares_one, None
        self._flags = [*RULES, *(["--listen=127.0.0.1:0"] if "host_joins" in weights else [])]
        self._guest, self._furthest = None, 0
        self.runs = [self._launch(None)]

    @property
    def run(self):
        return self.runs[-1]

    def rage(self, faults, last_step):
        """Until it has struck so often, or the job is that far. Then that may end in peace."""
        while (
            self.struck.total() < faults and (status := self._after_progress())["step"] < last_step
        ):
            if self._spares_one:
                self._spared = self._spared or status["workers"][0]["pid"]
                self._note_footprint(status)
            for _ in range(self._random.choice([1, 1, 1, 2, 3])):
                time.sleep(self._random.uniform(0, 0.02))
                (name,) = self._random.choices([*self._weights], self._weights.values())
                self.struck[name] += bool(getattr(self, name)())
        if self._guest is not None:
            self.host_is_lost()
        self.run.finish()

    def _launch(self, directory):
        options = {"flags": self._flags, "arguments": self._arguments, "variables": TOKEN}
        return self._start(SCRIPT, workers=WORKERS, directory=directory, **options)

    def _status(self):
        with contextlib.suppress(ripstop.RipstopError):
            if (status := json.loads(_core.job_status(self.run.dir)))["state"] == "running":
                return status
        return {"step": -1, "workers": []}

    def _after_progress(self):
        """Waits for steps beyond all earlier ones, since a job gives up if it keeps losing workers
        without any."""
        deadline, last, rises = time.monotonic() + TIME_LIMIT_S, -1, 0
        while rises < 2:
            assert self.run.process.poll() is None, self.run.stderr[-3000:]
            assert time.monotonic() < deadline, f"no progress:\n{self.run.stderr[-3000:]}"
            time.sleep(0.01)
            status = self._status()
            rises += last >= 0 and status["step"] > self._furthest
            last, self._furthest = status["step"], max(self._furthest, status["step"])
        return status

    def _note_footprint(self, status):
        """Of the agent and of one worker that lives through it all, with a full roster."""
        if [worker["state"] for worker in status["workers"]] == ["training"] * WORKERS:
            pids = self.run.process.pid, self._spared
            self.footprints.append([figure for pid in pids for figure in _footprint(pid)])

    def _signal(self, number, victims):
        """Through a pidfd, and only if it is this job's, so that no reused number is hit."""
        struck = False
        for pid in victims:
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                stack.callback(os.close, process := os.pidfd_open(pid))
                if (
                    f"{self.run.scratch.parent}/".encode()
                    in Path(f"/proc/{pid}/environ").read_bytes()
                ):
                    signal.pidfd_send_signal(process, number)
                    struck = True
        return struck

    def _workers(self):
        return [w["pid"] for w in self._status()["workers"] if w["pid"] not in (0, self._spared)]

    def _one_worker(self):
        workers, draw = self._workers(), self._random.random()
        return workers[int(draw * len(workers)) :][:1]

    def kill(self):
        return self._signal(signal.SIGKILL, self._one_worker())

    def freeze(self):
        return self._signal(signal.SIGSTOP, self._one_worker())

    def stall(self):
        """A freeze that ends at about the time of the eviction."""
        victim, pause = self._one_worker(), self._random.uniform(0.3, 0.7)
        struck = self._signal(signal.SIGSTOP, victim)
        time.sleep(pause)
        self._signal(signal.SIGCONT, victim)
        return struck

    def leave(self):
        return self._signal(signal.SIGTERM, self._one_worker())

    def kill_all(self):
        struck = self._signal(signal.SIGKILL, self._workers())
        self._after_progress()
        return struck

    def rescale(self):
        """Up, which is a join, or down. The oldest workers stay."""
        now = self._status().get("target_workers")
        sizes = [size for size in (2, WORKERS, WORKERS, 4, 6) if size != now]
        _core.scale_job(self.run.dir, self._random.choice(sizes))
        return True

    def restart(self):
        number = self._random.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
        self.run.process.send_signal(number)
        self.run.finish(-number if number == signal.SIGKILL else 128 + number)
        self.runs.append(self._launch(self.run.dir))
        self._after_progress()
        return True

    def host_joins(self):
        if self._guest is not None:
            return False
        flags = [*RULES, "--join", self.run.events("host_join")[0]["address"]]
        options = {"flags": flags, "arguments": self._arguments, "variables": TOKEN}
        self._guest = self._start(SCRIPT, workers=2, **options)
        return True

    def host_is_lost(self):
        if (guest := self._guest) is None:
            return False
        signal_host(guest, signal.SIGKILL)
        guest.finish(-signal.SIGKILL)
        self._guest = None
        return True


def _footprint(pid):
    """Its private memory in MB, and its descriptors."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) / 1000, len(os.listdir(f"/proc/{pid}/fd"))
