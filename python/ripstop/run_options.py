"""The options of `ripstop run`, and the launcher that they choose."""

import argparse
import re
from pathlib import Path

from ripstop import _core, hosts
from ripstop.arguments import refuse, seconds, whole
from ripstop.launchers import agent, ray, slurm, ssh


def _devices(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if not re.fullmatch(r"cpu(:0)?|(cuda:)?(0|[1-9][0-9]?)", name):
            raise argparse.ArgumentTypeError(f"{name!r} is no device such as 0, cuda:1 or cpu")
    return [f"cuda:{name}" if name.isdecimal() else name for name in names]


def add_options(run: argparse.ArgumentParser) -> None:
    run.usage = "ripstop run [options] SCRIPT [ARGS ...]"
    defaults = _core.RunSettings()
    add = run.add_argument
    add(
        "-n",
        "--workers",
        type=whole(1, _core.MAX_WORKERS),
        metavar="N",
        help="on this host (default: one for each GPU, else 1)",
    )
    add("--devices", type=_devices, metavar="LIST", help="such as 0,1 or cpu (default: all GPUs)")
    add(
        "--devices-per-worker",
        type=whole(1, 100),
        metavar="K",
        help="for a model that the script places by hand, on cuda:0 to cuda:K-1 (default: 1)",
    )
    add("--dir", type=Path, help="the run folder, resumed if it has a checkpoint (default: new)")
    add("--seed", type=whole(0, 2**64 - 1), help="seeds each process (default: stored, else 0)")
    add(
        "--threads", type=whole(1, 4096), help="per worker (default: stored, else cores // engines)"
    )
    add(
        "--min-workers",
        type=whole(1, 10**6),
        default=defaults.rules.min_workers,
        metavar="N",
        help="pause while the job has fewer (default: %(default)s)",
    )
    for flag, text in (
        ("--evict-after", "evict a worker or a host that is silent this long"),
        ("--step-timeout", "evict a worker whose micro-batch or update takes this long"),
        ("--checkpoint-interval", "most time between checkpoints"),
    ):
        default = getattr(defaults.rules, flag[2:].replace("-", "_"))
        shown = f"{default.total_seconds():g}" if default else "none"
        add(
            flag,
            type=seconds,
            default=default,
            metavar="SECONDS",
            help=f"{text} (default: {shown})",
        )
    add(
        "--keep-checkpoints",
        type=whole(1, 10**6),
        default=defaults.keep_checkpoints,
        metavar="K",
        help="(default: %(default)s)",
    )
    text = "a Python script or a compiled program, and its arguments"
    add("script", nargs=argparse.REMAINDER, metavar="SCRIPT", help=text)

    add = run.add_argument_group(
        "several hosts, which read a secret from RIPSTOP_TOKEN"
    ).add_argument
    add("--listen", metavar="HOST:PORT", help="let other hosts join here")
    add("--join", metavar="HOST:PORT", help="join the job of that host, or of any in a list")
    add("--interface", metavar="NAME", help="for this host's address (default: by the route)")
    add("--host-name", metavar="NAME", help="in messages (default: the machine's)")
    add(
        "--join-timeout",
        type=seconds,
        metavar="SECONDS",
        help=f"for finding the job (default: {defaults.network.join_timeout.total_seconds():g})",
    )
    add(
        "--wait-for-hosts",
        type=whole(1, 10**6),
        metavar="N",
        help="with --listen, begin once N hosts are in, or after --join-timeout",
    )
    add("--quiet", action="store_true", help="show the job's progress only after taking it over")

    starting = run.add_argument_group("starting the other hosts")
    hosts.add_options(starting)
    starting.add_argument("--ray", action="store_true", help="use each node of a Ray cluster")


def launch(options: argparse.Namespace) -> int:
    """Returns the exit status."""
    # argparse would take a "--" out of the script's own arguments if the script stood apart.
    script = options.script = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not script:
        options.parser.error("name the script to run")
    if not Path(script[0]).is_file():
        options.parser.error(f"there is no script {script[0]!r}")

    decided = ("join", "host_name", "wait_for_hosts", "quiet")
    if chosen := hosts.chosen(options):
        refuse(options, "with -H or --hostfile", *decided, "workers", "ray")
        return ssh.run(options, chosen)
    refuse(options, "without -H or --hostfile", "ssh_port", "ssh_identity_file")
    if options.ray:
        refuse(options, "with --ray", *decided, "listen")
        return ray.run(options)
    if _core.started_by_srun():
        slurm.configure(options)
    if options.join:
        refuse(options, "with --join", "wait_for_hosts")
    elif not options.listen:
        refuse(options, "without --listen or --join", "interface", "join_timeout", "wait_for_hosts")
    return agent.run(options)
