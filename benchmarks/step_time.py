"""Measure step time: Ripstop against DDP and the floor.

The contenders stay alive and take short turns, in a new random order each round, so that the
machine's noise reaches all alike. A turn measures the wall time of a few whole steps, from loading
to the boundary. The table goes to standard output as Markdown.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from statistics import median

import plot
import summary
from launchers import ENVIRONMENT, HERE, WORKERS, launch, ripstop_run, ripstop_run_on
from namespaces import Network
from step_time_torch import DEFAULT_DDP, FLOOR, TUNED_DDP, Setting, core_of, work
from turns import Turns, interleave, launched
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
        with closing(Turns(address, setting.workers)) as turns:
            for rank in range(setting.workers):
                worker = context.Process(target=work, args=(contender, setting, rank, address))
                worker.start()
                workers.append(worker)
            turns.accept(lambda: all(worker.is_alive() for worker in workers))
            yield turns
    finally:
        for worker in workers:
            worker.join(timeout=5)
            worker.kill()


def start_ripstop(setting: Setting, folder: Path) -> AbstractContextManager[Turns]:
    """Start a Ripstop job, and require that it ends well."""
    address = folder / "ripstop.socket"
    options = json.dumps(vars(setting) | {"network": None})
    script = [str(HERE / "step_time_ripstop.py"), options, str(address)]
    agents: list[tuple[list[str], list[str]]] = [([], ripstop_run(folder / "job", setting.workers))]
    if network := setting.network:
        agents = [
            (
                [*network.prefix(host), "taskset", "-c", str(core_of(host))],
                ripstop_run_on(network, host, folder / f"job-{host}"),
            )
            for host in (1, 2)
        ]
    launches = [
        launch([*line, *script], folder / f"ripstop-{index}.log", prefix)
        for index, (prefix, line) in enumerate(agents)
    ]
    return launched("ripstop run", launches, address, setting.workers)


def start(contender: str, setting: Setting, folder: Path) -> AbstractContextManager[Turns]:
    if contender == RIPSTOP:
        return start_ripstop(setting, folder)
    return start_torch(contender, setting, folder)


def measure(
    setting: Setting, contenders: Sequence[str], *, rounds: int, warm_up_steps: int = 3
) -> dict[str, list[float]]:
    """Return each contender's seconds per step, one value for each round."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ripstop-bench-")))
        turns = {name: stack.enter_context(start(name, setting, folder)) for name in contenders}
        warm_up_s = {name: turns[name].step_time_s(warm_up_steps) for name in contenders}
        steps = max(2, round(TURN_S / warm_up_s[TUNED_DDP]))
        return interleave(turns, rounds=rounds, steps=steps)


def cells(times_s: dict[str, list[float]]) -> list[str]:
    """Format the median step times, Ripstop's speed-ups, and its time over the floor."""
    medians = {name: f"{median(values) * 1e3:.1f}" for name, values in times_s.items()}
    speed_ups = [
        summary.ratio(times_s[name], times_s[RIPSTOP]) if name in times_s else ""
        for name in (DEFAULT_DDP, TUNED_DDP)
    ]
    over_floor = summary.ratio(times_s[RIPSTOP], times_s[FLOOR]) if FLOOR in times_s else ""
    return [*(medians.get(name, "") for name in CONTENDERS), *speed_ups, over_floor]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--workers", type=int, default=WORKERS)
    parser.add_argument("--engines", nargs="+", type=int, help="default: as many as workers")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--rounds", type=int, default=12, help="turns for each contender")
    parser.add_argument("--two-hosts", action="store_true", help="in network namespaces, as root")
    parser.add_argument("--plot", type=Path, help="a file for the rows that have a floor")
    args = parser.parse_args()
    workers = args.workers
    if min(workers, args.rounds) < 1:
        parser.error("--workers and --rounds must be at least 1")
    if any(engines < workers or engines % workers for engines in args.engines or ()):
        parser.error(f"DDP needs --engines to be positive multiples of the {workers} workers")
    if args.two_hosts and workers != 2:
        parser.error("--two-hosts takes one worker for each")
    os.environ.update(ENVIRONMENT)
    machine = summary.machine()

    rows, plotted = [], {}
    with closing(Network(workers)) if args.two_hosts else nullcontext() as network:
        for engines, workload in itertools.product(args.engines or [workers], args.workloads):
            contenders = CONTENDERS if engines == workers else (TUNED_DDP, RIPSTOP)
            setting = Setting(workload, engines, workers, args.precision, network=network)
            times_s = measure(setting, contenders, rounds=args.rounds)
            rows.append([workload, str(engines), *cells(times_s)])
            print(*rows[-1], sep="  ", file=sys.stderr)
            if FLOOR in times_s:
                plotted[workload] = times_s
    if args.plot:
        plot.step_times(plotted, args.plot)

    ratios = ["against default DDP", "against tuned DDP", "over the floor"]
    table = summary.table(["workload", "engines", *CONTENDERS, *ratios], rows)
    print(f"### Step time\n\n{table}\n")
    print(
        f"Milliseconds per step in {args.precision} on {workers} workers of one thread, the median "
        f"of {args.rounds} interleaved turns.\nThe ratios, with 95% intervals, are DDP's time over "
        "Ripstop's, and Ripstop's over the floor's.\nWith more engines than workers, DDP uses "
        f"`no_sync`.\n{machine}"
    )


if __name__ == "__main__":
    main()
