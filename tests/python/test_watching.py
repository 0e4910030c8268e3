"""TensorBoard's scalars, and `ripstop status --watch`."""

import contextlib
import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.util.tensor_util import make_ndarray

from harness import RIPSTOP, Fault, ripstop_command
from ripstop.display import Display


def scalars(directory, tag):
    """Steps and values, on which TensorBoard's two Python readers must agree."""
    old = event_accumulator.EventAccumulator(str(directory)).Reload()
    new = plugin_event_accumulator.EventAccumulator(str(directory)).Reload()
    found = [(event.step, event.value) for event in old.Scalars(tag)]
    np.testing.assert_equal(
        [(event.step, make_ndarray(event.tensor_proto).item()) for event in new.Tensors(tag)], found
    )
    return found


def assert_has_the_curves_of(directory, undisturbed):
    training = [(e["step"] + 1, e["loss"]) for e in undisturbed.events("step")]
    validation = [(e["step"], e["metrics"]["loss"]) for e in undisturbed.events("eval")]
    for tag, expected in (("training/loss", training), ("validation/loss", validation)):
        found = scalars(directory / "tensorboard", tag)
        np.testing.assert_allclose(found, expected, rtol=np.finfo(np.float32).eps)


def test_plain_python_writes_scalars(undisturbed):
    assert_has_the_curves_of(undisturbed.dir, undisturbed)
    speeds = scalars(undisturbed.dir / "tensorboard", "run/samples_per_s")
    first, second = undisturbed.events("step")[:2]
    assert speeds[0] == (2, pytest.approx(16 / (second["time"] - first["time"]), rel=1e-3))


def test_each_step_appears_once_across_a_rollback_and_a_killed_launcher(start, undisturbed):
    hold = Fault("hold", "update", 32)
    run = start(workers=2, faults=[Fault("kill_all", "update", 22), hold])
    run.wait_until(lambda: run.struck(hold))
    run.status()  # By the time that it answers, the launcher has dealt with the step.
    assert scalars(run.dir / "tensorboard", "training/loss")[-1][0] == 33
    run.process.kill()
    run.finish(-signal.SIGKILL)
    start(workers=1, directory=run.dir).finish()
    assert len(run.events("rollback")) == 2
    assert_has_the_curves_of(run.dir, undisturbed)
    assert scalars(run.dir / "tensorboard", "run/workers")[-1] == (52, 1)


def launch(directory, *steps):
    """Logs and shows steps, each given as its call, its number and its loss. Two Jobs alternate."""
    display = Display(directory, shares_process=False)
    path = directory / "events.jsonl"
    path.touch()
    for call, step, loss in steps:
        event = {"time": 1e9 + path.stat().st_size, "event": "step", "call": call, "step": step}
        event["job"] = call % 2
        event |= {"loss": loss, "end_step": 9, "samples": 1, "workers": 1, "metrics": {"ü": 7}}
        with path.open("a") as log:
            print(json.dumps(event), file=log)
        display.event(json.dumps(event))


def test_each_job_keeps_its_folder_across_a_resume(tmp_path):
    launch(tmp_path, (0, 0, 1), (0, 1, None), (1, 0, 3), (1, 1, 4), (1, 2, 5))
    launch(tmp_path, (1, 1, 6), (1, 2, 7), (2, 2, 8))
    first, second = tmp_path / "tensorboard", tmp_path / "tensorboard/job-2"
    np.testing.assert_equal(scalars(first, "training/loss"), [(1, 1), (2, np.nan), (3, 8)])
    assert scalars(second, "training/loss") == [(1, 3), (2, 6), (3, 7)]
    assert scalars(second, "training/ü") == [(1, 7), (2, 7), (3, 7)]


def test_nothing_is_written_without_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    launch(tmp_path, (0, 0, 1))
    assert not (tmp_path / "tensorboard").exists()


