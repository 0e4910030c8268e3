"""The result depends neither on the number of workers nor on when they come and go."""

import pytest
import torch

from harness import Fault, muster


@pytest.mark.parametrize("workers", [1, 2, 3, 5])
def test_any_number_of_workers_equals_plain_python(start, undisturbed, workers):
    run = start(workers=workers).finish()
    run.assert_equals(undisturbed)
    assert run.steps() == list(range(52))
    assert {event["workers"] for event in run.events("step")} == {workers}
    assert [e["loss"] for e in run.events("step")] == [
        e["loss"] for e in undisturbed.events("step")
    ]
    assert len(run.notes("batch")) == len(undisturbed.notes("batch"))
    # Shares are even until speeds are known. Later, a spare may relieve a slow worker.
    first = [note["pid"] for note in run.notes("batch") if note["step"] == 0]
    assert len(set(first)) == min(workers, 4)
    assert sum(note["leader"] for note in run.notes("result")) == 1
    assert not run.causes()


def test_each_sample_reaches_the_gradient_once_per_epoch(undisturbed):
    uses = undisturbed.weights()["uses"]
    torch.testing.assert_close(uses[:4], torch.ones(4, 199))
    assert not uses[4:].any()


def test_scaling_up_and_down_changes_nothing(start, undisturbed):
    targets = {5: 3, 15: 5, 25: 1, 35: 2}
    holds = [Fault("hold", "update", step, who="leader") for step in targets]
    run = start(workers=1, faults=holds)
    for hold in holds:
        with run.held_at(hold):
            run.command("scale", targets[hold.step])
            if targets[hold.step] > 1:
                run.wait_for_workers(targets[hold.step])
    run.finish().assert_equals(undisturbed)
    workers = [event["workers"] for event in run.events("step")]
    assert [workers[step + 4] for step in targets] == list(targets.values())
    assert run.causes() == ["scale"] * 4
    assert run.steps() == list(range(52))


def test_loader_processes_change_nothing_even_if_they_or_their_worker_die(start, undisturbed):
    faults = [Fault("kill", "load", sample=100), Fault("kill", "backward", 20), muster(22)]
    run = start(workers=2, loader_workers=2, faults=faults).finish()
    run.assert_equals(undisturbed)
    assert run.struck(faults[0])[0]["pid"] not in {e["pid"] for e in run.events("join")}


def test_joiners_catch_up_with_two_fits_unfrozen_layers_and_an_unseeded_split(start, run_once):
    expected = run_once("fine-tune", "fine_tune.py", workers=1)
    faults = [
        *(Fault("kill", "step_end", 6, who="leader"), muster(8, "step_end")),
        *(Fault("kill", "between"), muster(22, "step_end")),
        *(Fault("kill", "eval_end", 25, who="leader"), muster(31, "step_end")),
        *(Fault("kill", "step_end", 35), muster(37, "step_end")),
        Fault("kill_all", "step_end", 44),
    ]
    run = start("fine_tune.py", workers=2, faults=faults).finish()
    run.assert_equals(expected)
    assert len(run.events("join")) == 8
    assert len(run.events("rollback")) == 1

    outcome, initial = run.outcome(), run.notes("initial")[0]["digests"]
    assert outcome["steps"] == 50
    assert outcome["after_first"][0] == initial[0] != outcome["after_second"][0]
    assert outcome["after_first"][1] != initial[1]
    assert all(n["draws"] == expected.notes("start")[0]["draws"] for n in run.notes("start"))


def test_the_seed_decides_the_start_and_is_adopted_on_resume(start, run_once):
    other = run_once("fine-tune", "fine_tune.py", workers=1)
    flags = ["--seed", 5, "--threads", 2]
    expected = start("fine_tune.py", workers=1, flags=flags).finish()
    draws = zip(expected.notes("start")[0]["draws"], other.notes("start")[0]["draws"], strict=True)
    assert all(a != b for a, b in list(draws)[:3])

    hold = Fault("hold", "step_end", 36)
    first = start("fine_tune.py", workers=2, flags=flags, faults=[hold])
    with first.held_at(hold):
        first.process.kill()
    first.finish(-9)
    start("fine_tune.py", workers=3, directory=first.dir).finish().assert_equals(expected)
