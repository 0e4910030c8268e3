"""Reads a text file, however an editor has saved it."""

import codecs
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from ripstop.errors import UsageError


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None


def decode_text(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", errors="replace")
    if 0 in raw[:2]:
        return raw.decode("utf-16-be" if raw[0] == 0 else "utf-16-le", errors="replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are neither blank nor a comment, without invisible characters."""
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        line = "".join(c for c in line if unicodedata.category(c) != "Cf" and c != "\x1a").strip()
        if line and not line.startswith("#"):
            yield number, line


def encodable(text: str) -> str:
    """With escapes for what is no UTF-8, as in a path, so that the core can take it."""
    return text.encode(errors="backslashreplace").decode()
