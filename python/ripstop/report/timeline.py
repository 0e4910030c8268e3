"""The parts of the page that go by time: workers, throughput and the list of events."""

import time
from collections.abc import Iterator
from typing import Any

from ripstop.progress import counted
from ripstop.report import charts
from ripstop.report.axes import Axis, duration, time_axis, value_axis
from ripstop.report.charts import Bucket
from ripstop.report.markup import Markup, tag

_Record = dict[str, Any]

_LEGEND = {
    "join": ("▶", "join"),
    "leave": ("■", "leave"),
    "loss": ("✕", "worker lost"),
    "checkpoint": ("◆", "checkpoint"),
    "rollback": ("◀", "rollback"),
    "resume": ("●", "resume"),
}
_RULED = ("rollback", "resume")
_ENDS = {"done": "finished", "stop": "stopped", "fail": "failed"}
_ROW_PX = 24
_LANES_PX = 720


def date(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(unix_time))


def workers_figure(report: _Record) -> Markup:
    x = time_axis(report["running_s"])
    rows = [kind for kind in ("checkpoint", *_RULED) if kind in report["counts"]]
    top = _ROW_PX * len(rows) + 4
    lanes = max((stay["lane"] + 1 for stay in report["stays"]), default=1)
    pitch = min(_ROW_PX, _LANES_PX / lanes)
    labels = (
        tag("text.y", text, x=-12, y=_ROW_PX * row + 16)
        for row, text in enumerate([*rows, "workers"])
    )
    marks = (
        tag(
            f"text.mark.{mark['kind']}",
            _LEGEND[mark["kind"]][0],
            tag("title", f"{duration(mark['at_s'])}: {_describe(mark, report)}"),
            x=f"{x.percent(mark['at_s'])}%",
            y=_ROW_PX * (rows.index(mark["kind"]) + 0.5),
        )
        for mark in report["marks"]
        if mark["kind"] in rows
    )
    # Lost workers come last, so that no replacement covers their marks.
    stays = (
        _stay(stay, x, top + pitch * stay["lane"], pitch)
        for stay in sorted(report["stays"], key=lambda stay: stay["lost"])
    )
    legend = (
        tag("span", tag(f"b.{kind}", symbol), f" {text}")
        for kind, (symbol, text) in _LEGEND.items()
    )
    content = _rules(report, x), labels, marks, stays
    return tag(
        "figure.wide",
        tag("figcaption", tag("h3", "Timeline"), legend),
        charts.frame(x, content, height=top + pitch * lanes, label="Timeline of the workers"),
        _sampled(len(report["stays"]), report["all_stays"], "workers"),
        id="timeline",
    )


def period_figures(report: _Record) -> Iterator[Markup]:
    if not report["periods"]:
        return
    x = time_axis(report["running_s"])
    speed: list[Bucket | None] = []
    size: list[Bucket | None] = []
    for first, last, rate, fewest, most in report["periods"]:
        if size and size[-1] and size[-1].last < first:  # Between two launches.
            speed.append(None)
            size.append(None)
        speed.append(None if rate is None else Bucket(first, last, rate, rate, rate))
        size.append(Bucket(first, last, most, fewest, most))
    member, period = words(report)
    for title, unit, curve, height in (
        ("Throughput", "samples/s", speed, 170),
        (f"{member.title()}s in each {period}", f"{member}s", size, 90),
    ):
        highest = max((bucket.high for bucket in curve if bucket), default=0)
        y = value_axis(0, highest, whole=curve is size)
        content = (
            charts.grid(y),
            _rules(report, x),
            charts.line("training", curve, x, y, stairs=True),
            charts.readouts({unit: curve}, x, duration),
        )
        yield tag(
            "figure.wide",
            tag("figcaption", tag("h3", title), tag("span", unit) if curve is speed else None),
            charts.frame(x, content, height=height, label=title),
        )


