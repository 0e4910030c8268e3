"""Ratios with confidence intervals, and the Markdown that presents them."""

import os
import platform
import random
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import median, quantiles

RESAMPLES = 10_000


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """Format the ratio of two medians with its 95% percentile-bootstrap interval.

    Item i of each sequence comes from round i. Rounds are resampled whole, because the two
    measurements of a round share whatever else the machine was doing at the time.
    """
    rounds = list(zip(numerators, denominators, strict=True))

    def of_medians(sample: Sequence[tuple[float, float]]) -> float:
        return median(top for top, _ in sample) / median(bottom for _, bottom in sample)

    rng = random.Random(0)
    resampled = [of_medians(rng.choices(rounds, k=len(rounds))) for _ in range(RESAMPLES)]
    low, *_, high = quantiles(resampled, n=40)
    return f"{of_medians(rounds):.2f} ({low:.2f} to {high:.2f})"


def spread(values: Sequence[float], *, digits: int) -> str:
    """Format the median and the range."""
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Format a Markdown table whose columns also line up on a terminal."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * width for width in widths]
    return "\n".join(
        f"| {' | '.join(map(str.ljust, row, widths))} |" for row in (header, rule, *rows)
    )


def machine() -> str:
    """Describe the hardware and the versions in a sentence."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return (
        f"{next(names, platform.machine())}, {len(os.sched_getaffinity(0))} logical cores; "
        f"{platform.system()}, {' '.join(platform.libc_ver())}; "
        f"Python {platform.python_version()}, PyTorch {version('torch')}, "
        f"Ripstop {version('ripstop')}."
    )
