"""The options of `ripstop launch`: those of horovodrun and of torchrun."""

import argparse
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ripstop import hosts
from ripstop._core import MAX_SLOTS
from ripstop.arguments import seconds, whole
from ripstop.launchers import gpus

_MOST_RANKS = 2**20
_DEFAULTS = {"nnodes": (1, 1), "rdzv_id": "none", "role": "default"}
_OF_LAYOUT = ("nproc_per_node", "nnodes", "node_rank", "rdzv_backend", "rdzv_endpoint")

_ONE_TRANSPORT = "ranks use shared memory within a host, and Gloo between hosts"
_NO_CYCLE = "operations start as they come, with no cycle to tune"
_ALL_SHOWN = "every rank's output is shown with its rank, and --log-dir keeps a copy"
_NO_LOG = "there is only --verbose"
# The flags, how many values each takes, and why it means nothing here.
_WITHOUT_EFFECT: list[tuple[str, int, str]] = [
    (
        "--gloo --mpi --jsrun --tcp --mpi-threads-disable --no-mpi-threads-disable",
        0,
        _ONE_TRANSPORT,
    ),
    ("--hierarchical-allreduce --no-hierarchical-allreduce", 0, _ONE_TRANSPORT),
    ("--hierarchical-allgather --no-hierarchical-allgather", 0, _ONE_TRANSPORT),
    ("--mpi-args --binding-args --num-nccl-streams --thread-affinity", 1, _ONE_TRANSPORT),
    ("--gloo-timeout-seconds", 1, "see --start-timeout and --stall-check-shutdown-time-seconds"),
    ("--autotune --no-autotune --timeline-mark-cycles --no-timeline-mark-cycles", 0, _NO_CYCLE),
    ("--cycle-time-ms --autotune-log-file --autotune-warmup-samples", 1, _NO_CYCLE),
    ("--autotune-steps-per-sample --autotune-bayes-opt-max-samples", 1, _NO_CYCLE),
    ("--autotune-gaussian-process-noise", 1, _NO_CYCLE),
    ("--disable-cache", 0, "hosts are checked at every start"),
    ("--log-level --event-log-handler --logs-specs", 1, _NO_LOG),
    ("--log-hide-timestamp --log-with-timestamp --log-without-timestamp", 0, _NO_LOG),
    ("--redirects -r --tee -t --local-ranks-filter --log-line-prefix-template", 1, _ALL_SHOWN),
    ("--monitor-interval", 1, "a rank's end is noticed at once"),
    ("--start-method", 1, "each rank is a new process"),
    ("--run-path", 0, "each rank is a new process"),
    ("--rdzv-conf", 1, "see --start-timeout"),
    ("--local-addr", 1, "a node's address is that of its route to the first"),
    ("--exit-barrier-timeout", 1, "the job ends with its last rank"),
    ("--signals-to-handle", 1, "all the usual signals are passed on"),
    ("--use-env", 0, "LOCAL_RANK is always set"),
    ("--numa-binding", 1, "ranks are not bound to cores"),
]


class _NoEffect(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        options: argparse.Namespace,
        values: Any,
        flag: str | None = None,
    ) -> None:
        options.without_effect = {**options.without_effect, self.option_strings[0]: self.const}


def _ranks_here(text: str) -> int:
    if text not in ("auto", "cpu", "gpu"):
        return whole(1, MAX_SLOTS)(text)
    count = 0 if text == "cpu" else sum(name.startswith("cuda") for name in gpus.visible())
    if text == "gpu" and not count:
        raise argparse.ArgumentTypeError("this host has no GPU")
    return count or len(os.sched_getaffinity(0))


