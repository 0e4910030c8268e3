"""Reads ps.conf, however an editor has saved it."""

import math
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ripstop.errors import UsageError
from ripstop.text_files import numbered_lines, read_text

OPTIMIZERS = ("GradientDescent", "SGD", "Momentum", "Adadelta", "Adagrad", "Adam", "RMSProp")

_QUOTES = "\"'\u201c\u201d\u2018\u2019"
_QUOTED = re.compile(rf"[{_QUOTES}](.*?)[{_QUOTES}]\s*(?:#.*)?")


def _number(
    wanted: str, accepts: Callable[[float], bool], kind: type = float
) -> Callable[..., Any]:
    def parse(text: str, _: Path) -> Any:
        try:
            number = float(text.partition("#")[0])
        except ValueError:
            number = math.nan
        if not (math.isfinite(number) and accepts(number)):
            raise ValueError(wanted)
        return kind(number)

    return parse


def _optimizer(text: str, _: Path) -> str:
    for name in OPTIMIZERS:
        if name.lower() == unicodedata.normalize("NFKC", text).partition("#")[0].lower():
            return name
    raise ValueError(f"one of {', '.join(OPTIMIZERS)}")


def _folder(text: str, conf: Path) -> str:
    try:
        return str(conf.parent / Path(text).expanduser())
    except (RuntimeError, ValueError):
        raise ValueError("a folder, with ~ only before a user that exists") from None


_COUNT = _number("a whole number from 1", lambda n: n >= 1 and n.is_integer(), int)
_POSITIVE = _number("a number above 0, such as 0.01", lambda n: n > 0)
_FRACTION = _number("a number from 0 to below 1, such as 0.9", lambda n: 0 <= n < 1)
_PARSERS: dict[str, Callable[[str, Path], Any]] = {
    **dict.fromkeys(["batch_size", "test_batch_size", "epoch"], _COUNT),
    **dict.fromkeys(["base_lr", "lr_decay_rate", "epsilon"], _POSITIVE),
    **dict.fromkeys(["momentum", "beta1", "beta2"], _FRACTION),
    **dict.fromkeys(["train_data", "test_data", "val_data"], _folder),
    "optimizer": _optimizer,
}

# Generated files leave the others blank where they do not apply.
_NEVER_BLANK = ("optimizer", "base_lr", "batch_size", "epoch")


def read(path: Path) -> dict[str, Any]:
    """The known keys that have a value. Others belong to other programs, and are passed over."""
    settings = {}
    for number, line in numbered_lines(read_text(path)):
        key, equals, text = map(str.strip, line.partition("="))
        if not equals:
            raise UsageError(f"{path}, line {number}: {line!r} is not of the form key=value.")
        key = key.strip(_QUOTES).lower().replace("epochs", "epoch")
        quoted = _QUOTED.fullmatch(text)
        text = (quoted[1] if quoted else re.split(r"(?:^|\s)#", text)[0]).strip()
        if key in _PARSERS and (text or key in _NEVER_BLANK):
            try:
                settings[key] = _PARSERS[key](text, path)
            except ValueError as wanted:
                raise UsageError(
                    f"{path}, line {number}: {key} must be {wanted}, but is {text!r}."
                ) from None
    return settings
