"""A joiner or a resume that is not the same job is refused, and nothing is lost."""

import re

import pytest

from harness import Fault

MISMATCHES = {
    "engines": ({"engines": 8}, r"engines=4.*asks for 8"),
    "model": ({"width": 12}, r"net\.0\.weight|model"),
    "seed": ({"seed": 3}, r"seed=0.*asks for 3"),
    "data": ({"data_seed": 9}, r"data|sample"),
    "size": ({"samples": 150}, r"199.*150"),
    "batch_size": ({"batch_size": 5}, r"batch_size=4.*asks for 5"),
}


def stored(directory):
    paths = [directory / "final.safetensors", *(directory / "checkpoints").iterdir()]
    return {path.name: path.read_bytes() for path in paths}


def test_mismatched_joiners_are_refused_while_the_job_goes_on(start, undisturbed):
    options = {3 + index: change for index, (change, _) in enumerate(MISMATCHES.values())}
    holds = [Fault("hold", "update", step, who="leader") for step in (3, 20)]
    run = start(workers=2, worker_options=options, faults=holds)
    with run.held_at(holds[0]):
        run.command("scale", 2 + len(options))
        run.wait_until(lambda: all(w["state"] != "starting" for w in run.status()["workers"]))
    with run.held_at(holds[1]):
        run.wait_until(lambda: len(run.causes()) == len(options))
    run.finish().assert_equals(undisturbed)

    assert run.causes() == ["refused"] * len(options)
    messages = {event["worker"]: event.get("message") for event in run.events("leave")}
    for worker, (_, pattern) in zip(options, MISMATCHES.values(), strict=True):
        assert re.search(pattern, messages[worker], re.DOTALL)
    assert len(list((run.dir / "logs").glob("worker-*.log"))) == 2 + len(options)


@pytest.mark.parametrize(
    ("kind", "workers"), [("engines", 2), ("model", 1), ("seed", 1), ("data", None)]
)
def test_a_mismatched_resume_names_the_cause_and_the_way_out(start, finished_dir, kind, workers):
    change, pattern = MISMATCHES[kind]
    before = stored(finished_dir)
    run = start(workers=workers, directory=finished_dir, **change).finish(1)
    assert re.search(pattern, run.stderr, re.DOTALL)
    assert re.search("--dir|RIPSTOP_DIR", run.stderr)
    assert stored(finished_dir) == before


def test_an_empty_data_set_fails_the_job(start):
    run = start(workers=2, samples=0).finish(1)
    assert "empty" in run.stderr
