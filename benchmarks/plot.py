"""The plot of step_time.py."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

COLOURS = ("#9a9a9a", "#8f9bb3", "#5b6b8c", "#d9622b")


def step_times(times_s: Mapping[str, Mapping[str, Sequence[float]]], path: Path) -> None:
    """Draw, for each workload, a bar for each contender's median and a dot for each turn."""
    figure = Figure(figsize=(3.2 * len(times_s), 2.2), layout="constrained")
    panels = figure.subplots(1, len(times_s), sharey=True, squeeze=False)[0]
    for panel, (workload, contenders) in zip(panels, times_s.items(), strict=True):
        for colour, (name, turns_s) in zip(COLOURS, contenders.items(), strict=True):
            turns_ms = [1e3 * seconds for seconds in turns_s]
            bar = panel.barh(name, median(turns_ms), color=colour)
            panel.bar_label(bar, fmt="%.0f", label_type="center", color="white", weight="bold")
            panel.plot(turns_ms, [name] * len(turns_ms), ".", color="black", alpha=0.3, ms=4)
        panel.set(title=workload, xlabel="milliseconds per step")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=110, metadata={"Software": None})
