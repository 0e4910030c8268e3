"""The page as a whole, with its summary and its curves."""

from collections.abc import Iterator
from importlib.resources import files
from typing import Any

from ripstop.progress import counted
from ripstop.report import charts, timeline
from ripstop.report.axes import duration, number, step_axis, value_axis
from ripstop.report.charts import Bucket, Curve
from ripstop.report.markup import Content, Markup, tag

_Record = dict[str, Any]

_PHASES = ("training", "validation")
_MAIN_METRICS = ("loss", "accuracy")


def page(name: str, report: _Record) -> str:
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{name} · Ripstop"),
        tag("style", Markup(files(__package__).joinpath("style.css").read_text("utf-8"))),
    )
    body = tag("body", _header(name, report), _sections(report))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _header(name: str, report: _Record) -> Markup:
    if report["first_time"] is None:
        period = "No events have been logged."
    else:
        period = f"{timeline.date(report['first_time'])} to {timeline.date(report['last_time'])}"
    remarks = []
    if report["damaged_lines"]:
        remarks.append(f"Skipped {counted(report['damaged_lines'], 'damaged line')} of the log.")
    if report["cut_off"] and report["state"] != "running":
        remarks.append("The log's last line is cut off, and was skipped.")
    if report["curves_left_out"]:
        remarks.append("Some Jobs or metrics did not fit this page. events.jsonl has them all.")
    return tag(
        "header",
        tag("h1", name),
        tag(f"span.state.{report['state']}", report["state"]),
        tag("p.note", period),
        report["message"] and tag("pre.remark", report["message"]),
        (tag("p.remark", remark) for remark in remarks),
    )


def _sections(report: _Record) -> Iterator[Content]:
    if report["first_time"] is None:
        return
    facts = (tag("div", tag("dt", name), tag("dd", value)) for name, value in _facts(report))
    yield tag("dl", facts)
    member, unit = timeline.words(report)
    for index, job in enumerate(report["jobs"], 1):
        title = f"Job {index}: {job['steps']:,} steps" if len(report["jobs"]) > 1 else "Metrics"
        others = sorted({name for phase in _PHASES for name in job[phase]} - {*_MAIN_METRICS})
        figures = (_metric_figure(name, job, unit) for name in (*_MAIN_METRICS, *others))
        yield tag("section.job", tag("h2", title), figures)
    stays = None if report["federated"] else timeline.workers_figure(report)
    title = f"{member.title()}s, by running time"
    yield tag("section", tag("h2", title), stays, timeline.period_figures(report))
    yield tag("section", tag("h2", "Events"), timeline.event_list(report))


def _facts(report: _Record) -> Iterator[tuple[str, str]]:
    yield f"{timeline.words(report)[1].title()}s", f"{report['steps']:,}"
    for job in report["jobs"] if len(report["jobs"]) == 1 else ():
        for name in _MAIN_METRICS:
            for phase in _PHASES:
                if name in job[phase]:
                    yield f"{phase.title()} {name}", number(job[phase][name]["last"])
    yield "Running time", duration(report["running_s"])
    if report["samples_per_s"] is not None:
        yield "Samples/s", number(report["samples_per_s"])
    counts = {"Workers lost": "loss", "Rollbacks": "rollback", "Checkpoints": "checkpoint"}
    for name, kind in () if report["federated"] else counts.items():
        yield name, f"{report['counts'].get(kind, 0):,}"


def _metric_figure(name: str, job: _Record, unit: str) -> Markup | None:
    recorded = {phase: job[phase][name] for phase in _PHASES if name in job[phase]}
    if not recorded:
        return None
    curves: dict[str, Curve] = {
        phase: [None if None in bucket else Bucket(*bucket) for bucket in curve["buckets"]]
        for phase, curve in recorded.items()
    }
    buckets = [bucket for curve in curves.values() for bucket in curve if bucket]
    low = min((bucket.low for bucket in buckets), default=0)
    high = max((bucket.high for bucket in buckets), default=0)
    x = step_axis(max(job["steps"], *(curve["buckets"][-1][1] for curve in recorded.values())))
    y = value_axis(low, high, may_warp=name != "accuracy")
    notes = [f"By {unit}s done" + (", on a logarithmic scale." if y.logarithmic else ".")]
    if any(bucket.low < bucket.high for bucket in buckets):
        notes.append("The band spans the lowest and highest values.")
    if not_finite := sum(curve["not_finite"] for curve in recorded.values()):
        notes.append(f"Not finite, and so not drawn: {counted(not_finite, 'value')}.")
    legend = (
        tag("span", tag(f"b.{phase}", "●"), f" {phase} {number(curve['last'])}")
        for phase, curve in recorded.items()
    )
    content = (
        charts.grid(y),
        (charts.line(phase, curve, x, y) for phase, curve in curves.items()),
        charts.readouts(curves, x, lambda step: f"{unit} {step:,.0f}"),
    )
    return tag(
        "figure",
        tag("figcaption", tag("h3", name), legend),
        charts.frame(x, content, height=220, label=f"{name} by {unit}"),
        tag("p.note", " ".join(notes)),
    )