def _node_range(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([1-9][0-9]{0,5})(?::([1-9][0-9]{0,5}))?", text)
    if not found or int(found[1]) > int(found[2] or found[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is neither N nor MIN:MAX")
    return int(found[1]), int(found[2] or found[1])


def _megabytes(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]*)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is no number of megabytes")
    return round(float(text) * 2**20)


def _as_torchrun(
    launch: argparse.ArgumentParser, group: argparse._ArgumentGroup
) -> Callable[..., None]:
    """torchrun also takes underscores in a flag, and a value from PET_<FLAG>."""
    inheritable: list[str] = []
    launch.set_defaults(inheritable=inheritable)

    def add(flag: str, *others: str, **settings: Any) -> None:
        name = flag[2:].replace("-", "_")
        if "action" not in settings:
            inheritable.append(name)
        group.add_argument(flag, *others, **settings)
        if f"--{name}" != flag:
            settings["help"] = argparse.SUPPRESS
            group.add_argument(f"--{name}", default=argparse.SUPPRESS, **settings)

    return add


def complete(options: argparse.Namespace) -> None:
    """Fills in torchrun's options from PET_<FLAG>, unless horovodrun's have decided the matter."""
    ignored: tuple[str, ...] = ()
    if options.min_np or options.max_np or options.host_discovery_script:
        ignored = (*_OF_LAYOUT, "max_restarts")
    elif options.num_proc or options.hosts or options.hostfile:
        ignored = _OF_LAYOUT
    for name in options.inheritable:
        if getattr(options, name) is not None:
            continue
        value = _DEFAULTS.get(name)
        if name not in ignored and (text := os.environ.get(f"PET_{name.upper()}")) is not None:
            value = getattr(options.parser.parse_args([f"--{name}={text}"]), name)
        setattr(options, name, value)


def add_options(launch: argparse.ArgumentParser) -> None:
    launch.usage = "ripstop launch [options] (COMMAND | SCRIPT.py | -m MODULE) [ARGS ...]"
    ranks = whole(1, _MOST_RANKS)
    times: dict[str, Any] = {"type": seconds, "metavar": "SECONDS"}

    add: Callable[..., Any] = launch.add_argument
    add("-np", "--num-proc", type=ranks, metavar="N", help="ranks (default: all slots, else 1)")
    add("-m", "--module", action="store_true", help="run a module, as python -m does")
    add("--verbose", action="store_true", help="show each start, and every traceback")
    add("-cb", "--check-build", action="store_true", help="list the frameworks, and exit")
    add("--no-tags", action="store_true", help="do not begin each line with its rank")
    add(
        "--prefix-output-with-timestamp",
        "-prefix-timestamp",
        action="store_true",
        help="date each line",
    )
    add("--start-timeout", **times, help="for all hosts and ranks to meet")
    add("--evict-after", **times, help="give up a silent host or elastic worker (default: 30)")
    add("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="what each rank runs")

    group = launch.add_argument_group("several hosts, as with horovodrun")
    hosts.add_options(group)
    add = group.add_argument
    add("--network-interface", "--network-interfaces", metavar="NAME", help="for all traffic")

    add = launch.add_argument_group("elastic Horovod scripts").add_argument
    add("--min-np", "--min-num-proc", type=ranks, metavar="N", help="(default: -np)")
    add("--max-np", "--max-num-proc", type=ranks, metavar="N", help="(default: all slots)")
    add("--host-discovery-script", metavar="FILE", help="prints a HOST:SLOTS on each line")
    add("--slots-per-host", "--slots", type=whole(1, MAX_SLOTS), metavar="N", help="(default: 1)")
    add("--elastic-timeout", **times, help="wait for enough workers (default: 600)")
    add("--reset-limit", type=whole(0, 10**9), metavar="N", help="fail after more changes")
    add("--blacklist-cooldown-range", **times, nargs=2, help="before a lost host is tried again")

    add = launch.add_argument_group("Horovod's settings").add_argument
    add("--timeline-filename", type=Path, metavar="FILE", help="write a Chrome trace")
    add("--fusion-threshold-mb", type=_megabytes, metavar="MB", help="fuse tensors up to this size")
    add("--cache-capacity", type=whole(0, 10**9), metavar="N", help="operations to remember")
    add("--stall-check", action=argparse.BooleanOptionalAction, help="report missing ranks")
    for name, text in (("warning", "report"), ("shutdown", "fail")):
        flag = f"--stall-check-{name}-time-seconds"
        add(flag, type=whole(0, 10**9), metavar="N", help=f"{text} a stall after this long")

    add = _as_torchrun(launch, launch.add_argument_group("as with torchrun"))
    add("--nproc-per-node", "--nproc", type=_ranks_here, metavar="N", help="or gpu, cpu or auto")
    add("--nnodes", type=_node_range, metavar="N", help="or MIN:MAX")
    add("--node-rank", type=whole(0, _MOST_RANKS), metavar="N", help="(default: 0)")
    add("--master-addr", metavar="HOST", help="that of node 0")
    add("--master-port", type=whole(1, 65535), metavar="PORT", help="on that host")
    add("--rdzv-backend", choices=("static", "c10d"), help="c10d needs no --node-rank")
    add("--rdzv-endpoint", metavar="HOST:PORT", help="in place of --master-addr and --master-port")
    add("--rdzv-id", metavar="NAME", help="the same on all of a job's nodes")
    add("--standalone", action="store_true", help="one node, whatever the other options say")
    add("--max-restarts", type=whole(0, 10**9), metavar="N", help="after a failure")
    add("--shutdown-timeout", **times, help="from a signal until SIGKILL (default: 30)")
    add("--no-python", action="store_true", help="never put Python before the command")
    add("--role", metavar="NAME", help="the ranks' ROLE_NAME")
    add("--log-dir", "--output-filename", type=Path, metavar="DIR", help="keep each rank's output")

    launch.set_defaults(without_effect={})
    for flags, values, why in _WITHOUT_EFFECT:
        for flag in flags.split():
            spellings = dict.fromkeys([flag, flag[:2] + flag[2:].replace("-", "_")])
            launch.add_argument(
                *spellings, action=_NoEffect, nargs=values, const=why, help=argparse.SUPPRESS
            )
