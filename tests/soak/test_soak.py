import os
from collections import Counter
from itertools import count
from statistics import median

import pytest

from harness import assert_same_bits
from storm import SCRIPT, Storm

pytestmark = pytest.mark.timeout(0)  # Each wait has a limit of its own.

EPOCHS, STEPS_IN_EPOCH = 15, 100
ON_WORKERS = {"kill": 40, "freeze": 8, "stall": 4, "leave": 15, "rescale": 25}
ON_ALL = ON_WORKERS | {"kill_all": 5, "restart": 3}
JOBS = {
    # Stages, faults, and whether one worker is spared so that its memory can be watched.
    "data parallel": (1, ON_ALL, False),
    "one lasting worker": (1, ON_WORKERS, True),
    "two hosts": (1, ON_WORKERS | {"host_joins": 20, "host_is_lost": 2}, False),
    "pipeline": (2, ON_ALL, False),
}


def history_of(run):
    """Each step's loss. One that was replayed must have had the same each time."""
    losses = {}
    for event in run.events("step"):
        assert losses.setdefault(event["step"], event["loss"]) == event["loss"], event
    return losses


def assert_flat(footprints):
    """Between the second quarter of a run and the last."""
    quarter = len(footprints) // 4
    assert quarter >= 3
    early, late = (
        [median(column) for column in zip(*part, strict=True)]
        for part in (footprints[quarter : 2 * quarter], footprints[-quarter:])
    )
    names = ("agent, MB", "its descriptors", "worker, MB", "its descriptors")
    print(*(f"  {n}: {a:g} to {b:g}" for n, a, b in zip(names, early, late, strict=True)), sep=";")
    assert all(b - a <= slack for a, b, slack in zip(early, late, (2, 4, 4, 2), strict=True))


@pytest.mark.parametrize("name", JOBS)
def test_every_run_ends_with_the_undisturbed_bits(start, run_once, pytestconfig, name):
    stages, weights, spares_one = JOBS[name]
    options = {"workers": 1, "flags": ["--threads=1"], "arguments": [1, EPOCHS]}
    undisturbed = run_once("soak", SCRIPT, **options)
    shared_before, struck = set(os.listdir("/dev/shm")), Counter()
    faults = pytestconfig.getoption("soak_faults")
    for number in count():
        seed = f"{pytestconfig.getoption('soak_seed')} {name} {number}"
        storm = Storm(start, [stages, EPOCHS], weights, seed, spares_one=spares_one)
        storm.rage(faults, last_step=(EPOCHS - 2) * STEPS_IN_EPOCH)
        run = storm.run
        print(f"\nseed {seed!r}: {storm.struck.total()} faults, {dict(Counter(run.causes()))}")
        assert_same_bits(run.weights(), undisturbed.weights())
        assert history_of(run) == history_of(undisturbed)
        assert {"died", "signal"} <= set(run.causes())
        assert not [
            *run.dir.rglob("*.partial"),
            *run.dir.rglob("*.damaged"),
            *run.dir.glob("scratch-*"),
        ]
        assert len(run.manifests()) <= 3
        if spares_one:
            assert not run.events("rollback")
            assert_flat(storm.footprints)
        struck += storm.struck
        if struck.total() >= faults:
            break
    assert set(os.listdir("/dev/shm")) <= shared_before
    print(f"{name}: {number + 1} runs, {struck.total()} faults: {dict(struck)}")
