"""Split models on real workers, against the same script with one stage."""

import signal

import pytest
import torch
from safetensors.torch import load_file

from harness import Fault, assert_same_bits, muster
from several_hosts import hold, signal_host

SMALL = ["sequential", "residual", "frozen", "sparse", "bf16", "fp16", "fp16_general", "sampled"]
LARGE = ["resnet", "roberta", "bert", "llama", "gpt2"]
ALL = [*SMALL, *LARGE, "lora", "thawing"]
UNTIED = [name for name in ALL if name not in ("gpt2", "thawing")]
CUT = {"sequential": ["block1"], "frozen": ["block1"]}
LONG = {"epochs": 4, "checkpoint_every": 6}


def weights(run, name):
    return load_file(run.plans / f"{name}.safetensors")


def assert_same(run, other, names):
    for name in names:
        assert_same_bits(weights(run, name), weights(other, name), name)
        assert run.outcome()[name] == other.outcome()[name]


def plans(run):
    return [event["stages"] for event in run.events("split")]


@pytest.fixture
def whole(run_once):
    return run_once("whole-models", "split.py", models=ALL)


@pytest.fixture
def halved(run_once):
    options = {"models": ALL, "stages": 2, "split_at": CUT}
    return run_once("halved-models", "split.py", workers=2, **options)


@pytest.fixture
def long_whole(run_once):
    return run_once("long-whole", "split.py", **LONG)


def assert_ends_like(run, reference):
    assert_same(run, reference, ["sequential"])
    assert_same_bits(run.weights(), reference.weights())
    assert_same_bits(*(load_file(r.dir / "best.safetensors") for r in (run, reference)))


def assert_tied_and_near(run, whole):
    ours, theirs = weights(run, "gpt2"), weights(whole, "gpt2")
    assert torch.equal(ours["lm_head.weight"], ours["transformer.wte.weight"])
    # Adam blows up the rounding of a gradient that should be zero, as that of a key's bias is.
    for name in (name for name in ours if "c_attn.bias" not in name):
        torch.testing.assert_close(ours[name], theirs[name], rtol=0, atol=2e-5)


def test_two_stages_give_the_bits_of_one(halved, whole):
    assert_same(halved, whole, UNTIED)
    torch.testing.assert_close(weights(halved, "thawing"), weights(whole, "thawing"))
    assert_tied_and_near(halved, whole)
    assert len(plans(halved)) == len(ALL)
    first, second = plans(halved)[0]
    assert (first["parameters"], second["first_layer"], second["layers"]) == (2240, "block1.0", 9)
    assert "stage 1: block1.0 to head; 9 layers, 3,563 parameters, about" in halved.stderr


@pytest.mark.long
def test_replicas_cover_for_killed_workers_of_every_model(start, halved):
    # The dead are replaced as the script goes on, so that each model starts with replicas.
    names = ["sequential", *LARGE]
    faults = []
    for name in names:
        faults += [muster(1, f"{name} update"), Fault("kill", f"{name} update", 4)]
    options = {"models": names, "stages": 2, "pipeline": {"balance": "memory"}}
    run = start("split.py", workers=4, faults=faults, **options).finish()
    assert run.causes() == ["died"] * len(names)
    assert not run.events("rollback")
    assert_same(run, halved, names)


@pytest.mark.long
def test_three_stages_give_the_bits_of_one_although_only_holders_are_killed(start, whole):
    names = ["sequential", "sampled", *LARGE]
    faults = [Fault("kill", f"{name} update", 7) for name in names]
    options = {"models": names, "stages": 3, "checkpoint_every": 4}
    run = start("split.py", workers=3, faults=faults, **options).finish()
    assert [event["step"] for event in run.events("rollback")] == [4] * len(faults)
    assert all(len(plan) == 3 for plan in plans(run))
    assert_same(run, whole, names[:-1])
    assert_tied_and_near(run, whole)


@pytest.mark.parametrize(
    ("pipeline", "stages", "workers", "flags"),
    [
        ({"schedule": "gpipe", "recompute": True}, 3, 5, []),
        ({"recompute": True}, 2, 4, ["--devices", "cpu:0"]),
        ({"schedule": "serial"}, 2, 2, []),
    ],
)
def test_no_way_of_running_the_stages_changes_a_bit(start, whole, pipeline, stages, workers, flags):
    names = ["residual", "fp16_general" if flags else "sequential"]  # A device has no fused update.
    options = {"models": names, "stages": stages, "pipeline": pipeline, "loader_workers": 1}
    assert_same(start("split.py", workers=workers, flags=flags, **options).finish(), whole, names)


