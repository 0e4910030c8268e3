"""Finds the files of each kind of data set. Errors name no path, so they may leave the node."""

import gzip
import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ripstop.errors import UsageError
from ripstop.federated import _core
from ripstop.federated.discretion import Refusal
from ripstop.text_files import decode_text

KINDS = ("csv", "mnist", "images")

_IMAGE_SUFFIXES = {
    ".bmp",
    ".gif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}
_MNIST_PLACES = ("MNIST/raw", "FashionMNIST/raw", "raw", ".")


def table_at(path: Path, options: Mapping[str, Any]) -> _core.Table:
    text = decode_text(_read(path, "the CSV file"))
    try:
        return _core.Table(text, **options)
    except UsageError as error:
        raise Refusal(text=f"the CSV file cannot be read: {error}") from None


def mnist_files(path: Path, split: str = "train") -> list[Path]:
    """The images' and the labels', or none. They may be compressed."""
    for place in _MNIST_PLACES:
        found = [
            next(filter(Path.is_file, (path / place / f"{split}-{n}" for n in names)), None)
            for what, axes in (("images", 3), ("labels", 1))
            for names in [[f"{what}{s}idx{axes}-ubyte{z}" for z in ("", ".gz") for s in "-."]]
        ]
        if all(found):
            return list(filter(None, found))
    return []


def unpacked(file: Path) -> bytes:
    content = _read(file, "an MNIST file")
    try:
        return gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (OSError, EOFError, zlib.error):
        raise Refusal(text="an MNIST file is cut off or damaged") from None


def mnist_at(path: Path, split: str = "train") -> tuple[tuple[int, ...], bytes, bytes]:
    """The images' shape, their pixels, and the labels."""
    if not (files := mnist_files(path, split)):
        raise Refusal(
            text=f"the folder lacks {split}-images-idx3-ubyte or {split}-labels-idx1-ubyte, with "
            "or without .gz, and so does MNIST/raw in it"
        )
    images, labels = map(unpacked, files)
    if (shape := _core.mnist_shape(images, labels)) is None:
        raise Refusal(text="the MNIST files are cut off, or do not belong together")
    return tuple(shape), images[-math.prod(shape) :], labels[-shape[0] :]


def images_at(path: Path) -> dict[str, list[Path]]:
    """By class, in order. What a file manager or an archiver leaves behind does not count."""

    def counts(file: Path) -> bool:
        return not any(part.startswith((".", "__MACOSX")) for part in file.relative_to(path).parts)

    folders = sorted(f for f in path.glob("*") if f.is_dir() and counts(f))
    classes = {
        folder.name: sorted(
            f for f in folder.rglob("*") if f.suffix.lower() in _IMAGE_SUFFIXES and counts(f)
        )
        for folder in folders
    }
    if not any(classes.values()):
        raise Refusal(text="the folder has no images. It needs a folder of them for each class")
    return classes


def _read(path: Path, what: str) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise Refusal(text=f"{what} is no regular file")
        return path.read_bytes()
    except OSError as error:
        raise Refusal(text=f"{what} cannot be read: {error.strerror}") from None