def event_list(report: _Record) -> Markup:
    head = tag("tr", (tag("th", text) for text in ("Time", "Running", "Event")))
    rows = (
        tag(
            "tr",
            tag("td", date(mark["time"])),
            tag("td", duration(mark["at_s"])),
            tag(
                "td",
                tag(f"b.symbol.{mark['kind']}", _LEGEND.get(mark["kind"], "·")[0]),
                _describe(mark, report),
                mark.get("traceback")
                and tag("details", tag("summary", "Traceback"), tag("pre", mark["traceback"])),
            ),
        )
        for mark in report["marks"]
    )
    return tag(
        "figure.wide",
        tag("div.scroll", tag("table", tag("thead", head), tag("tbody", rows)), tabindex=0),
        _sampled(len(report["marks"]), sum(report["counts"].values()), "events"),
        id="events",
    )


def _stay(stay: _Record, x: Axis, top: float, pitch: float) -> Markup:
    left, right = x.percent(stay["from_s"]), x.percent(stay["to_s"])
    middle = f"{top + pitch / 2:g}"
    text = (
        f"worker {stay['worker']} of launch {stay['launch']}, "
        f"{duration(stay['from_s'])} to {duration(stay['to_s'])}"
    )
    ending = ": ".join(filter(None, (stay["cause"], stay["message"])))
    bar = {"x": f"{left}%", "y": f"{top + pitch * 0.1:g}", "height": f"{pitch * 0.8:g}"}
    parts = [
        tag("title", f"{text}\n{ending}"),
        tag("rect", **bar, width=f"{right - left:g}%", rx=3),
    ]
    roomy = pitch > _ROW_PX / 2
    if roomy and right > left:
        parts.append(tag("text.mark.join", _LEGEND["join"][0], x=f"{left}%", y=middle, dx=5))
    if roomy and right - left > 4:
        name = f"{'worker ' if right - left > 12 else ''}{stay['worker']}"
        parts.append(tag("text.name", name, x=f"{left}%", y=middle, dx=14))
    if stay["lost"] or stay["cause"] not in ("", "finished"):
        kind = "loss" if stay["lost"] else "leave"
        parts.append(tag(f"text.mark.{kind}", _LEGEND[kind][0], x=f"{right}%", y=middle, dx=-3))
    return tag("g.stay", parts)


def _rules(report: _Record, x: Axis) -> Iterator[Markup]:
    for mark in report["marks"]:
        if mark["kind"] in _RULED:
            yield charts.rule(mark["kind"], x.percent(mark["at_s"]))


def words(report: _Record) -> tuple[str, str]:
    """What the run has in place of a worker, and of a step."""
    return ("node", "round") if report["federated"] else ("worker", "step")


def _describe(mark: _Record, report: _Record) -> str:
    member, period = words(report)
    step = f"{period} {mark.get('step', 0):,}"
    worker = f"worker {mark.get('worker', 0)}"
    if pid := mark.get("pid"):
        worker += f" (pid {pid})"
    match mark["kind"]:
        case "start":
            text = f"launch {mark['launch']} started with {counted(mark.get('workers', 0), member)}"
        case "join":
            text = f"{worker} joined"
        case "leave" | "loss":
            return f"{worker} {mark.get('message') or 'left'} [{mark.get('cause', '')}]"
        case "checkpoint":
            text = f"checkpoint at {step}"
        case "resume":
            text = f"resumed at {step}"
        case "rollback":
            text = f"rolled back from step {mark.get('from_step', 0):,} to {step}"
        case "takeover":
            text = f"host {mark.get('host', '?')} took over as coordinator"
        case kind:
            text = _ENDS.get(kind) or kind
    return f"{text}: {mark['message']}" if mark.get("message") else text


def _sampled(shown: int, total: int, things: str) -> Markup | None:
    text = f"An even sample of {shown:,} of the {total:,} {things}. events.jsonl has them all."
    return tag("p.note", text) if shown < total else None
