"""Measure step time on two workers: Ripstop against DDP and the floor.

The contenders stay alive and take short turns, in a new random order each round, so that the
machine's noise reaches all alike. A turn measures the wall time of a few whole steps, from loading
to the boundary. The table goes to standard output as Markdown.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from statistics import median

import summary
from launchers import ENVIRONMENT, HERE, TIMEOUT_S, WORKERS, launch, ripstop_run, ripstop_run_on
from namespaces import Network
from step_time_torch import DEFAULT_DDP, FLOOR, TUNED_DDP, Setting, core_of, work
from turns import Turns
from workloads import WORKLOADS

RIPSTOP = "Ripstop"
CONTENDERS = (FLOOR, DEFAULT_DDP, TUNED_DDP, RIPSTOP)
TURN_S = 0.4


@contextmanager
def start_torch(contender: str, setting: Setting, folder: Path) -> Iterator[Turns]:
    """Fork a PyTorch contender's workers from a process that has imported torch, like Ripstop's."""
    address = folder / f"{contender.replace(' ', '-')}.socket"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    workers = []
    try:
        with closing(Turns(address)) as turns:
            for rank in range(WORKERS):
                worker = context.Process(target=work, args=(contender, setting, rank, address))
                worker.start()
                workers.append(worker)
            turns.accept(lambda: all(worker.is_alive() for worker in workers))
            yield turns
    finally:
        for worker in workers:
            worker.join(timeout=5)
            worker.kill()


@contextmanager
def start_ripstop(setting: Setting, folder: Path) -> Iterator[Turns]:
    """Start a Ripstop job, and require that it ends well."""
    address = folder / "ripstop.socket"
    arguments = HERE / "step_time_ripstop.py", setting.workload, setting.engines, setting.slowdown
    script = [*map(str, arguments), str(address)]
    agents: list[tuple[list[str], list[str]]] = [([], ripstop_run(folder / "job"))]
    if network := setting.network:
        agents = [
            (
                [*network.prefix(host), "taskset", "-c", str(core_of(host))],
                ripstop_run_on(network, host, folder / f"job-{host}"),
            )
            for host in (1, 2)
        ]
    with closing(Turns(address)) as turns, ExitStack() as stack:
        launchers = [
            stack.enter_context(launch([*line, *script], folder / f"ripstop-{index}.log", prefix))
            for index, (prefix, line) in enumerate(agents)
        ]
        try:
            turns.accept(lambda: all(launcher.poll() is None for launcher in launchers))
            yield turns
        finally:
            turns.close()  # The job cannot stop while its workers wait for a turn.
        if any(statuses := [launcher.wait(timeout=TIMEOUT_S) for launcher in launchers]):
            raise RuntimeError(f"ripstop run exited with {statuses}")


def measure(
    setting: Setting, contenders: Sequence[str], *, rounds: int, warm_up_steps: int = 3
) -> dict[str, list[float]]:
    """Return each contender's seconds per step, one value for each round."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ripstop-bench-")))
        turns = {
            name: stack.enter_context(
                start_ripstop(setting, folder)
                if name == RIPSTOP
                else start_torch(name, setting, folder)
            )
            for name in contenders
        }
        warm_up_s = {name: turns[name].step_time_s(warm_up_steps) for name in contenders}
        steps = max(2, round(TURN_S / warm_up_s[TUNED_DDP]))
        times_s: dict[str, list[float]] = {name: [] for name in contenders}
        rng = random.Random(0)
        for _ in range(rounds):
            for name in rng.sample(contenders, len(contenders)):
                times_s[name].append(turns[name].step_time_s(steps))
        return times_s


def cells(times_s: dict[str, list[float]]) -> list[str]:
    """Format the median step times, then Ripstop's speed-ups."""
    medians = {name: f"{median(values) * 1e3:.1f}" for name, values in times_s.items()}
    speed_ups = [
        summary.ratio(times_s[name], times_s[RIPSTOP]) if name in times_s else ""
        for name in (DEFAULT_DDP, TUNED_DDP)
    ]
    return [medians.get(name, "") for name in CONTENDERS] + speed_ups


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--engines", nargs="+", type=int, default=[WORKERS, 8])
    parser.add_argument("--rounds", type=int, default=12, help="turns for each contender")
    parser.add_argument("--two-hosts", action="store_true", help="in network namespaces, as root")
    args = parser.parse_args()
    if any(engines < WORKERS or engines % WORKERS for engines in args.engines):
        parser.error(f"DDP needs --engines to be positive multiples of the {WORKERS} workers")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    os.environ.update(ENVIRONMENT)
    machine = summary.machine()

    rows = []
    with closing(Network(WORKERS)) if args.two_hosts else nullcontext() as network:
        for engines, workload in itertools.product(args.engines, args.workloads):
            contenders = CONTENDERS if engines == WORKERS else (TUNED_DDP, RIPSTOP)
            setting = Setting(workload, engines, network=network)
            times_s = measure(setting, contenders, rounds=args.rounds)
            rows.append([workload, str(engines), *cells(times_s)])
            speed_up = rows[-1][-1]
            print(f"{workload}, {engines} engines: {speed_up} against tuned DDP", file=sys.stderr)

    header = ["workload", "engines", *CONTENDERS, "against default DDP", "against tuned DDP"]
    print(f"### Step time\n\n{summary.table(header, rows)}\n")
    print(
        f"Milliseconds per step on {WORKERS} workers of one thread, the median of {args.rounds} "
        "interleaved turns.\nThe last columns are DDP's time over Ripstop's, with 95% intervals: "
        "above 1, Ripstop is faster.\nWith more engines than workers, DDP uses `no_sync`.\n"
        f"{machine}"
    )


if __name__ == "__main__":
    main()
