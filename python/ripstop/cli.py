"""The `ripstop` command. It never imports torch."""

import argparse
import json
import math
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path

from ripstop import _core
from ripstop.display import Display, plain
from ripstop.errors import RipstopError
from ripstop.progress import counted
from ripstop.runs import STOPPED_STATUS, new_run_folder

# -P keeps the working directory's files from shadowing what is imported before the script.
_WORKER_COMMAND = [sys.executable, "-uP", "-c", "import ripstop.worker_process as w; w.main()"]


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return options.command(options) or 0
    except RipstopError as error:
        print(f"ripstop: {plain(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _run(options: argparse.Namespace) -> int:
    # argparse would take a "--" out of the script's own arguments if the script stood apart.
    command = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not command:
        options.parser.error("name the script to run")
    if not Path(command[0]).is_file():
        options.parser.error(f"there is no script {command[0]!r}")
    settings = _core.RunSettings()
    directory = settings.directory = options.dir or new_run_folder(command[0])
    settings.workers = options.workers
    settings.seed = options.seed
    settings.threads = options.threads
    settings.evict_after = options.evict_after
    settings.step_timeout = options.step_timeout
    settings.checkpoint_interval = options.checkpoint_interval
    settings.keep_checkpoints = options.keep_checkpoints
    with closing(Display(directory, shares_process=False)) as display:
        outcome, signal_number = _core.run_agent(
            settings, [*_WORKER_COMMAND, *command], display.event, display.output
        )
        display.outcome(outcome)
    if outcome.kind == _core.OutcomeKind.STOPPED:
        return 128 + signal_number if signal_number else STOPPED_STATUS
    return 0 if outcome.kind == _core.OutcomeKind.FINISHED else 1


def _status(options: argparse.Namespace) -> None:
    text = _core.job_status(options.dir)
    if options.json:
        print(text)
        return
    status = json.loads(text)
    facts = [status["state"], f"{counted(status['step'], 'step')} done", f"epoch {status['epoch']}"]
    if status["loss"] is not None:
        facts.append(f"loss {status['loss']:.4g}")
    if status["checkpoint_step"] is not None:
        facts.append(f"checkpoint at step {status['checkpoint_step']}")
    lines = [f"{options.dir}: {', '.join(facts)}"]
    if status.get("message"):
        lines.append(status["message"])
    if status["target_workers"] is not None:
        lines.append(f"{len(status['workers'])} of {counted(status['target_workers'], 'worker')}")
        lines.append("worker      pid  engines  state")
    for worker in status["workers"]:
        state = worker["state"] + (", leader" if worker["leader"] else "")
        lines.append(f"{worker['worker']:6}  {worker['pid']:7}  {worker['engines']:7}  {state}")
    print(plain("\n".join(lines)))


def _scale(options: argparse.Namespace) -> None:
    _core.scale_job(options.dir, options.workers)
    print(plain(f"{options.dir}: scaling to {counted(options.workers, 'worker')}"))


def _stop(options: argparse.Namespace) -> int:
    _core.stop_job(options.dir)
    status = json.loads(_core.job_status(options.dir))
    print(plain(f"{options.dir}: {status.get('message') or status['state']}"))
    return 0 if status["state"] in ("stopped", "finished") else 1


def _whole(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is no whole number from {least} to {most}")
        return int(text)

    return parse


def _seconds(text: str) -> timedelta:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0.001 <= seconds <= 1e9:
        raise argparse.ArgumentTypeError(f"{text!r} is no number of seconds from 0.001 to 1e9")
    return timedelta(seconds=seconds)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ripstop", description="Train on workers that come and go, and get the same weights."
    )
    parser.add_argument("--version", action="version", version=f"ripstop {version('ripstop')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    workers = _whole(1, _core.MAX_WORKERS)

    def command(name: str, action: Callable[..., int | None], text: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        sub.set_defaults(command=action, parser=sub)
        if action is not _run:
            sub.add_argument("dir", type=Path, metavar="DIR", help="the job's run folder")
        return sub

    _add_run_options(command("run", _run, "run a script on elastic workers"), workers)
    status = command("status", _status, "show a job's progress and workers")
    status.add_argument("--json", action="store_true", help="print one JSON object")
    scale = command("scale", _scale, "change the number of workers")
    scale.add_argument("workers", type=workers, metavar="N")
    command("stop", _stop, "save a checkpoint, end the job and wait for that")
    return parser


def _add_run_options(run: argparse.ArgumentParser, workers: Callable[[str], int]) -> None:
    run.usage = "ripstop run [options] SCRIPT [ARGS ...]"
    defaults = _core.RunSettings()
    add = run.add_argument
    add("-n", "--workers", type=workers, default=1, metavar="N", help="(default: 1)")
    add("--dir", type=Path, help="the run folder, resumed if it has a checkpoint (default: new)")
    add("--seed", type=_whole(0, 2**64 - 1), help="seeds each process (default: stored, else 0)")
    add(
        "--threads",
        type=_whole(1, 4096),
        help="per worker (default: stored, else cores // engines)",
    )
    for flag, default, text in (
        ("--evict-after", defaults.evict_after, "evict a worker that is frozen this long"),
        ("--step-timeout", None, "evict a worker whose micro-batch or update takes this long"),
        ("--checkpoint-interval", defaults.checkpoint_interval, "most time between checkpoints"),
    ):
        shown = f"{default.total_seconds():g}" if default else "none"
        add(
            flag,
            type=_seconds,
            default=default,
            metavar="SECONDS",
            help=f"{text} (default: {shown})",
        )
    add(
        "--keep-checkpoints",
        type=_whole(1, 10**6),
        default=defaults.keep_checkpoints,
        metavar="K",
        help="(default: %(default)s)",
    )
    add("script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the script and its arguments")
