"""`ripstop node`."""

import argparse
import json
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ripstop import runs
from ripstop.arguments import whole
from ripstop.errors import StorageError, UsageError
from ripstop.federated import _core, layouts, node_data
from ripstop.federated.code import source_in
from ripstop.federated.console import say, show_table, visible
from ripstop.federated.hub_command import add_join, log, verbs_of
from ripstop.federated.policy_command import add_policy, policy


def add_node(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--name", default="node", help="for several on one machine (default: node)")
    verb = verbs_of(parser)
    add_join(verb, "node")
    _add_adding(verb("add", _add, "offer a data set; without a path, it asks for everything"))
    verb("list", lambda options: node_data.show(site_of(options.name)), "list the data sets")
    remove = verb("remove", _remove, "withdraw a data set; its files stay")
    remove.add_argument("data", metavar="NAME")
    add_starting(verb("start", lambda options: start(options.name, options), "run the node"))
    verb("plans", lambda options: show_plans(site_of(options.name)), "list the plans")
    verb("view", _view, "print a plan").add_argument("hash", metavar="HASH")
    approve = verb("approve", _approve, "show a plan, and ask whether it may run")
    which = approve.add_mutually_exclusive_group(required=True)
    which.add_argument("hash", nargs="?", metavar="HASH")
    which.add_argument("--file", type=Path, help="a plan that you have been sent as a file")
    text = "do not ask; only for a plan that has been viewed, or a file"
    approve.add_argument("--yes", action="store_true", help=text)
    verb("reject", _reject, "forbid a plan").add_argument("hash", metavar="HASH")
    add_policy(verb("policy", policy, "show or set what every task must keep to"))
    verb("audit", _audit, "show who ran what on which data set")


def _add_adding(add: argparse.ArgumentParser) -> None:
    add.add_argument("path", nargs="?", type=Path, metavar="PATH")
    add.add_argument("--tags", action="append", default=[], metavar="A,B", help="to find it by")
    add.add_argument("--as", dest="data", metavar="NAME", help="(default: the first tag)")
    add.add_argument("--description", default="", help="for researchers")
    add.add_argument("--kind", choices=layouts.KINDS, help="(default: what the path holds)")
    table = add.add_argument_group("CSV files", "These are worked out from the file if not given.")
    table.add_argument("--delimiter", type=_delimiter, metavar="CHARACTER", help="or tab")
    table.add_argument("--decimal", choices=[".", ","], metavar="MARK")
    table.add_argument("--header-row", type=whole(0, 10**9), metavar="N", help="from 1; 0 for none")


def add_starting(start: argparse.ArgumentParser) -> None:
    start.add_argument("--gpu", action="store_true", help="offer a GPU to plans that ask for one")
    start.add_argument("--gpu-only", action="store_true", help="use a GPU for every plan")
    text = "offer this GPU"
    start.add_argument("--gpu-num", "--gpunum", type=whole(0, 999), metavar="N", help=text)
    start.add_argument("--threads", type=whole(1, 4096), metavar="N", help="(default: PyTorch's)")
    text = "even for your own plans on your own hub"
    start.add_argument("--require-approval", action="store_true", help=text)


def _delimiter(text: str) -> str:
    text = "\t" if text in ("tab", "\\t") else text
    if len(text) != 1 or not text.isascii() or text in '"\r\n':
        raise argparse.ArgumentTypeError(f"{text!r} is not one ASCII character, or tab")
    return text


def site_of(name: str) -> _core.Site:
    return _core.Site(_core.node_folder(runs.home(), name))


def start(
    name: str, options: argparse.Namespace, online: Callable[[], None] = lambda: None
) -> None:
    def output(lines: str) -> None:
        with suppress(OSError):
            print(visible(lines), end="", flush=True)

    def connected() -> None:
        log(f"the node {name} is online")
        online()

    gpus = {"offered": options.gpu, "forced": options.gpu_only, "number": options.gpu_num}
    command = [sys.executable, "-uPm", "ripstop.federated.plan_process"]
    command.append(json.dumps(gpus | {"threads": options.threads}))
    _core.run_node(runs.home(), name, command, options.require_approval, log, output, connected)


def _add(options: argparse.Namespace) -> None:
    asks = options.path is None
    path = options.path or node_data.ask_path("The file or folder")
    kind = options.kind or node_data.kind_of(path)
    tags = node_data.tags_in(options.tags or ([node_data.ask("Tags, with commas")] if asks else []))
    if not tags:
        raise UsageError("a data set needs a tag, by which researchers find it. Give --tags.")
    # Researchers see the name, so it must not come from the path.
    name = options.data or (node_data.ask("Name", tags[0]) if asks else tags[0])
    description = options.description or (node_data.ask("Description", "") if asks else "")
    given = {key: getattr(options, key) for key in ("delimiter", "decimal", "header_row")}
    table = {key: value for key, value in given.items() if value is not None}
    node_data.add(site_of(options.name), path, kind, name, tags, description, table)


def _remove(options: argparse.Namespace) -> None:
    site_of(options.name).remove_data(options.data)
    say(f"{options.data} is no longer offered")


def show_plans(site: _core.Site) -> None:
    rows = (
        [p["hash"][:16], p["state"], p["sender"], _date(p["time"]), p["description"]]
        for p in site.plans()
    )
    show_table(["HASH", "STATE", "FROM", "RECEIVED", "DESCRIPTION"], rows)


def _view(options: argparse.Namespace) -> None:
    print(visible(site_of(options.name).view_plan(options.hash)), end="")


def register(site: _core.Site, source: str, description: str) -> str:
    """A plan that the owner has as a file, and so has had before their eyes."""
    plan: str = site.submit_plan(source, "the owner", description)["hash"]
    site.view_plan(plan)
    return plan


def _approve(options: argparse.Namespace) -> None:
    site = site_of(options.name)
    plan = options.hash or register(site, source_in(options.file), "")
    if not options.yes:
        print(visible(site.view_plan(plan)))
        question = "This code will run with all your rights, in no sandbox. Approve it? (yes or no)"
        if node_data.ask(question, "no").lower() not in ("y", "yes"):
            raise UsageError("the plan is not approved.")
    site.decide(plan, True)
    say(f"the plan {plan} is approved")


def _reject(options: argparse.Namespace) -> None:
    site_of(options.name).decide(options.hash, False)
    say(f"the plan {options.hash} is rejected")


def _audit(options: argparse.Namespace) -> None:
    path, rows = _core.node_folder(runs.home(), options.name) / "audit.jsonl", []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            entry = json.loads(line.decode(errors="replace"))
        except ValueError:
            entry = {"time": 0, "event": "a damaged line"}
        if entry.get("version", 1) != 1:
            raise StorageError(
                f"{path} has version {entry['version']}, and this release reads up to 1. "
                "Upgrade Ripstop."
            )
        who, task = entry.get("researcher", "the owner"), entry.get("task")
        what = [f"{task} {entry['round']}" if task else "", entry.get("plan", "")[:16]]
        ending = [entry.get("data", ""), entry.get("message", "")]
        rows.append([_date(entry["time"]), entry["event"], who, *what, *ending])
    show_table(["TIME", "EVENT", "WHO", "ROUND", "PLAN", "DATA", "MESSAGE"], rows)


def _date(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_time))
