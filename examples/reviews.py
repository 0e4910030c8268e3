"""Reads labelled texts from a CSV or TSV file. `python reviews.py FILE` shows what it finds."""

import codecs
import csv
import io
import re
import sys
import unicodedata
from collections import Counter
from pathlib import Path

_Row = tuple[int, list[str]]
"""A line's number and its cells."""
_LABEL_NAMES = ("label", "sentiment", "class", "target", "polarity")
_MOST_LABELS = 50


def read_reviews(path: Path) -> list[tuple[str, str]]:
    """The text and the label of each row. Raises ValueError or OSError.

    The text is the column with the longest cells. The label is the column of such a name, or else
    the one with the fewest values.
    """
    raw = path.read_bytes()
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        content = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not UTF-8. Save the file as UTF-8") from None
    rows = max((_rows(content, delimiter) for delimiter in "\t;,"), key=_tidiness)
    while rows and sum(map(bool, rows[0][1])) < 2:  # A title.
        del rows[0]
    if len(rows) < 2:
        raise ValueError("it needs rows of a text and a label, separated by tabs or commas")

    width = max(len(cells) for _, cells in rows)
    columns = [[cells[i] if i < len(cells) else "" for _, cells in rows] for i in range(width)]
    columns = [column for column in columns if 2 * sum(map(bool, column)) > len(rows)]
    if len(columns) < 2:
        raise ValueError("most rows lack a text or a label")
    texts = max(columns, key=lambda column: sum(map(len, column)))
    labels = min(
        (column for column in columns if column is not texts),
        key=lambda column: (column[0].lower() not in _LABEL_NAMES, len(set(column[1:]))),
    )
    labels = [unicodedata.normalize("NFKC", label).lower() for label in labels]
    has_header = labels[0] in _LABEL_NAMES or (
        labels.count(labels[0]) == 1 and labels[0].isdecimal() != labels[1].isdecimal()
    )
    found = list(zip(rows, texts, labels, strict=True))[has_header:]
    usual = Counter(len(cells) for (_, cells), _, _ in found).most_common(1)[0][0]
    counts = Counter(label for _, _, label in found)
    for (line, cells), text, label in found:
        if len(cells) > usual:
            raise ValueError(f"line {line} has {len(cells)} cells, not {usual}. Quote its text")
        if not (text and label):
            raise ValueError(f"line {line} lacks its text or its label")
    for (line, _), _, label in found:
        if counts[label] == 1 and len(counts) > 2:
            raise ValueError(f"only line {line} has the label {label!r}. Correct it or remove it")
    if not 2 <= len(counts) <= _MOST_LABELS:
        raise ValueError(f"it needs 2 to {_MOST_LABELS} different labels, and has {len(counts)}")
    return [(text, label) for _, text, label in found]


def _rows(content: str, delimiter: str) -> list[_Row]:
    # Not splitlines, which also breaks at characters such as U+0085.
    lines = re.split(r"\r\n|\r|\n", content)
    if delimiter == "\t" and all("\t" in line or not line.strip() for line in lines[1:]):
        # Such files are seldom quoted, so a quotation mark may well open a text and never close.
        table = [(n, list(map(_unquoted, line.split("\t")))) for n, line in enumerate(lines, 1)]
    else:
        csv.field_size_limit(sys.maxsize)
        reader = csv.reader(io.StringIO("\n".join(lines)), delimiter=delimiter)
        table = [(reader.line_num, cells) for cells in reader]
    rows = [(line, [cell.strip() for cell in cells]) for line, cells in table]
    for _, cells in rows:
        while cells and not cells[-1]:
            cells.pop()
    return [(line, cells) for line, cells in rows if cells]


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*"', cell) else cell


def _tidiness(rows: list[_Row]) -> int:
    """How many rows have the most common number of cells, if that is at least two."""
    return max(Counter(len(cells) for _, cells in rows if len(cells) > 1).values(), default=0)


if __name__ == "__main__":
    try:
        print(*map(ascii, read_reviews(Path(sys.argv[1]))), sep="\n")
    except (ValueError, OSError) as error:
        sys.exit(f"cannot read {sys.argv[1]}: {error}.")
