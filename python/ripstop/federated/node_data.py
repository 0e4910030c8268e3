"""A node's data sets, as its owner adds and lists them."""

import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ripstop.errors import UsageError
from ripstop.federated import _core, layouts
from ripstop.federated.console import show_table, visible
from ripstop.federated.discretion import Refusal
from ripstop.progress import counted


def ask(question: str, default: str | None = None) -> str:
    try:
        while not (answer := input(f"{question}{f' [{default}]' if default else ''}: ").strip()):
            if default is not None:
                return default
    except EOFError:
        raise UsageError(f'the input ended at the question "{question}".') from None
    return answer


def ask_path(question: str) -> Path:
    return typed_path(ask(question))


def typed_path(text: str) -> Path:
    """A file that is dragged onto a terminal comes in quotes, or with backslashes."""
    if not Path(text).expanduser().exists():
        with suppress(ValueError):
            if len(words := shlex.split(text)) == 1 and Path(words[0]).expanduser().exists():
                text = words[0]
    return Path(text).expanduser()


def tags_in(texts: Sequence[str]) -> list[str]:
    tags = (tag.strip() for text in texts for tag in text.split(","))
    return list(dict.fromkeys(filter(None, tags)))


def kind_of(path: Path) -> str:
    if not path.exists():
        raise UsageError(f"{path} does not exist.")
    return "csv" if not path.is_dir() else ("mnist" if layouts.mnist_files(path) else "images")


def add(
    site: _core.Site,
    path: Path,
    kind: str,
    name: str,
    tags: list[str],
    description: str,
    options: Mapping[str, Any] | None = None,
) -> None:
    """Reads the data, and shows what it has understood."""
    options = dict(options or {})
    if options and kind != "csv":
        raise UsageError(f"--{min(options).replace('_', '-')} is only for CSV files.")
    try:
        shape = _INSPECTORS[kind](path, options)
    except Refusal as error:
        raise UsageError(f"{path}: {error}.") from None
    shown = {"name": name, "description": description, "tags": tags}
    if any("\ud800" <= letter <= "\udfff" for letter in "".join([name, description, *tags])):
        raise UsageError("the name, the description or a tag is not UTF-8.")
    own = {"path": str(path.absolute()), "options": options}
    site.add_data(shown | {"kind": kind, "shape": shape} | own)
    print(visible(f"Added {name}, with the tags {', '.join(tags)}."))


def show(site: _core.Site) -> None:
    rows = (
        [
            d["name"],
            d["kind"],
            "x".join(map(str, d["shape"])),
            ",".join(d["tags"]),
            d["id"],
            d["path"],
        ]
        for d in site.data()
    )
    show_table(["NAME", "KIND", "SHAPE", "TAGS", "ID", "PATH"], rows)


def _inspect_table(path: Path, options: Mapping[str, Any]) -> list[int]:
    table = layouts.table_at(path, options).describe()
    columns, skipped = table["columns"], table["skipped_rows"]
    header = f"the header in row {table['header_row']}" if table["header_row"] else "no header"
    print(
        f"{counted(table['rows'], 'row')} of {counted(len(columns), 'column')}, with {header}, "
        f"the delimiter {table['delimiter']!r} and the decimal mark {table['decimal']!r}."
    )
    if skipped:
        print(f"Left out as titles, notes or totals: row {', '.join(map(str, skipped[:20]))}.")
    rows = (
        [n, c["name"], c["kind"], f"{c['first']:.30}", c.get("problem", "")]
        for n, c in enumerate(columns, 1)
    )
    show_table(["COLUMN", "NAME", "KIND", "FIRST", "PROBLEM"], rows)
    if any("problem" in column for column in columns):
        print("A plan that reads a column with a problem will be refused.")
    return [table["rows"], len(columns)]


def _inspect_mnist(path: Path, options: Mapping[str, Any]) -> list[int]:
    (count, height, width), _, labels = layouts.mnist_at(path)
    print(
        f"{count:,} images of {height}x{width} pixels, with {counted(len(set(labels)), 'label')}."
    )
    return [count, 1, height, width]


def _inspect_images(path: Path, options: Mapping[str, Any]) -> list[int]:
    classes = layouts.images_at(path)
    rows = ([label, name, len(files)] for label, (name, files) in enumerate(classes.items()))
    show_table(["LABEL", "CLASS", "IMAGES"], rows)
    return [sum(map(len, classes.values()))]


_INSPECTORS = {"csv": _inspect_table, "mnist": _inspect_mnist, "images": _inspect_images}
