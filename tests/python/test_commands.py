"""`ripstop run`, `status`, `scale` and `stop`, and what a job shows and leaves behind."""

import contextlib
import os
import pty
import re
import signal
import subprocess
import threading
from pathlib import Path

import pytest

from harness import RIPSTOP, SCRIPTS, Fault, ripstop_command


def test_status_describes_a_live_job_and_a_second_job_is_refused(start, undisturbed):
    hold = Fault("hold", "backward", 20)
    run = start(workers=3, faults=[hold])
    with run.held_at(hold):
        run.wait_until(lambda: run.status()["checkpoint_step"] == 13)
        status = run.status()
        assert (status["state"], status["step"], status["epoch"]) == ("running", 20, 1)
        assert status["loss"] == pytest.approx(undisturbed.events("step")[19]["loss"])
        assert status["target_workers"] == 3
        workers = status["workers"]
        assert [(w["worker"], w["state"]) for w in workers] == [(n, "training") for n in (1, 2, 3)]
        assert sum(worker["leader"] for worker in workers) == 1
        assert all(os.getpgid(worker["pid"]) == worker["pid"] for worker in workers)
        assert "running" in run.command("status")

        for count in (1, None):
            second = start(workers=count, directory=run.dir).finish(1)
            assert str(run.dir) in second.stderr
            assert not second.notes("batch")
        for count in (0, -1, "many"):
            assert ripstop_command("scale", run.dir, count).returncode == 2
    run.finish().assert_equals(undisturbed)
    assert len(run.events("start")) == 1
    assert (run.status()["state"], run.status()["step"]) == ("finished", 52)
    assert ripstop_command("scale", run.dir, 2).returncode == 1


def test_stop_saves_a_checkpoint_and_returns_once_the_job_has_ended(start, undisturbed):
    hold = Fault("hold", "update", 17)
    run = start(workers=2, faults=[hold])
    with run.held_at(hold):
        stop = subprocess.Popen([RIPSTOP, "stop", run.dir])
        run.wait_until(lambda: run.events("stopping"))
        assert stop.poll() is None
    assert stop.wait(60) == 0
    assert run.events()[-1]["event"] == "stop"
    run.finish(3)
    status = run.status()
    assert status["state"] == "stopped"
    assert status["checkpoint_step"] == status["step"] == run.steps()[-1] + 1 < 26
    start(workers=1, directory=run.dir).finish().assert_equals(undisturbed)


def test_nothing_outlives_a_killed_launcher(start, undisturbed):
    hold = Fault("hold", "backward", 20, who=1)
    run = start(workers=3, loader_workers=1, faults=[hold])
    run.wait_until(lambda: run.struck(hold) and run.events("checkpoint"))
    assert len(run.processes()) >= 7
    maps = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in run.processes())
    os.kill(run.status()["workers"][1]["pid"], signal.SIGSTOP)
    run.process.kill()
    run.finish(-signal.SIGKILL)
    assert not [path for path in re.findall(r"/dev/shm/\S+", maps) if Path(path).exists()]
    assert run.status()["state"] == "interrupted"
    start(workers=2, directory=run.dir).finish().assert_equals(undisturbed)


def test_a_job_listens_on_no_network_port(start):
    hold = Fault("hold", "update", 2)
    run = start(workers=2, epochs=1, faults=[hold])
    with run.held_at(hold):
        tables = [Path("/proc/net", name) for name in ("tcp", "tcp6", "udp", "udp6")]
        rows = [row for t in tables if t.exists() for row in t.read_text().splitlines()[1:]]
        network = {f"socket:[{row.split()[9]}]" for row in rows}
        for pid in run.processes():
            for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(FileNotFoundError):
                    assert os.readlink(descriptor) not in network
    run.finish()


def test_the_script_gets_its_arguments_and_its_output_is_shown_and_logged(start):
    arguments = ["-n", "7", "--dir", "two words", "--help"]
    run = start(workers=2, epochs=1, arguments=arguments, name_directory=False).finish()
    lines = [f"worker {worker} has arguments {arguments}" for worker in (1, 2)]
    assert sorted(run.stdout.splitlines()) == lines
    (directory,) = (run.scratch / "runs").iterdir()
    for worker, line in enumerate(lines, 1):
        assert line in (directory / "logs" / f"worker-{worker}.log").read_text()
    assert "loss" in run.stderr
    assert "\x1b" not in run.stderr


def test_plain_python_makes_a_folder_under_runs(start):
    run = start(epochs=1, name_directory=False).finish()
    assert len(list(run.scratch.glob("runs/*/final.safetensors"))) == 1


