"""Host lists as Horovod, Open MPI and MPICH write them. A host that is named again adds slots."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ripstop import _core
from ripstop.errors import UsageError
from ripstop.text_files import encodable, numbered_lines, read_text


@dataclass(frozen=True)
class Host:
    name: str
    """A host name, an alias of ssh's or an address, perhaps after `user@`."""
    slots: int


def parse_host_list(text: str) -> list[Host]:
    """Parses `a:4,b:4`, the value of -H. A host without a number has one slot."""
    entries = [(f"the host list {text!r}", entry) for entry in text.split(",") if entry.strip()]
    if not entries:
        raise UsageError("the host list is empty. Write it as HOST:SLOTS,HOST:SLOTS.")
    return _merged(entries, 1)


def read_host_file(path: Path) -> list[Host]:
    """Reads lines such as `a slots=4`, `a:4` and `a`."""
    if not (hosts := parse_host_lines(read_text(path), str(path))):
        raise UsageError(f"{path} names no host. Write a line such as 'node1 slots=4' for each.")
    return hosts


def parse_host_lines(text: str, source: str, *, default_slots: int = 1) -> list[Host]:
    """Parses the text of a host file, which may be empty. Errors name `source` and the line."""
    lines = numbered_lines(text)
    entries = [(f"{source}, line {number}", line.partition("#")[0]) for number, line in lines]
    return _merged(entries, default_slots)


def _merged(entries: Iterable[tuple[str, str]], default_slots: int) -> list[Host]:
    """The core knows only ASCII's spaces, digits and signs."""
    plain = [
        (encodable(place), encodable(" ".join(unicodedata.normalize("NFKC", entry).split())))
        for place, entry in entries
    ]
    return [Host(*host) for host in _core.parse_hosts(plain, default_slots)]
