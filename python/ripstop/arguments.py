"""What the commands' options have in common."""

import argparse
import math
from collections.abc import Callable
from datetime import timedelta


def whole(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is no whole number from {least} to {most}")
        return int(text)

    return parse


def seconds(text: str) -> timedelta:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0.001 <= value <= 1e9:
        raise argparse.ArgumentTypeError(f"{text!r} is no number of seconds from 0.001 to 1e9")
    return timedelta(seconds=value)


def refuse(options: argparse.Namespace, when: str, *names: str) -> None:
    for name in names:
        if (value := getattr(options, name)) is not None and value is not False:
            options.parser.error(f"--{name.replace('_', '-')} has no use {when}")
