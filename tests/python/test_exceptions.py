"""Exceptions, non-finite losses and workers that disagree."""

import re

import pytest

from harness import Fault, muster

FAILURE = "RuntimeError: the planned failure"


def test_a_passing_error_is_retried_on_another_worker(start, undisturbed):
    faults = [Fault("raise", "load", 3), muster(5), Fault("raise", "backward", 15), muster(17)]
    faults += [Fault("script", "loss", 20), muster(22), Fault("raise", "evaluate", 25)]
    run = start(workers=2, faults=faults).finish()
    run.assert_equals(undisturbed)
    assert run.steps() == list(range(52))
    assert run.causes() == ["exception"] * 4


@pytest.mark.parametrize(
    ("workers", "action", "point"),
    [(3, "raise", "load"), (1, "raise", "backward"), (2, "script", "loss")],
)
def test_a_repeated_error_stops_the_job_with_its_last_good_state(
    start, undisturbed, workers, action, point
):
    batch = next(note for note in undisturbed.notes("batch") if note["step"] == 18)
    fault = Fault(action, point, 18, sample=batch["samples"][1], always=True)
    run = start(workers=workers, faults=[fault]).finish(1)

    assert len({note["worker"] for note in run.struck(fault)}) == len(run.struck(fault)) == 2
    last = run.events()[-1]
    assert last["event"] == "fail"
    assert "step 18" in last["message"]
    assert re.search(r"\D+".join(map(str, batch["samples"])), last["message"])
    assert run.stderr.count("Traceback") == 1
    assert re.search(FAILURE if action == "raise" else "nan|finite", run.stderr)
    assert run.status()["state"] == "failed"
    assert not (run.dir / "final.safetensors").exists()

    resumed = start(workers=2, directory=run.dir).finish()
    resumed.assert_equals(undisturbed)
    assert resumed.events("resume")[0]["step"] == 18


def test_an_error_in_the_update_is_not_retried_and_never_saved(start, undisturbed):
    run = start(workers=2, faults=[Fault("raise", "update", 18, always=True)]).finish(1)
    assert run.stderr.count("Traceback") == 1
    assert FAILURE in run.stderr
    assert len(run.events("join")) == 2
    start(workers=1, directory=run.dir).finish().assert_equals(undisturbed)


def test_plain_python_raises_at_once(start):
    fault = Fault("raise", "backward", 18, always=True)
    run = start(faults=[fault]).finish(1)
    assert len(run.struck(fault)) == 1
    assert FAILURE in run.stderr
    assert run.events()[-1]["event"] == "fail"


@pytest.mark.parametrize("point", ["start", "end"])
def test_an_error_outside_training_fails_the_job(start, point):
    run = start(workers=2, epochs=1, faults=[Fault("raise", point, always=True)]).finish(1)
    assert FAILURE in run.stderr
    assert run.events()[-1]["event"] == "fail"


@pytest.mark.parametrize(("point", "step"), [("start", -1), ("backward", 18), ("update", 18)])
def test_a_job_that_makes_no_progress_stops(start, point, step):
    fault = Fault("kill", point, step, always=True)
    run = start(workers=2, faults=[fault]).finish(1)
    assert "progress" in run.events("fail")[0]["message"]
    assert len(run.struck(fault)) < 30


def test_drift_stops_the_job_and_names_the_tensor(start, undisturbed):
    run = start(workers=2, faults=[Fault("script", "drift", 20, who="leader")]).finish(1)
    assert "net.3.weight" in run.events("fail")[0]["message"]
    assert "net.3.weight" in run.stderr
    start(workers=1, directory=run.dir).finish().assert_equals(undisturbed)


def test_a_break_on_one_worker_is_an_error(start):
    run = start(workers=2, faults=[Fault("script", "break", 5)]).finish(1)
    assert "job.stop()" in run.stderr


def test_stop_on_one_worker_equals_a_break_on_all(start):
    stopped = start(workers=3, faults=[Fault("script", "stop", 17, who="follower")]).finish()
    broken = start(workers=2, break_at=17).finish()
    assert stopped.steps() == broken.steps() == list(range(18))
    stopped.assert_equals(broken)


@pytest.mark.parametrize("prelude", ["buffer", "replaced", "moment", "group"])
def test_a_retry_does_not_repeat_what_came_before_the_inner_loop(start, prelude):
    options = {"workers": 1, "epochs": 1, "prelude": prelude}
    retried = start(faults=[Fault("raise", "backward", 5)], **options).finish()
    retried.assert_equals(start(**options).finish())


def test_weights_that_a_bad_gradient_has_spoilt_are_not_saved(start, undisturbed):
    run = start(workers=1, faults=[Fault("script", "spoil", 18, always=True)]).finish(1)
    start(workers=1, directory=run.dir).finish().assert_equals(undisturbed)
