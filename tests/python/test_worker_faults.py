"""Workers die, freeze and hang at every stage of a step."""

import os
import random
import signal

import pytest

from harness import Fault, muster


def assert_no_step_was_lost(run, undisturbed):
    run.assert_equals(undisturbed)
    assert run.steps() == list(range(52))
    assert not run.events("rollback")


def at_every_stage(action, who):
    return [
        *(Fault(action, "load", 0, who), muster(2)),
        *(Fault(action, "backward", 5, who), muster(7)),
        *(Fault(action, "evaluate", 12, who), muster(14)),
        *(Fault(action, "computed", 17, who), muster(19)),
        *(Fault(f"{action}_peer", "computed", 22, who), muster(24)),
        *(Fault(action, "commit", 27, who), muster(29)),
        *(Fault(action, "update", 32, who), muster(34)),
        *(Fault(action, "give", 38, who), muster(41)),  # The checkpoint at the end of an epoch.
        Fault(action, "backward", 51),  # Anyone: a slow `who` may get no engine in the last step.
    ]


@pytest.mark.parametrize(("workers", "who"), [(2, "leader"), (3, "follower")])
def test_a_worker_killed_at_any_stage_is_replaced(start, undisturbed, workers, who):
    run = start(workers=workers, faults=at_every_stage("kill", who)).finish()
    assert_no_step_was_lost(run, undisturbed)
    assert run.causes() == ["died"] * 9
    assert len(run.events("join")) >= workers + 8


def test_a_worker_frozen_at_any_stage_is_evicted(start, undisturbed):
    faults = at_every_stage("freeze", "leader")
    run = start(workers=2, flags=["--evict-after", 1], faults=faults).finish()
    assert_no_step_was_lost(run, undisturbed)
    assert run.causes() == ["frozen"] * 9


@pytest.mark.parametrize(("action", "cause"), [("kill", "died"), ("freeze", "frozen")])
def test_a_hand_over_survives_the_loss_of_either_side(start, undisturbed, action, cause):
    # From step 17 to 25 nothing but a hand-over asks for the state.
    faults = [Fault("kill", "backward", 17), muster(18), Fault(action, "give", 17)]
    faults += [Fault(action, "receive", who=4), muster(21), muster(24), muster(28)]
    run = start(workers=3, flags=["--evict-after", 1], faults=faults).finish()
    assert_no_step_was_lost(run, undisturbed)
    assert run.causes() == ["died", cause, cause]
    assert run.events("step")[-1]["workers"] == 3


def test_kills_at_arbitrary_instants_change_nothing(start, undisturbed):
    delays = random.Random(0)
    faults = []
    for step in range(1, 48, 3):
        faults += [Fault("kill_soon", "computed", step, seconds=delays.uniform(1e-5, 4e-3))]
        faults += [muster(step + 2)]
    run = start(workers=4, faults=faults).finish()
    run.assert_equals(undisturbed)
    victims = {note["worker"] for note in run.notes("fault") if note["action"] == "kill_soon"}
    assert {e["worker"] for e in run.events("leave") if e["cause"] == "died"} == victims


def test_losing_all_workers_replays_from_the_last_checkpoint(start, undisturbed):
    faults = [Fault("kill_all", "backward", 5), Fault("kill_all", "update", 22)]
    faults += [Fault("kill_all", "evaluate", 38), Fault("kill_all", "commit", 51)]
    run = start(workers=3, faults=faults).finish()
    run.assert_equals(undisturbed)
    assert [event["step"] for event in run.events("rollback")] == [0, 13, 26, 39]
    assert run.steps().count(15) == 2


def test_a_failure_restarts_no_healthy_worker_and_repeats_only_one_step(start, undisturbed):
    faults = [Fault("exit", "backward", 9, who=2), muster(11)]
    run = start(workers=3, faults=faults).finish()
    assert_no_step_was_lost(run, undisturbed)
    assert {note["worker"] for note in run.notes("result")} == {1, 3, 4}
    assert len([n for n in run.notes("batch") if n["step"] != 9]) == len(
        [n for n in undisturbed.notes("batch") if n["step"] != 9]
    )


def test_a_slow_worker_is_not_evicted(start, undisturbed):
    faults = [Fault("dawdle", "backward", 3, seconds=2), Fault("dawdle", "update", 6, seconds=2)]
    run = start(workers=2, flags=["--evict-after", 1], faults=faults).finish()
    assert_no_step_was_lost(run, undisturbed)
    assert not run.causes()


def test_the_step_time_limit_catches_only_the_stuck_worker(start, undisturbed):
    faults = [Fault("spin", "backward", 3), muster(5), Fault("spin", "update", 20)]
    run = start(workers=2, flags=["--step-timeout", 3], faults=faults).finish()
    assert_no_step_was_lost(run, undisturbed)
    assert run.causes() == ["stuck"] * 2
    stuck = [event["worker"] for event in run.events("leave") if event["cause"] == "stuck"]
    assert stuck == [run.struck(faults[index])[0]["worker"] for index in (0, 2)]


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_makes_a_worker_leave_after_its_step(start, undisturbed, workers):
    fault = Fault("terminate", "backward", 6, who=1)
    run = start(workers=workers, faults=[fault, muster(10)]).finish()
    run.assert_equals(undisturbed)
    assert run.causes() == ["signal"]
    assert run.steps() == list(range(52))
    assert len(run.notes("batch")) == len(undisturbed.notes("batch"))
    assert run.events("step")[-1]["workers"] == workers


def test_the_end_of_the_script_is_redone_if_the_leader_dies_there(start, undisturbed):
    run = start(workers=2, faults=[Fault("kill", "end", who="leader")]).finish()
    assert_no_step_was_lost(run, undisturbed)
    assert sum(note["leader"] for note in run.notes("result")) == 1


def test_a_frozen_loader_process_does_not_hold_the_job(start, undisturbed):
    hold = Fault("hold", "update", 3, who=1)
    run = start(workers=1, loader_workers=1, faults=[hold])
    with run.held_at(hold):
        worker = run.status()["workers"][0]["pid"]
        (loader,) = (pid for pid in run.processes() if pid != worker == os.getpgid(pid))
        os.kill(loader, signal.SIGSTOP)
    run.finish().assert_equals(undisturbed)
    assert "stopped by a signal" in run.events("leave")[0]["message"]


def test_a_joiner_sets_up_with_as_many_threads_as_the_first_workers(start):
    run = start(workers=2, epochs=1, faults=[Fault("kill", "backward", 2), muster(4)]).finish()
    assert len(run.notes("set-up")) == 3
    assert len({note["threads"] for note in run.notes("set-up")}) == 1
