"""`ripstop fedbiomed_run`, with the arguments of Fed-BioMed's script."""

import argparse
import json
import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from ripstop import runs, startup
from ripstop.compat.fedbiomed.shipping import with_prelude
from ripstop.errors import UsageError
from ripstop.federated import _core, hub_command, layouts, node_command, node_data
from ripstop.federated.code import source_in
from ripstop.federated.console import say, show_table
from ripstop.federated.node_data import ask
from ripstop.text_files import read_text

_USAGE = """usage: ripstop fedbiomed_run network [stop]
       ripstop fedbiomed_run node [config FILE.ini] VERB
       ripstop fedbiomed_run researcher [start]"""
_KINDS = {"csv": "csv", "default": "mnist", "images": "images"}
_MNIST_TAGS = ["#MNIST", "#dataset"]


def main(arguments: Sequence[str]) -> None:
    match list(arguments):
        case ["network"] | ["network", "start"] if _core.Registry(runs.home()).hub_pid():
            say("the hub is already running")
        case ["network"] | ["network", "start"]:
            hub_command.start_in_background()
        case ["network", "stop"]:
            hub_command.stop()
        case ["node", "config", file, *rest]:
            _node(re.sub(r"[^\w.-]+", "_", Path(file).stem, flags=re.ASCII), rest)
        case ["node", *rest]:
            _node("config_node", rest)
        case ["researcher"] | ["researcher", "start"]:
            _notebook()
        case ["-h" | "--help" | "help"]:
            print(_USAGE)
        case _:
            print(_USAGE, file=sys.stderr)
            sys.exit(2)


def _node(name: str, arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="ripstop fedbiomed_run node [config FILE.ini]")
    parser.set_defaults(name=name)
    verb = hub_command.verbs_of(parser)
    verb("add", _add, "add a data set, by questions")
    text = "add a data set that a JSON file describes"
    verb("add-dataset-from-file", _add_from_file, text).add_argument("file", type=Path)
    verb("list", lambda _: node_data.show(node_command.site_of(name)), "list the data sets")
    verb("delete", _delete, "withdraw a data set")
    verb("delete-all", _delete_all, "withdraw all data sets")
    verb("register-model", _register, "approve a plan's file")
    verb(
        "list-models",
        lambda _: node_command.show_plans(node_command.site_of(name)),
        "list the plans",
    )
    for word in ("start", "run"):
        node_command.add_starting(verb(word, _start, "run the node"))
    options = parser.parse_args(arguments)
    options.command(options)


def _start(options: argparse.Namespace) -> None:
    node_command.start(options.name, options, lambda: print("Starting task manager", flush=True))


def _choose(question: str, count: int) -> int:
    while not ((answer := ask(question)).isdecimal() and 1 <= int(answer) <= count):
        print(f"Please give a number from 1 to {count}.")
    return int(answer) - 1


def _add(options: argparse.Namespace) -> None:
    print("The kind of data:\n  1) csv\n  2) default (MNIST)\n  3) images")
    kind = list(_KINDS.values())[_choose("Select", len(_KINDS))]
    if kind == "mnist":
        name, description, tags = "MNIST", "MNIST database", _MNIST_TAGS
        if ask(f"MNIST will get the tags {tags}. Keep them? (y or n)", "y").lower() not in (
            "y",
            "yes",
        ):
            tags = node_data.tags_in([ask("Tags, with commas")])
    else:
        name = ask("Name")
        tags = node_data.tags_in([ask("Tags, with commas")])
        description = ask("Description", "")
    path = node_data.ask_path("The CSV file" if kind == "csv" else "The folder")
    _offer(options.name, path, kind, name, tags, description)


def _add_from_file(options: argparse.Namespace) -> None:
    try:
        given = json.loads(read_text(options.file))
    except ValueError as error:
        raise UsageError(f"{options.file} is not valid JSON: {error}.") from None
    if isinstance(given, dict) and isinstance(given.get("tags"), list):
        given["tags"] = ",".join(map(str, given["tags"]))
    for key in ("path", "data_type", "name", "description", "tags"):
        if not (isinstance(given, dict) and isinstance(given.get(key), str)):
            raise UsageError(f'{options.file} needs "{key}", as a string.')
    if (kind := _KINDS.get(given["data_type"].strip().lower())) is None:
        raise UsageError(f"data_type must be one of {list(_KINDS)}, but is {given['data_type']!r}.")
    path, tags = (
        Path(os.path.expandvars(given["path"])).expanduser(),
        node_data.tags_in([given["tags"]]),
    )
    _offer(options.name, path, kind, given["name"], tags, given["description"])


def _offer(node: str, path: Path, kind: str, name: str, tags: list[str], description: str) -> None:
    path = _for_torchvision(path, node) if kind == "mnist" else path
    node_data.add(node_command.site_of(node), path, kind, name, tags, description)


def _for_torchvision(path: Path, node: str) -> Path:
    """Plans give this folder to datasets.MNIST, which wants four unpacked files in MNIST/raw."""
    if not layouts.mnist_files(path):
        _download(path)
    found = [file for split in ("train", "t10k") for file in layouts.mnist_files(path, split)]
    raw = path / "MNIST" / "raw"
    if all(
        file.parent == raw and file.name.endswith("-ubyte") and not file.suffix for file in found
    ):
        return path
    own = _core.node_folder(runs.home(), node) / "unpacked" / os.urandom(8).hex()
    (own / "MNIST" / "raw").mkdir(parents=True)
    for file in found:
        name = file.name.removesuffix(".gz").replace(".", "-")
        (own / "MNIST" / "raw" / name).write_bytes(layouts.unpacked(file))
    print(f"The node will use an unpacked copy, in {own}.")
    return own


def _download(path: Path) -> None:
    print(f"{path} has no MNIST files, so torchvision downloads them.")
    try:
        from torchvision.datasets import MNIST

        MNIST(path, download=True)
    except (ImportError, OSError, RuntimeError) as error:
        raise UsageError(
            f"cannot download MNIST: {error}\nPut its four files into {path}."
        ) from None


def _delete(options: argparse.Namespace) -> None:
    if not (data := (site := node_command.site_of(options.name)).data()):
        raise UsageError("the node has no data set.")
    show_table(["", "NAME"], ([f"{n})", entry["name"]] for n, entry in enumerate(data, 1)))
    site.remove_data(data[_choose("Delete", len(data))]["id"])


def _delete_all(options: argparse.Namespace) -> None:
    for entry in (site := node_command.site_of(options.name)).data():
        site.remove_data(entry["id"])


def _register(options: argparse.Namespace) -> None:
    description = ": ".join(filter(None, [ask("The model's name"), ask("Description", "")]))
    source = with_prelude(source_in(node_data.ask_path("Its file")))
    site = node_command.site_of(options.name)
    site.decide(plan := node_command.register(site, source, description), True)
    say(f"the plan {plan[:16]} is approved")


def _notebook() -> None:
    if (jupyter := shutil.which("jupyter")) is None:
        raise UsageError("Jupyter is not installed. Run `pip install notebook`.")
    startup.pass_on(os.environ)
    os.execv(jupyter, [jupyter, "notebook"])
