"""Measure roberta-base's shape in two stages: its speed against two peers, and its memory.

All contenders have the cut that Ripstop chooses, and take turns as in step_time.py.
"""

import argparse
import json
import os
import tempfile
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median

from safetensors.torch import save_file

import summary
from launchers import (
    ENVIRONMENT,
    ENVIRONMENT_WITH_OWN_ALLOCATOR,
    HERE,
    TIMEOUT_S,
    events_in,
    launch,
    ripstop_run,
)
from stages_workers import LAYER, Plan, roberta
from turns import Turns, interleave, launched

SCRIPT = str(HERE / "stages_workers.py")
RIPSTOP, SERIAL, TORCH = "Ripstop, 1F1B", "one stage at a time", "torch.distributed.pipelining"


def contender(plan: Plan, *, ours: bool) -> AbstractContextManager[Turns]:
    script, folder = [SCRIPT, json.dumps(asdict(plan))], Path(f"{plan.address}.run")
    lines = [["stages_workers", script[1], str(rank)] for rank in range(2)]
    launches = [
        launch(line, folder.with_suffix(f".{index}.log"))
        for index, line in enumerate([[*ripstop_run(folder, 2), *script]] if ours else lines)
    ]
    return launched("a contender", launches, Path(plan.address), 2)


def cut_in(run: Path) -> int:
    stages = next(event["stages"] for event in events_in(run) if event["event"] == "split")
    return int(stages[1]["first_layer"].removeprefix(LAYER))


def measure_speed(folder: Path, rounds: int) -> str:
    with ExitStack() as stack:
        turns = {RIPSTOP: stack.enter_context(contender(Plan(str(folder / "ours")), ours=True))}
        plan = Plan(str(folder / "torch"), cut=cut_in(folder / "ours.run"))
        turns[TORCH] = stack.enter_context(contender(plan, ours=False))
        plan = replace(plan, address=str(folder / "serial"), pipeline={"schedule": "serial"})
        turns[SERIAL] = stack.enter_context(contender(plan, ours=True))
        times_s = interleave(turns, rounds=rounds, steps=1)
    rows = [
        [
            name,
            f"{median(own):.2f}",
            "" if name == RIPSTOP else summary.ratio(own, times_s[RIPSTOP]),
        ]
        for name, own in times_s.items()
    ]
    table = summary.table(["contender", "s a step", "Ripstop is faster by"], rows)
    return f"{table}\n\n{rounds} rounds, cut before encoder layer {plan.cut}."


def peaks_mb(plan: Plan) -> list[float]:
    """The greatest of any worker: up to the last step, and up to the end of `fit`."""
    folder = Path(f"{plan.address}.run")
    line = [*ripstop_run(folder, plan.stages), SCRIPT, json.dumps(asdict(plan))]
    with launch(line, folder.with_suffix(".log")) as job:
        if status := job.wait(timeout=TIMEOUT_S):
            raise RuntimeError(f"ripstop run exited with {status}")
    notes = [map(float, note.split()) for note in Path(plan.address).read_text().splitlines()]
    return [max(column) for column in zip(*notes, strict=True)]


def measure_memory(folder: Path) -> str:
    weights = folder / "model.safetensors"
    save_file(roberta().state_dict(), weights)
    rows = []
    for built, file in (("in memory", None), ("on the meta device", str(weights))):
        whole = Plan(str(folder / f"whole {built}"), stages=1, weights=file, steps=2)
        halves = replace(
            whole, address=str(folder / built), stages=2, pipeline={"balance": "memory"}
        )
        pairs = zip(peaks_mb(halves), peaks_mb(whole), strict=True)
        rows.append([built, *(f"{a:,.0f} of {b:,.0f} MB = {a / b:.2f}" for a, b in pairs)])
    return summary.table(["model built", "peak in training", "with the last checkpoint"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=16)
    parser.add_argument("--only", choices=["speed", "memory"])
    options = parser.parse_args()
    os.environ.update(ENVIRONMENT_WITH_OWN_ALLOCATOR)
    with tempfile.TemporaryDirectory(prefix="ripstop-bench-") as folder:
        if options.only != "speed":
            print(f"### Memory of a stage\n\n{measure_memory(Path(folder))}\n", flush=True)
        if options.only != "memory":
            os.environ.update(ENVIRONMENT, PYTHONPATH=str(HERE))
            print(f"### Two stages\n\n{measure_speed(Path(folder), options.rounds)}\n")
    print(summary.machine())


if __name__ == "__main__":
    main()
