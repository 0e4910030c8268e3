"""Kill one of two workers mid-epoch, then show that the weights are those of an undisturbed job."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

SCRIPT = Path(__file__).with_name("fashion_mnist.py")
KILL_AT_STEP = 100  # Of 313.


def say(message: str) -> None:
    """Print a line of the demo's own, clear of the job's progress bar."""
    line = f"==> {message}"
    print(f"\r\x1b[2K\x1b[1m{line}\x1b[0m" if sys.stdout.isatty() else line, flush=True)


def events(folder: Path, kind: str) -> list[dict[str, Any]]:
    """Return the job's events of one kind so far, without a line still being written."""
    path = folder / "events.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [event for event in map(json.loads, lines) if event["event"] == kind]


@contextmanager
def job(folder: Path, *, workers: int) -> Iterator[subprocess.Popen[bytes]]:
    """Run the example on this terminal. Leaving the block waits for it to finish."""
    command = ["ripstop", "run", "-n", str(workers), "--dir", str(folder), os.path.relpath(SCRIPT)]
    say(" ".join(command))
    with subprocess.Popen([sys.executable, "-m", *command]) as launcher:
        try:
            yield launcher
            if launcher.wait() != 0:
                sys.exit(f"the job exited with {launcher.returncode}: see {folder / 'logs'}")
        finally:
            launcher.terminate()


def kill_a_worker(launcher: subprocess.Popen[bytes], folder: Path) -> int:
    """SIGKILL the first worker once both are well into the epoch, and return its id."""
    while len(events(folder, "step")) < KILL_AT_STEP or len(events(folder, "join")) < 2:
        if launcher.poll() is not None:
            sys.exit(f"the job exited with {launcher.returncode} before a worker could be killed")
        time.sleep(0.2)
    gone = {event["worker"] for event in events(folder, "leave")}
    victim = next(event for event in events(folder, "join") if event["worker"] not in gone)
    say(f"kill -9 {victim['pid']}    (worker {victim['worker']}, mid-epoch)")
    os.kill(victim["pid"], signal.SIGKILL)
    return int(victim["worker"])


def check_replaced(folder: Path, victim: int) -> None:
    """Exit unless the victim left and another worker joined in time to train."""
    left = [event["time"] for event in events(folder, "leave") if event["worker"] == victim]
    last_step = events(folder, "step")[-1]["time"]
    for join in events(folder, "join"):
        if left and left[0] <= join["time"] < last_step:
            delay_s = join["time"] - left[0]
            say(f"Worker {join['worker']} replaced worker {victim} after {delay_s:.1f} s.")
            return
    sys.exit(f"worker {victim} was not replaced: see {folder / 'events.jsonl'}")


def main() -> None:
    Path("runs").mkdir(exist_ok=True)
    root = Path(os.path.relpath(tempfile.mkdtemp(prefix="demo-", dir="runs")))
    killed, undisturbed = root / "killed", root / "undisturbed"

    say("First two workers, one of which will be killed.")
    with job(killed, workers=2) as launcher:
        victim = kill_a_worker(launcher, killed)
    check_replaced(killed, victim)

    say("Now one worker, left alone.")
    with job(undisturbed, workers=1):
        pass

    first, second = killed / "final.safetensors", undisturbed / "final.safetensors"
    for path in (first, second):
        print(f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path}")
    if first.read_bytes() != second.read_bytes():
        sys.exit("the two jobs ended with different weights")
    say("The same weights, bit for bit.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
