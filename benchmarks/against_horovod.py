"""Runs the same Horovod scripts on real Horovod and on Ripstop, and compares weights and speed.

Horovod's thread works even while its script sleeps, so a contender is suspended between its turns.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from statistics import median

import torch

from all_reduce import SIZES, size_name
from launchers import ENVIRONMENT, HERE, WORKERS
from summary import machine, ratio, table
from turns import Turns

PREFIX = HERE.parent / "build/horovod"
"""The conda environment that `scripts/setup.sh horovod` makes."""
HOROVOD, SHORT_CYCLE, RIPSTOP = "Horovod", "Horovod, 0.1 ms cycle", "Ripstop"
FORMS = {"allreduce_": "in place", "allreduce": "into a new tensor"}


def command(contender: str, *script: object) -> list[str]:
    """All are started by the same mpirun. Unbound, Horovod's ranks often spin on the same core."""
    python = [sys.executable, "-m", "ripstop.compat"]
    if contender != RIPSTOP:
        python = [str(PREFIX / "bin/python"), "-W", "ignore"]
    if contender == SHORT_CYCLE:
        python = ["env", "HOROVOD_CYCLE_TIME=0.1", *python]
    mpirun = [str(PREFIX / "bin/mpirun"), "-n", str(WORKERS), "-bind-to", "core"]
    return [*mpirun, *python, *map(str, script)]


def compare_weights(folder: Path, steps: int) -> None:
    def weights(contender: str) -> torch.Tensor:
        print(f"{contender}, ", end="", flush=True)
        script = HERE.parent / "examples/horovod_torch.py"
        line = command(contender, script, "--steps", steps, "--save", folder / "weights")
        subprocess.run(line, env=os.environ | ENVIRONMENT, stdin=subprocess.DEVNULL, check=True)
        return torch.cat([each.flatten() for each in torch.load(folder / "weights").values()])

    theirs, ours = weights(HOROVOD), weights(RIPSTOP)
    difference = (theirs - ours).abs().max()
    print(
        f"After {steps} steps of the example, weights of up to {theirs.abs().max():.2f} differ by "
        f"at most {difference:.1e}.\n"
    )
    if not difference < 1e-4:
        raise RuntimeError("the weights differ by more than rounding")


class Contender:
    def __init__(self, name: str, folder: Path, cases: Sequence[str]) -> None:
        folder.mkdir()
        self.name = name
        self.turns = {case: Turns(folder / case) for case in cases}
        self._folder = folder
        self._launcher = subprocess.Popen(
            command(name, HERE / "against_horovod_rank.py", folder, *cases),
            env=os.environ | ENVIRONMENT,
            stdin=subprocess.DEVNULL,
        )

    def about(self, key: str) -> list[str]:
        return [json.loads(path.read_text())[key] for path in self._folder.glob("rank-*.json")]

    def _signal(self, number: int) -> None:
        for pid in self.about("pid"):
            os.kill(int(pid), number)

    def begin(self, case: str) -> None:
        self.turns[case].accept(lambda: self._launcher.poll() is None)

    def suspend(self) -> None:
        self._signal(signal.SIGSTOP)

    @contextmanager
    def running(self) -> Iterator[None]:
        self._signal(signal.SIGCONT)
        yield
        self.suspend()

    def close(self) -> None:
        for turns in self.turns.values():
            turns.close()
        with suppress(ProcessLookupError):
            self._signal(signal.SIGCONT)
        try:
            self._launcher.wait(20)
        except subprocess.TimeoutExpired:
            self._launcher.terminate()


def time_cases(
    contenders: list[Contender], cases: list[str], rounds: int
) -> dict[str, dict[str, list[float]]]:
    """Seconds per step, by case and contender."""
    order = random.Random(0)
    times: dict[str, dict[str, list[float]]] = {}
    for index, case in enumerate(cases):
        counts = {}
        for contender in contenders:
            with contender.running():
                if index > 0:
                    contender.turns[cases[index - 1]].close()
                    contender.begin(case)
                step_s = contender.turns[case].step_time_s(3)
            counts[contender.name] = max(3, round(0.04 / step_s))
        times[case] = {name: [] for name in counts}
        for _ in range(rounds):
            for contender in order.sample(contenders, len(contenders)):
                with contender.running():
                    step_s = contender.turns[case].step_time_s(counts[contender.name])
                times[case][contender.name].append(step_s)
    return times


def compare_speed(folder: Path, rounds: int) -> None:
    cases = [f"{form}-{size}" for form in FORMS for size in SIZES] + ["mlp", "alone"]
    with ExitStack() as stack:
        contenders = []
        for index, name in enumerate([HOROVOD, SHORT_CYCLE, RIPSTOP]):
            contender = stack.enter_context(closing(Contender(name, folder / str(index), cases)))
            contender.begin(cases[0])
            contender.suspend()
            contenders.append(contender)
        times = time_cases(contenders, cases, rounds)

    def row(label: str, case: str, unit_s: float) -> list[str]:
        medians = (f"{median(each) / unit_s:,.1f}" for each in times[case].values())
        ratios = (ratio(times[case][name], times[case][RIPSTOP]) for name in (HOROVOD, SHORT_CYCLE))
        return [label, *medians, *ratios]

    header = [HOROVOD, SHORT_CYCLE, RIPSTOP, "Against Horovod", "Against 0.1 ms"]
    for form, words in FORMS.items():
        print(f"Microseconds per average, {words}, and Horovod's time over Ripstop's.\n")
        rows = [row(size_name(size), f"{form}-{size}", 1e-6) for size in SIZES]
        print(table(["Size", *header], rows), end="\n\n")
    print("Milliseconds per step of mlp.\n")
    rows = [row("DistributedOptimizer", "mlp", 1e-3), row("No exchange", "alone", 1e-3)]
    print(table(["Step", *header], rows))
    print(f"\n{machine()} Horovod 0.28.1 on PyTorch {contenders[0].about('torch')[0]}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11, help="0 leaves out the timings")
    parser.add_argument("--steps", type=int, default=200, help="0 leaves out the weights")
    arguments = parser.parse_args()
    if not (PREFIX / "bin/horovodrun").exists():
        sys.exit(f"There is no Horovod in {PREFIX}. Run `scripts/setup.sh horovod`.")
    with tempfile.TemporaryDirectory() as folder:
        if arguments.steps:
            compare_weights(Path(folder), arguments.steps)
        if arguments.rounds:
            compare_speed(Path(folder), arguments.rounds)


if __name__ == "__main__":
    main()