def test_workers_get_no_rank_variables(run_once):
    (note,) = run_once("fine-tune", "fine_tune.py", workers=1).notes("start")
    assert not {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} & set(note["environment"])


def test_events_tell_the_story_in_order(undisturbed):
    events = undisturbed.events()
    assert (events[0]["event"], events[-1]["event"]) == ("start", "done")
    assert [event["time"] for event in events] == sorted(event["time"] for event in events)
    steps = undisturbed.events("step")
    assert [event["epoch"] for event in steps] == [step // 13 for step in range(52)]
    assert [event["samples"] for event in steps] == ([16] * 12 + [7]) * 4
    losses = [event["metrics"]["loss"] for event in undisturbed.events("eval")]
    assert losses == [undisturbed.outcome()[f"val_{epoch}"] for epoch in range(4)]


@pytest.mark.parametrize("workers", [None, 2])
def test_a_terminal_shows_a_progress_bar(start, workers):
    ours, theirs = pty.openpty()
    shown = bytearray()

    def read():
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                shown.extend(chunk)

    def shows_everything():
        text = re.sub(r"\x1b\[[0-9;?]*\w", "", shown.decode(errors="replace"))
        parts = ("━", "step", r"loss \d", "samples/s", r"\d workers?", r"\d:\d\d")
        return any(all(re.search(part, line) for part in parts) for line in text.splitlines())

    faults = [Fault("dawdle", "update", 10, seconds=0.5), Fault("hold", "update", 20)]
    run = start(workers=workers, terminal=theirs, faults=faults)
    os.close(theirs)
    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    with run.held_at(faults[1]):
        run.wait_until(shows_everything)
    run.finish()
    reader.join(10)
    assert shown.rfind(b"\x1b[?25h") >= shown.rfind(b"\x1b[?25l"), "the cursor stayed hidden"


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["dance"],
        ["run"],
        ["run", "missing.py"],
        *(
            ["run", flag, value, SCRIPTS / "loop.py"]
            for flag, value in [
                ("-n", 0),
                ("--seed", -1),
                ("--threads", 0),
                ("--evict-after", 0),
                ("--step-timeout", -1),
                ("--checkpoint-interval", "nan"),
                ("--keep-checkpoints", 0),
            ]
        ),
    ],
)
def test_wrong_usage_exits_with_2_and_makes_no_folder(tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    result = ripstop_command(*arguments)
    assert result.returncode == 2
    assert result.stderr
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("arguments", [["status"], ["stop"], ["scale", 2]])
def test_a_folder_without_a_job_is_named_in_the_error(tmp_path, arguments):
    result = ripstop_command(arguments[0], tmp_path, *arguments[1:])
    assert result.returncode in (1, 2)
    assert str(tmp_path) in result.stderr
    assert "Traceback" not in result.stderr


def test_a_worker_exits_as_python_would(start, tmp_path):
    script = tmp_path / "untidy.py"
    script.write_text(
        "import atexit, ctypes\n"
        "left_open = open('kept.txt', 'w')\n"
        "left_open.write('flushed')\n"
        "atexit.register(print, 'from atexit')\n"
        "ctypes.CDLL(None).printf(b'from C')\n"
    )
    run = start(script, workers=1).finish()
    assert (run.scratch / "kept.txt").read_text() == "flushed"
    assert "from atexit" in run.stdout
    assert "from C" in run.stdout
    assert "leak" not in run.stderr


@pytest.mark.parametrize("arguments", [["--version"], ["--help"], ["status"]])
def test_a_question_is_answered_without_importing_torch(undisturbed, arguments):
    folder = [undisturbed.dir] if arguments == ["status"] else []
    done = ripstop_command(*arguments, *folder, prefix=["env", "PYTHONPROFILEIMPORTTIME=1"])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and done.stdout and "ripstop.cli" in imported
    assert not imported & {"torch", "numpy"}


def test_the_doctor_describes_the_installation_and_passes_its_self_test():
    done = ripstop_command("doctor")
    assert done.returncode == 0, done.stderr
    for words in ("OpenSSL 3", "instruction set", "open files", "GPUs", "gloo", "Self-test passed"):
        assert words in done.stdout


def test_the_doctor_fails_with_the_cause_if_workers_cannot_start(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libtorch is broken')")
    done = ripstop_command("doctor", prefix=["env", f"PYTHONPATH={tmp_path}"])
    assert done.returncode == 1 and "libtorch is broken" in done.stderr
