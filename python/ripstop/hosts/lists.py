"""Host lists as Horovod, Open MPI and MPICH write them. A host that is named again adds slots."""

import ipaddress
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ripstop.errors import UsageError
from ripstop.text_files import numbered_lines, read_text

MAX_SLOTS = 4096

_NAME = re.compile(r"(\w[\w.-]*@)?\w[\w.-]*", re.ASCII)
_SLOT_KEYS = ("slots", "slot", "cpu", "count")
_LIMIT_KEYS = ("max_slots", "max-slots")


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
    hosts: dict[str, Host] = {}
    for place, entry in entries:
        try:
            name, slots = _parse(entry, default_slots)
        except ValueError as problem:
            raise UsageError(f"{place}: {problem}.") from None
        known = hosts.get(name.lower(), Host(name, 0))
        hosts[name.lower()] = Host(known.name, known.slots + slots)
    return list(hosts.values())


def _parse(entry: str, default_slots: int) -> tuple[str, int]:
    entry = unicodedata.normalize("NFKC", entry)
    first, *fields = re.sub(r"\s*=\s*", "=", re.sub(r"\s+:\s*(?=\d)|:\s+", ":", entry)).split()
    name, number = _split_name(first)
    counts = [] if number is None else [_count(number)]
    limit = None
    for field in fields:
        key, equals, value = field.partition("=")
        if equals and key.lower() in _SLOT_KEYS:
            counts.append(_count(value))
        elif equals and key.lower() in _LIMIT_KEYS:
            limit = _count(value)
        elif field.isdecimal():
            counts.append(_count(field))
        else:
            raise ValueError(f"cannot make sense of {field!r}. Write HOST slots=N, or HOST:N")
    if len(counts) > 1:
        raise ValueError(f"the slots of {name} are given twice")
    slots = counts[0] if counts else limit or default_slots
    if limit is not None and slots > limit:
        raise ValueError(f"{name} has {slots} slots, which is more than its max_slots of {limit}")
    return name, slots


def _split_name(text: str) -> tuple[str, str | None]:
    if bracketed := re.fullmatch(r"\[(.*)\](?::(.*))?", text):
        if _is_ipv6(bracketed[1]):
            return bracketed[1], bracketed[2]
    elif _is_ipv6(text):
        return text, None
    name, colon, number = text.partition(":")
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name!r} is no host name. Write HOST slots=N, or HOST:N")
    return name, number if colon else None


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True


def _count(text: str) -> int:
    if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= MAX_SLOTS):
        raise ValueError(f"slots must be a whole number from 1 to {MAX_SLOTS}, but are {text!r}")
    return int(text)