def test_a_job_that_cannot_write_scalars_warns_once_and_finishes(start, undisturbed, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/tensorboard").touch()
    run = start(workers=1, directory=tmp_path / "run").finish()
    run.assert_equals(undisturbed)
    assert len(re.findall("warning: cannot create .*TensorBoard", run.stderr)) == 1


@pytest.fixture
def watch():
    with contextlib.ExitStack() as stack:

        def watch(run, *flags, stdout=subprocess.PIPE):
            process = subprocess.Popen(
                [RIPSTOP, "status", run.dir, "--watch", "--interval", "0.1", *flags],
                stdout=stdout,
                stderr=subprocess.PIPE,
                text=True,
                env=os.environ | {"TERM": "xterm", "COLUMNS": "160"},
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield watch


def test_watching_shows_each_worker_until_the_job_ends(start, watch):
    hold = Fault("hold", "backward", 20)
    run = start(workers=2, faults=[hold])
    with run.held_at(hold):
        as_text, as_json = watch(run), watch(run, "--json")
        first, second = (json.loads(as_json.stdout.readline()) for _ in range(2))
        assert first["state"] == second["state"] == "running"
        watched = [as_text.stdout.readline().rstrip() for _ in range(5)]
        for lines in (watched, run.command("status").splitlines()):
            headings, *rows = (re.split("  +", line.strip()) for line in lines[2:])
            for row, worker in zip(rows, first["workers"], strict=True):
                cells = dict(zip(headings, row, strict=True))
                assert (cells["host"], cells["device"]) == (socket.gethostname(), "cpu")
                assert (cells["pid"], cells["engines"]) == (
                    str(worker["pid"]),
                    str(worker["engines"]),
                )
                assert re.fullmatch(r"[\d.]+ m?s", cells["step time"])
                shares = (cells[name] for name in ("loading", "computing", "waiting"))
                assert sum(int(share[:-1]) for share in shares) == pytest.approx(100, abs=2)
    text, lines = as_text.stdout.read(), as_json.stdout.readlines()
    run.finish()
    assert as_text.wait() == as_json.wait() == 0
    assert "finished, 52 steps done" in text.strip().splitlines()[-1]
    assert "\x1b" not in text
    assert [json.loads(line) for line in lines][-1] == run.status()


def test_a_terminal_is_redrawn_and_ctrl_c_or_a_closed_pipe_ends_only_the_watching(start, watch):
    hold = Fault("hold", "update", 5)
    run = start(epochs=1, faults=[hold])
    with run.held_at(hold):
        ours, theirs = pty.openpty()
        live, piped = watch(run, stdout=theirs), watch(run)
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while shown.count(b"computing") < 2:
                shown += terminal.read(4096)
            live.send_signal(signal.SIGINT)
            while chunk := terminal.read(4096):
                shown += chunk
        assert (live.wait(), live.stderr.read()) == (128 + signal.SIGINT, "")
        assert b"\x1b[1A" in shown, "the cursor never went back up"
        assert shown.rfind(b"\x1b[?25h") > shown.rfind(b"\x1b[?25l"), "the cursor stayed hidden"
        piped.stdout.close()
        assert (piped.wait(), piped.stderr.read()) == (128 + signal.SIGPIPE, "")
    run.finish()


def test_watching_a_job_that_has_ended_shows_it_once(undisturbed):
    result = ripstop_command("status", undisturbed.dir, "--watch")
    assert (result.returncode, result.stdout.count("52 steps done")) == (0, 1)


@pytest.mark.parametrize("end_step", [None, 1])
@pytest.mark.parametrize("terminal", [False, True])
def test_progress_needs_no_known_end(tmp_path, capsys, monkeypatch, end_step, terminal):
    monkeypatch.setattr("ripstop.display.is_terminal", lambda _: terminal)
    with contextlib.closing(Display(tmp_path, shares_process=False)) as display:
        for step in range(3):
            event = {"time": 1e9 + 20 * step, "event": "step", "step": step, "end_step": end_step}
            display.event(json.dumps(event | {"loss": 1, "samples": 100, "workers": 1}))
    last = capsys.readouterr().err.strip().split("\n")[-1]
    assert "step 3" in last
    assert "5 samples/s" in last
    assert "left" not in last
    assert "None" not in last
