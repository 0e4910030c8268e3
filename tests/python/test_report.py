"""`ripstop report`, as headless Chromium shows it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from harness import Fault, muster, ripstop_command

CHROMIUM = Path("/usr/bin/chromium")  # Or else Playwright's own; see scripts/setup.sh.


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM if CHROMIUM.exists() else None)


@pytest.fixture
def view(browser):
    """Opens a folder's report, which must load nothing else and cause no complaint."""
    page = browser.new_page()
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))

    def view(directory):
        result = ripstop_command("report", directory)
        assert (result.returncode, result.stderr) == (0, "")
        requests.clear()
        page.goto((directory / "report.html").as_uri())
        assert (len(requests), complaints) == (1, [])
        return page

    yield view
    page.close()


def write_log(directory, events):
    directory.mkdir(exist_ok=True)
    lines = (json.dumps({"time": 1e9 + n, **event}) + "\n" for n, event in enumerate(events))
    (directory / "events.jsonl").write_text("".join(lines))
    return directory


def steps(losses, **fields):
    common = {"event": "step", "samples": 16, "workers": 2, "call": 0, "end_step": None} | fields
    return [{**common, "step": step, "loss": loss} for step, loss in enumerate(losses)]


def facts(page):
    names, values = (page.locator(name).all_inner_texts() for name in ("dt", "dd"))
    return dict(zip(names, values, strict=True))


def heights(page, title, kind):
    """Of a curve's points in the chart with that title."""
    path = page.locator(f"figure:has(h3:text-is('{title}')) .{kind} .mean").get_attribute("d")
    return [100 - float(y) for y in re.findall(r",([\d.]+)", path)]


def test_a_real_run_is_reported_live_and_after_deaths_a_rollback_and_a_resume(start, view):
    hold = Fault("hold", "update", 30)
    faults = [Fault("kill", "backward", 5, who=2), muster(8), Fault("kill_all", "update", 22), hold]
    run = start(workers=2, faults=faults, epochs=3)
    with run.held_at(hold):
        page = view(run.dir)
        assert page.inner_text(".state") == "running"
        assert facts(page)["Steps"] == "31"
    run.finish()
    start(workers=1, directory=run.dir).finish()

    page = view(run.dir)
    losses = list({event["step"]: event["loss"] for event in run.events("step")}.values())
    assert page.inner_text(".state") == "finished"
    expected = {
        "Steps": "52",
        "Training loss": f"{losses[-1]:.4g}",
        "Validation loss": f"{run.events('eval')[-1]['metrics']['loss']:.4g}",
        "Workers lost": "3",
        "Rollbacks": "1",
    }
    assert expected.items() <= facts(page).items()
    drawn = heights(page, "loss", "training")
    scale = (max(drawn) - min(drawn)) / (max(losses) - min(losses))
    assert drawn == pytest.approx(
        [min(drawn) + scale * (v - min(losses)) for v in losses], abs=0.02
    )
    assert len(heights(page, "loss", "validation")) == 4
    throughput = page.locator("figure:has(h3:text-is('Throughput')) .mean")
    assert throughput.get_attribute("d").count("M") == 2, "a line for each launch"

    timeline = page.locator("#timeline svg")
    assert timeline.locator(".stay").count() == len(run.events("join"))
    assert timeline.locator(".mark.loss").count() == 3
    for kind in ("checkpoint", "rollback", "resume"):
        assert timeline.locator(f".mark.{kind}").count() == len(run.events(kind)) > 0
    death = run.events("leave")[0]
    assert f"died: {death['message']}" in timeline.text_content()
    assert f"worker 2 (pid {death['pid']}) {death['message']} [died]" in page.inner_text("#events")


def test_each_job_has_a_chart_for_each_metric(tmp_path, view):
    events = steps([3, 2, None, 1], metrics={"accuracy": 0.5})
    for metrics in ({"loss": 1.5, "accuracy": 0.25}, {"f1": 0.75}):
        events.append({"event": "eval", "step": 4, "call": 0, "metrics": metrics})
    page = view(write_log(tmp_path, events + steps([9, 8], call=1, job=1)))
    first, second = page.locator(".job").all()
    assert first.locator("h3").all_inner_texts() == ["loss", "accuracy", "f1"]
    assert second.locator("h3").all_inner_texts() == ["loss"]
    assert first.locator(".training .mean").first.get_attribute("d").count("M") == 2
    for text in ("training 0.5", "validation 0.25", "validation 0.75", "not drawn: 1 value"):
        assert text in first.inner_text()
    assert "training 8" in second.inner_text()