def test_a_worker_holds_only_its_stage_and_ends_with_the_whole_model(start, run_once):
    options = {"calls": 2, "note_holdings": True}
    run = start("split.py", workers=2, stages=2, split_at=CUT, **options).finish()
    assert_ends_like(run, run_once("two-calls", "split.py", **options))
    assert len(run.notes("result")) == 2
    holdings = {(n["names"][0], len(n["names"]), n["states"]) for n in run.notes("holding")}
    assert holdings == {("first.weight", 6, 6), ("block1.2.weight", 10, 10)}
    # Each absent parameter is one number.
    assert {n["bytes"] for n in run.notes("holding")} == {4 * (2240 + 10), 4 * (3563 + 6)}


def test_faults_within_a_pass_cost_a_replica_no_step(start, long_whole):
    faults = [
        *(muster(1), Fault("kill", "first", 2)),
        *(muster(4), Fault("freeze", "head backward", 6)),
        *(muster(8), Fault("kill", "head evaluation", 9)),
        *(muster(11), Fault("raise", "first backward", 13)),
    ]
    flags = ["--evict-after", 1]
    run = start("split.py", workers=4, faults=faults, flags=flags, stages=2, **LONG).finish()
    assert run.causes() == ["died", "frozen", "died", "exception"]
    assert run.steps() == list(range(20))
    assert_ends_like(run, long_whole)


def test_the_only_holder_is_replaced_and_no_other_worker_is(start, long_whole):
    faults = [Fault("kill", "head", 3), Fault("terminate", "head", 8), Fault("spin", "head", 14)]
    flags = ["--step-timeout", 5]
    run = start("split.py", workers=2, faults=faults, flags=flags, stages=2, **LONG).finish()
    assert run.causes() == ["died", "signal", "stuck"]
    assert [(e["from_step"], e["step"]) for e in run.events("rollback")] == [(3, 0), (14, 12)]
    assert len({event["pid"] for event in run.events("join")}) == 2 + len(faults)
    assert_ends_like(run, long_whole)


def test_a_checkpoint_resumes_with_any_number_of_stages(start, long_whole):
    folder = None
    for stages, stop in ((2, 3), (1, 7), (3, 12), (2, None)):
        faults = [Fault("stop_job", "update", stop)] if stop else []
        run = start(
            "split.py", workers=stages, stages=stages, faults=faults, directory=folder, **LONG
        ).finish(128 + signal.SIGTERM if stop else 0)
        folder = run.dir
    assert run.steps() == list(range(20))
    assert_ends_like(run, long_whole)
    split, plain = (
        load_file(r.manifests()[-1].with_suffix(".safetensors")) for r in (run, long_whole)
    )
    assert_same_bits(split, plain)


def test_too_few_workers_pause_the_job_until_more_come(start, long_whole):
    run = start("split.py", workers=3, faults=[hold(4)], stages=2, **LONG)
    with run.held_at(hold(4)):
        assert sorted(worker["stage"] for worker in run.status()["workers"]) == [0, 0, 1]
        assert " stage " in run.command("status")
        run.command("scale", 1)
    run.wait_until(lambda: run.events("pause"))
    assert "1 of the 2 workers that stages=2 asks for" in run.events("pause")[0]["message"]
    run.command("scale", 2)
    assert run.finish().steps() == list(range(20))
    assert_ends_like(run, long_whole)


def test_stages_span_hosts_and_outlive_the_coordinators(hosts, long_whole):
    faults = [hold(3), hold(9)]
    options = {"script": "split.py", "faults": faults, "stages": 2, **LONG}
    first = hosts.listen(workers=1, flags=["--evict-after", 2], **options)
    second = hosts.join("b")
    with first.held_at(faults[0]):
        others = [second, hosts.join("c", workers=2)]
        first.wait_for_workers(4)
    with first.held_at(faults[1]):
        signal_host(first, signal.SIGKILL)
    for run in others:
        run.finish()
        assert run.events("takeover")
        assert_ends_like(run, long_whole)


@pytest.mark.parametrize(
    ("workers", "fault", "words"),
    [
        (1, None, ["stages=2 needs a worker for each stage", "ripstop run -n 2"]),
        (2, Fault("raise", "head", 2, always=True), ["twice in step 2 (engine 0, stage 1)"]),
        (2, Fault("run_out_of_memory", "first", 1, always=True), ["stage 0", "more stages"]),
        (2, Fault("script", "save", 1), ["only its stage of a split model", "after fit"]),
        (2, Fault("script", "drift", 3), ["drifted apart", "job.state differs"]),
    ],
)
def test_a_job_that_cannot_go_on_says_why(start, workers, fault, words):
    run = start("split.py", workers=workers, faults=[fault] if fault else [], stages=2).finish(1)
    assert all(word in run.stderr for word in words), run.stderr
