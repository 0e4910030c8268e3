"""Starts the agents of one job, each with a run folder of its own unless told otherwise."""

import os
import signal

from harness import Fault, assert_same_bits

TOKEN = {"RIPSTOP_TOKEN": "a secret for one test"}


def hold(step, point="update"):
    return Fault("hold", point, step)


class Hosts:
    def __init__(self, start):
        self._start = start
        self.first = None
        self.address = None

    def listen(self, name="a", *, at="127.0.0.1:0", workers=1, flags=(), **options):
        flags = ["--listen", at, "--host-name", name, *flags]
        run = self._start(workers=workers, flags=flags, variables=TOKEN, **options)
        if self.first is None:
            self.first = run
            run.wait_until(lambda: run.events("host_join"))
            self.address = run.events("host_join")[-1]["address"]
        return run

    def join(self, name, *, at=None, workers=1, flags=(), variables=None, **options):
        flags = ["--join", at or self.address, "--host-name", name, *flags]
        variables = TOKEN | (variables or {})
        return self._start(
            self.first.script,
            workers=workers,
            flags=flags,
            variables=variables,
            beside=self.first,
            **options,
        )


def signal_host(run, number):
    """As when its machine is lost or suspended: every process at once, the agent first."""
    for pid in [run.process.pid, *run.processes()]:
        try:
            os.kill(pid, number)
        except ProcessLookupError:
            assert number == signal.SIGKILL


def pids(run, host):
    """Of all workers that have ever joined from that host."""
    return {event["pid"] for event in run.events("join") if event["host"] == host}


def assert_whole(run, undisturbed):
    """That host's folder has the bits of one machine, and each step once."""
    assert_same_bits(run.weights(), undisturbed.weights())
    assert run.outcome() == undisturbed.outcome()
    assert [(e["step"], e["loss"]) for e in run.events("step")] == [
        (e["step"], e["loss"]) for e in undisturbed.events("step")
    ]
    assert not run.events("rollback")
