"""Checkpoints: when they are written, what they hold, and what happens if they are damaged."""

import hashlib
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from safetensors.torch import load_file

from harness import Fault, assert_same_bits


def test_each_epoch_is_saved_and_the_last_three_are_kept(undisturbed):
    assert sorted({e["step"] for e in undisturbed.events("checkpoint")}) == [13, 26, 39, 52]
    files = list((undisturbed.dir / "checkpoints").iterdir())
    assert {path.suffix for path in files} == {".json", ".safetensors"}
    assert len([path for path in files if path.suffix == ".safetensors"]) == 3


def test_a_checkpoint_is_versioned_checksummed_safetensors(undisturbed):
    manifest = json.loads(undisturbed.manifests()[-1].read_text())
    assert manifest["version"] == 1
    (file,) = manifest["checkpoint"]["files"]
    path = undisturbed.dir / "checkpoints" / f"{file['number']:06}.safetensors"
    assert hashlib.sha256(path.read_bytes()).hexdigest() == file["sha256"]
    tensors, final = load_file(path), undisturbed.weights()
    found = {name: next(t for key, t in tensors.items() if key.endswith(name)) for name in final}
    assert_same_bits(found, final)


def test_checkpoint_every_and_keep_checkpoints_are_obeyed(start, undisturbed):
    run = start(workers=2, checkpoint_every=10, flags=["--keep-checkpoints", 2]).finish()
    run.assert_equals(undisturbed)
    assert [event["step"] for event in run.events("checkpoint")] == [10, 20, 30, 40, 50, 52]
    assert len(list((run.dir / "checkpoints").glob("*.safetensors"))) == 2


def test_a_checkpoint_is_written_when_the_interval_has_passed(start):
    faults = [Fault("dawdle", "update", 4, seconds=1.2)]
    run = start(workers=1, epochs=1, flags=["--checkpoint-interval", 1], faults=faults).finish()
    assert {5, 6} & {event["step"] for event in run.events("checkpoint")}


def test_a_job_resumes_mid_epoch_on_any_number_of_workers(start, undisturbed):
    hold = Fault("hold", "update", 5)
    first = start(workers=3, faults=[hold])
    with first.held_at(hold):
        os.killpg(first.process.pid, signal.SIGINT)  # As a terminal does.
    first.finish(130)
    assert first.events()[-1]["event"] == "stop"

    start(directory=first.dir, faults=[Fault("interrupt", "backward", 17)]).finish(-signal.SIGINT)
    start(directory=first.dir, faults=[Fault("terminate", "update", 30)]).finish(143)

    hold = Fault("hold", "backward", 41)
    fourth = start(workers=2, directory=first.dir, faults=[hold])
    with fourth.held_at(hold):
        fourth.process.terminate()
    fourth.finish(143)

    last = start(workers=5, directory=first.dir).finish()
    last.assert_equals(undisturbed)
    assert last.steps() == list(range(52))
    assert [event["step"] for event in last.events("resume")][1:3] == [18, 31]
    assert "resum" in last.stderr


def test_a_finished_job_trains_no_more_unless_it_is_given_more_epochs(start, undisturbed):
    short = start(workers=1, epochs=2, flags=["--threads", 1]).finish()
    weights = short.weights()
    again = start(workers=2, epochs=2, directory=short.dir).finish()
    assert not again.notes("batch")
    assert again.outcome() == short.outcome()
    assert_same_bits(again.weights(), weights)

    longer = start(workers=2, directory=short.dir).finish()
    assert longer.steps() == list(range(52))
    longer.assert_equals(undisturbed)


def test_damaged_checkpoints_are_set_aside_for_the_one_before(start, undisturbed, finished_dir):
    *_, flipped, truncated = sorted((finished_dir / "checkpoints").glob("*.safetensors"))
    os.truncate(truncated, truncated.stat().st_size // 2)
    content = bytearray(flipped.read_bytes())
    content[-1] ^= 1
    flipped.write_bytes(content)

    run = start(workers=2, directory=finished_dir).finish()
    run.assert_equals(undisturbed)
    assert run.events("resume")[0]["step"] == 26
    for path in (flipped, truncated):
        assert path.name in run.stderr
        assert any(path.name in event["message"] for event in run.events("warning"))
        assert path.with_name(f"{path.name}.damaged").exists()


def test_a_folder_without_a_whole_checkpoint_is_refused_and_left_alone(start, finished_dir):
    for path in (finished_dir / "checkpoints").glob("*.json"):
        os.truncate(path, 100)
    before = sorted((finished_dir / "checkpoints").iterdir())
    run = start(workers=1, directory=finished_dir).finish(1)
    assert "damaged" in run.stderr
    assert "--dir" in run.stderr
    assert sorted((finished_dir / "checkpoints").iterdir()) == before


def test_a_checkpoint_of_a_later_release_is_refused(start, finished_dir):
    path = max((finished_dir / "checkpoints").glob("*.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    assert "Upgrade" in start(workers=1, directory=finished_dir).finish(1).stderr
    assert path.exists()


@pytest.fixture
def small_disk(tmp_path):
    """A mount point, and the command prefix that gives a job its own 2 MB disk there."""
    path = tmp_path / "disk"
    path.mkdir()
    prefix = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=2m none "$0" && exec "$@"',
        path,
    ]
    if subprocess.run(["env", *prefix, "true"], capture_output=True, check=False).returncode:
        pytest.skip("cannot mount a file system in a user namespace")
    return path, prefix


@pytest.mark.parametrize("freed", [True, False])
def test_a_full_disk_loses_nothing_and_is_fatal_only_at_the_end(
    start, undisturbed, small_disk, freed
):
    path, prefix = small_disk
    holds = [Fault("hold", "update", step) for step in (20, 45)]
    run = start(workers=2, directory=path / "run", prefix=prefix, faults=holds)
    disk = Path(f"/proc/{run.process.pid}/root{path}")  # As the job sees it.
    with run.held_at(holds[0]):
        run.wait_until(lambda: list(disk.glob("run/checkpoints/*.json")))
        stored = {file: file.read_bytes() for file in disk.glob("run/checkpoints/*")}
        with pytest.raises(OSError, match="No space"):
            (disk / "ballast").write_bytes(bytes(4 << 20))
    with run.held_at(holds[1]):
        run.wait_until(lambda: "No space" in run.stderr)
        assert all(file.read_bytes() == content for file, content in stored.items())
        if freed:
            (disk / "ballast").unlink()
    run.finish(0 if freed else 1)
    if freed:
        assert run.outcome() == undisturbed.outcome()


def test_a_finished_job_goes_on_to_a_higher_max_steps(start, undisturbed):
    first = start(workers=2, max_steps=20).finish()
    start(workers=1, max_steps=52, directory=first.dir).finish().assert_equals(undisturbed)
    lower = start(workers=1, max_steps=30, directory=first.dir).finish(1)
    assert "max_steps=52 and this script asks for 30" in lower.stderr
