"""Charts as SVG. Positions are percentages, so a chart fits any width and its text never scales."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ripstop.report.axes import Axis, number
from ripstop.report.markup import Content, Markup, tag

_MOST_DOTS = 40
_READOUTS = 50


class Bucket(NamedTuple):
    """Neighbouring values, from `first` to `last` along the horizontal axis."""

    first: float
    last: float
    mean: float
    low: float
    high: float

    @property
    def middle(self) -> float:
        return (self.first + self.last) / 2


Curve = Sequence[Bucket | None]
"""None is a gap."""


def frame(x: Axis, *content: Content, height: float, label: str) -> Markup:
    ticks = (tag("text.x", text, x=f"{x.percent(at)}%", y="100%", dy=18) for at, text in x.ticks)
    return tag("div.plot", tag("svg", ticks, content, height=height, role="img", aria_label=label))


def rule(kind: str, x_percent: float) -> Markup:
    return tag(f"line.rule.{kind}", x1=f"{x_percent}%", x2=f"{x_percent}%", y2="100%")


def grid(y: Axis) -> Iterator[Markup]:
    for at, text in y.ticks:
        level = f"{100 - y.percent(at):g}%"
        yield tag("line.grid", x2="100%", y1=level, y2=level)
        yield tag("text.y", text, x=-8, y=level, dy=4)


def line(kind: str, curve: Curve, x: Axis, y: Axis, *, stairs: bool = False) -> Markup:
    """The means as a line, in a band from the lowest values to the highest."""

    def places(bucket: Bucket) -> tuple[float, ...]:
        return (bucket.first, bucket.last) if stairs else (bucket.middle,)

    def points(buckets: Iterable[Bucket], value: Callable[[Bucket], float]) -> list[str]:
        return [
            f"{x.percent(at):g},{100 - y.percent(value(bucket)):.2f}"
            for bucket in buckets
            for at in places(bucket)
        ]

    runs = [list(filter(None, run)) for found, run in itertools.groupby(curve, bool) if found]
    means, bands = [], []
    for run in runs:
        means.append(f"M{' '.join(points(run, lambda b: b.mean))}h0")
        if any(bucket.low != bucket.high for bucket in run):
            outline = points(run, lambda b: b.high) + points(run, lambda b: b.low)[::-1]
            bands.append(f"M{' '.join(outline)}z")
    paths = tag("path.band", d="".join(bands)), tag("path.mean", d="".join(means))
    dots = (
        tag("circle", cx=f"{x.percent(b.middle)}%", cy=f"{100 - y.percent(b.mean):g}%", r=3)
        for b in curve
        if b and len(curve) <= _MOST_DOTS and not stairs
    )
    stretched = tag("svg", paths, viewBox="0 0 100 100", preserveAspectRatio="none")
    return tag(f"g.curve.{kind}", stretched, dots)


def readouts(curves: dict[str, Curve], x: Axis, place: Callable[[float], str]) -> Iterator[Markup]:
    """Columns that show the nearest values of each curve to a pointer above them."""
    filled = {name: list(filter(None, curve)) for name, curve in curves.items() if any(curve)}
    for column in range(_READOUTS):
        at = x.high * (column + 0.5) / _READOUTS
        lines = []
        for name, buckets in filled.items():
            after = bisect.bisect(buckets, at, key=lambda bucket: bucket.first)
            neighbours = buckets[max(after - 1, 0) : after + 1]
            _, near = min((max(b.first - at, at - b.last), b) for b in neighbours)
            spread = f" ({number(near.low)} to {number(near.high)})" if near.low < near.high else ""
            lines.append(f"{name} {number(near.mean)}{spread} at {place(near.middle)}")
        left, width = f"{100 * column / _READOUTS:g}%", f"{100 / _READOUTS:g}%"
        yield tag(
            "rect.readout", tag("title", "\n".join(lines)), x=left, width=width, height="100%"
        )
