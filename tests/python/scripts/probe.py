"""What a test's script uses to read its plan, report what it saw and suffer faults.

A fault strikes the first time that a worker passes its point at or after its step. It is claimed
by creating a file, so it strikes once however many workers and replays pass there.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

import ripstop

SCRATCH = Path(os.environ["TEST_PLANS"])
PLAN = json.loads((SCRATCH / "plan.json").read_text())
WORKER = int(os.environ.get("RIPSTOP_WORKER", "1"))
SIGNALS = {
    "kill": signal.SIGKILL,
    "freeze": signal.SIGSTOP,
    "terminate": signal.SIGTERM,
    "interrupt": signal.SIGINT,
}

step = -1  # The script keeps this up to date.


def option(name, default=None):
    own = PLAN["worker_options"].get(str(WORKER), {})
    return own.get(name, PLAN["options"].get(name, default))


def note(kind, **values):
    line = json.dumps({"kind": kind, "worker": WORKER, "pid": os.getpid(), **values})
    with open(SCRATCH / "notes.jsonl", "ab", buffering=0) as notes:
        notes.write(f"{line}\n".encode())


def reach(point, samples=()):
    """Suffers the faults that are due here, and returns whether one of them is for the script."""
    due = False
    for number, fault in enumerate(PLAN["faults"]):
        if fault["point"] == point and _applies(fault, samples) and _claim(number, fault):
            note("fault", number=number, step=step, point=point, action=fault["action"])
            due |= fault["action"] == "script"
            _suffer(number, fault)
    return due


def _applies(fault, samples):
    if step < fault["step"] or (fault["sample"] is not None and fault["sample"] not in samples):
        return False
    if fault["who"] in ("leader", "follower"):
        return ripstop.is_leader() == (fault["who"] == "leader")
    return fault["who"] in (None, WORKER)


def _claim(number, fault):
    try:
        os.close(os.open(SCRATCH / f"fault-{number}", os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return fault["always"]
    return True


def _suffer(number, fault):
    match fault["action"]:
        case "raise":
            raise RuntimeError("the planned" + " failure")  # So that only the message has both.
        case "exit":
            os._exit(7)
        case "hold":
            _wait_until((SCRATCH / f"release-{number}").exists)
        case "spin":
            while True:
                pass
        case "sleep":
            time.sleep(fault["seconds"])
        case "run_out_of_memory":
            raise torch.OutOfMemoryError("CUDA out of memory.")
        case "dawdle":
            sys.setswitchinterval(1000)  # No other Python thread runs meanwhile.
            deadline = time.monotonic() + fault["seconds"]
            while time.monotonic() < deadline:
                pass
            sys.setswitchinterval(0.005)
        case "muster":
            _wait_until(_all_arrived)
        case "kill_soon":
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, fault["seconds"])
        case "stop_job":
            events = Path(PLAN["dir"], "events.jsonl")
            before = events.read_text().count('"stopping"')
            os.kill(os.getppid(), signal.SIGTERM)
            _wait_until(lambda: events.read_text().count('"stopping"') > before)
        case "kill_all":
            for pid in [*_peers(), os.getpid()]:
                os.kill(pid, signal.SIGKILL)
        case "kill_peer" | "freeze_peer" as action:
            # While this worker withholds a gradient, a peer that sleeps waits in the exchange.
            peer = _peers("training")[0]
            _wait_until(lambda: _sleeps(peer))
            os.kill(peer, SIGNALS[action.removesuffix("_peer")])
        case action if action in SIGNALS:
            os.kill(os.getpid(), SIGNALS[action])


def _status():
    command = [Path(sys.executable).with_name("ripstop"), "status", PLAN["dir"], "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def _peers(state=None):
    workers = [w for w in _status()["workers"] if state in (None, w["state"])]
    return [w["pid"] for w in workers if w["worker"] != WORKER]


def _all_arrived():
    status = _status()
    return sum(w["state"] != "starting" for w in status["workers"]) >= status["target_workers"]


def _sleeps(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("S")


def _wait_until(condition):
    while not condition():
        time.sleep(0.01)
