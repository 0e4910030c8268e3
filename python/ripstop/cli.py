"""The `ripstop` command. It never imports torch."""

import argparse
import io
import json
import math
import os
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
from ripstop.report import write_report
from ripstop.runs import STOPPED_STATUS, announcing, new_run_folder
from ripstop.status import show_status, watch_status

# -P keeps the working directory's files from shadowing what is imported before the script.
_WORKER_COMMAND = [
    sys.executable,
    "-uPc",
    "import ripstop.compat as c, ripstop.worker_process as w; w.main(c._prepare)",
]


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A path need not be UTF-8.
    try:
        return options.command(options) or 0
    except RipstopError as error:
        print(f"ripstop: {plain(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it at exit.
        return 128 + signal.SIGPIPE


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
    with closing(Display(directory, shares_process=False)) as display, announcing(directory):
        outcome, signal_number = _core.run_agent(
            settings, [*_WORKER_COMMAND, *command], display.event, display.output
        )
        display.outcome(outcome)
    if outcome.kind == _core.OutcomeKind.STOPPED:
        return 128 + signal_number if signal_number else STOPPED_STATUS
    return 0 if outcome.kind == _core.OutcomeKind.FINISHED else 1


def _status(options: argparse.Namespace) -> None:
    if options.watch:
        watch_status(options.dir, as_json=options.json, interval_s=options.interval.total_seconds())
    else:
        show_status(options.dir, as_json=options.json)


def _report(options: argparse.Namespace) -> None:
    path = options.output or options.dir / "report.html"
    write_report(options.dir, path)
    print(plain(str(path)))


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
    status.add_argument("--watch", action="store_true", help="repeat until the job ends")
    status.add_argument(
        "--interval", type=_seconds, default="1", metavar="SECONDS", help="of --watch (default: 1)"
    )
    report = command("report", _report, "write an HTML page about a live or finished run")
    report.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="(default: DIR/report.html)"
    )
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
