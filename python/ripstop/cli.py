"""The `ripstop` command. It never imports torch."""

import argparse
import io
import json
import os
import signal
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path

from ripstop import _core
from ripstop.arguments import seconds, whole
from ripstop.display import plain
from ripstop.doctor import doctor
from ripstop.errors import RipstopError
from ripstop.federated import hub_command, node_command
from ripstop.launch import command as launch_command
from ripstop.launch import options as launch_options
from ripstop.progress import counted
from ripstop.report import write_report
from ripstop.run_options import add_options, launch
from ripstop.status import show_status, watch_status


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments and arguments[0] == "fedbiomed_run":  # It has a grammar of its own.
        options = argparse.Namespace(command=_fedbiomed_run, arguments=arguments[1:])
    else:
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


def _overrule(options: argparse.Namespace) -> None:
    _core.overrule_job(options.dir)
    print(plain(f"{options.dir}: going on without the hosts that cannot be reached"))


def _fedbiomed_run(options: argparse.Namespace) -> None:
    from ripstop.compat.fedbiomed import command

    command.main(options.arguments)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ripstop", description="Train on workers that come and go, and get the same weights."
    )
    parser.add_argument("--version", action="version", version=f"ripstop {version('ripstop')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, action: Callable[..., int | None], text: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        sub.set_defaults(command=action, parser=sub)
        if name not in ("run", "launch", "doctor"):
            sub.add_argument("dir", type=Path, metavar="DIR", help="the job's run folder")
        return sub

    add_options(command("run", launch, "run a script on elastic workers"))
    text = "run a Horovod or torch.distributed script, in place of horovodrun and torchrun"
    launch_options.add_options(command("launch", launch_command.launch, text))
    status = command("status", _status, "show a job's progress and workers")
    status.add_argument("--json", action="store_true", help="print one JSON object")
    status.add_argument("--watch", action="store_true", help="repeat until the job ends")
    status.add_argument(
        "--interval", type=seconds, default="1", metavar="SECONDS", help="of --watch (default: 1)"
    )
    report = command("report", _report, "write an HTML page about a live or finished run")
    report.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="(default: DIR/report.html)"
    )
    scale = command("scale", _scale, "change the number of workers on this host")
    scale.add_argument("workers", type=whole(1, _core.MAX_WORKERS), metavar="N")
    command("stop", _stop, "save a checkpoint, end the job and wait for that")
    command("overrule", _overrule, "let a host that is cut off go on without a majority")
    command("doctor", doctor, "describe this installation, and test it with two workers")
    for name, add, text in (
        ("hub", hub_command.add_hub, "federated learning: run the hub, invite and revoke members"),
        ("node", node_command.add_node, "federated learning: offer data, approve and run plans"),
        ("researcher", hub_command.add_researcher, "federated learning: enrol at a hub"),
    ):
        add(commands.add_parser(name, help=text, description=text, allow_abbrev=False))
    commands.add_parser("fedbiomed_run", help="the same, with Fed-BioMed's commands")
    return parser