def test_a_long_run_gives_a_small_page_that_shows_its_one_spike(tmp_path, view):
    events = steps([5000 if step == 31_415 else 1 for step in range(50_000)])
    for number in range(3000):
        events += [{"event": name, "worker": number} for name in ("join", "checkpoint")]
    page = view(write_log(tmp_path, events))
    assert (tmp_path / "report.html").stat().st_size < 1e6
    assert facts(page)["Checkpoints"] == "3,000"
    assert "of the 3,000 workers" in page.inner_text("#timeline")
    chart, band = (page.locator(f".job {part}").bounding_box() for part in (".plot", ".band"))
    assert band["height"] > 0.7 * chart["height"]
    assert "(1 to 5,000)" in page.text_content(".job")


@pytest.mark.parametrize(
    "losses", [[0], [None], [-2, -2], [1e308, -1e308], [1e-320, 2e-320], [1e-200, 1e308]]
)
def test_any_values_lie_within_their_chart(tmp_path, view, losses):
    drawn = heights(view(write_log(tmp_path, steps(losses))), "loss", "training")
    assert len(drawn) == sum(loss is not None for loss in losses)
    assert all(0 <= height <= 100 for height in drawn)


def test_names_and_messages_stay_text(tmp_path, view):
    markup = "</script></title></svg><img src=x onerror=alert(1)>\"'&amp;"
    text, shown = markup + "\x1b[2J\x00\u202e", markup + r"\x1b[2J\x00\u202e"
    fault = dict.fromkeys(("cause", "message", "traceback"), text)
    events = [*steps([1], metrics={text: 1}), {"event": "leave", "worker": 1, **fault}]
    events += [{"event": name, "message": text} for name in ("warning", "fail")]
    directory = write_log(tmp_path / "<img src=x>", events)
    with open(directory / "events.jsonl", "ab") as log:
        log.write(b'{"time": 1000000009, "event": "warning", "message": "caf\xe9 is full"}\n')
    page = view(directory)
    assert page.locator("img, script").count() == 0
    assert page.inner_text("h1") == directory.name
    assert page.locator(".job h3").last.inner_text() == page.inner_text("pre.remark") == shown
    assert page.text_content("#events").count(shown) == 5
    assert page.text_content("#timeline").count(shown) == 2
    assert "caf\ufffd is full" in page.inner_text("#events")


def test_a_folder_name_need_not_be_utf8(tmp_path, view):
    directory = write_log(tmp_path / os.fsdecode(b"caf\xe9"), steps([1]))
    assert view(directory).inner_text("h1") == r"caf\udce9"


def test_the_page_fits_a_phone_and_follows_the_colour_scheme(finished_dir, view):
    page = view(finished_dir)
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 380
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (int(re.findall(r"\d+", colour)[0]) < 128) == (scheme == "dark")


def test_damage_is_skipped_and_named(finished_dir, view):
    log = finished_dir / "events.jsonl"
    first, *lines = log.read_text().splitlines()
    unknown = json.dumps({"time": json.loads(first)["time"], "event": "sunrise"})
    log.write_text("\n".join([first, "rubbish", unknown, *lines])[:-5])
    page = view(finished_dir)
    assert (page.inner_text(".state"), facts(page)["Steps"]) == ("interrupted", "52")
    assert re.search("(?s)1 damaged line.*cut off", page.inner_text("header"))


def test_a_log_may_be_empty_or_have_only_a_start(tmp_path, view):
    assert "No events" in view(write_log(tmp_path, [])).inner_text("body")
    assert facts(view(write_log(tmp_path, [{"event": "start"}])))["Steps"] == "0"


def test_the_page_goes_where_it_is_asked_to_and_needs_no_torch(tmp_path):
    directory, page = write_log(tmp_path / "run", steps([1])), tmp_path / "page.html"
    command = [sys.executable, "-X", "importtime", "-m", "ripstop", "report", directory, "-o", page]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout == f"{page}\n"
    assert not re.search(r"\b(torch|numpy)\b", result.stderr)
    assert {path.name for path in tmp_path.rglob("*")} == {"run", "events.jsonl", "page.html"}


def test_a_wrong_place_is_named_in_the_error(tmp_path):
    directory = write_log(tmp_path / "run", steps([1]))
    log = (directory / "events.jsonl").read_text()
    outputs = (tmp_path / "missing/page.html", tmp_path, directory / "events.jsonl")
    for arguments in [[tmp_path], [tmp_path / "missing"], *([directory, "-o", o] for o in outputs)]:
        result = ripstop_command("report", *arguments)
        assert (result.returncode, result.stdout) == (1, "")
        assert result.stderr.startswith("ripstop: ")
        assert str(arguments[-1]) in result.stderr
    assert (directory / "events.jsonl").read_text() == log
