"""Scales, their ticks, and how the page writes numbers."""

import math
from dataclasses import dataclass

_TIME_UNITS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400)
_MOST_INTERVALS = 5
_LOGARITHMIC_FROM_RATIO = 100


def number(value: float | None) -> str:
    if value is None:
        return "not finite"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{round(seconds, 3):.3g} s"
    hours, rest = divmod(round(seconds), 3600)
    parts = zip((hours, *divmod(rest, 60)), ("h", "min", "s"), strict=True)
    return " ".join([f"{count} {unit}" for count, unit in parts if count][: 2 if hours else 3])


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: list[tuple[float, str]]
    logarithmic: bool = False

    def percent(self, value: float) -> float:
        warp = math.log10 if self.logarithmic else float
        return round(100 * (warp(value) - warp(self.low)) / (warp(self.high) - warp(self.low)), 3)


def step_axis(last: int) -> Axis:
    last = max(last, 1)
    unit = max(1, round(_round_unit(last)))
    return Axis(0, last, [(step, f"{step:,}") for step in range(0, last + 1, unit)])


def time_axis(last_s: float) -> Axis:
    last_s = max(last_s, 0.01)
    unit = _round_unit(last_s)
    if unit > 1:
        fitting = (unit for unit in _TIME_UNITS_S if unit * _MOST_INTERVALS >= last_s)
        unit = next(fitting, 86400 * math.ceil(_round_unit(last_s / 86400)))
    ticks = [unit * count for count in range(int(last_s / unit) + 1)]
    return Axis(0, last_s, [(tick, duration(tick)) for tick in ticks])


def value_axis(low: float, high: float, *, whole: bool = False, may_warp: bool = False) -> Axis:
    """Spans `low` to `high`. It turns logarithmic, if it may, so that a spike flattens no curve."""
    if may_warp and low > 1e-300 and high > low * _LOGARITHMIC_FROM_RATIO:
        first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
        powers = range(first, last + 1, math.ceil((last - first) / _MOST_INTERVALS))
        return Axis(10.0**first, 10.0**last, [(10.0**p, number(10.0**p)) for p in powers], True)
    if high - low <= max(abs(high) * 1e-3, 1e-300):
        margin = max(abs(high) * 0.1, 1e-300) if high else 1
        low, high = (low - margin if low else 0), high + margin
    unit = max(_round_unit(high - low), 1 if whole else 0)
    ticks = [unit * count for count in range(math.floor(low / unit), math.ceil(high / unit) + 1)]
    return Axis(ticks[0], ticks[-1], [(tick, number(tick)) for tick in ticks])


def _round_unit(span: float) -> float:
    """The least of 1, 2 or 5 times a power of ten that cuts `span` into few intervals."""
    least = span / _MOST_INTERVALS
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= least)
