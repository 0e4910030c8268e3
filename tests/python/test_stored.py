"""What each release has stored still opens, and what a later one has stored is refused."""

import json
import re
import shutil
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
from opacus.accountants import RDPAccountant
from safetensors.torch import load_file

import ripstop
from federation import Home
from harness import TIME_LIMIT_S, ripstop_command

STORED = Path(__file__).parents[1] / "stored"
RELEASES = sorted(path.name for path in STORED.glob("[0-9]*"))


def copy_of(release, name, tmp_path):
    folder = shutil.copytree(STORED / release / name, tmp_path / name)
    for path in folder.glob("nodes/*/*.json"):
        path.write_text(path.read_text().replace("/sample", str(tmp_path)))
    return folder


@pytest.mark.parametrize("kind", ["trainer", "stream", "stages"])
@pytest.mark.parametrize("release", RELEASES)
def test_a_stopped_job_goes_on_as_if_it_had_not_been(start, run_once, tmp_path, release, kind):
    folder = copy_of(release, kind, tmp_path)
    status = json.loads(ripstop_command("status", folder, "--json").stdout)
    assert (status["state"], status["checkpoint_step"]) == ("stopped", 7)
    run = start(STORED / "job.py", workers=2, arguments=[kind], directory=folder).finish()
    assert [event["step"] for event in run.events("resume")] == [7]
    assert run.steps() == list(range(15))
    like = "stream" if kind == "stream" else "stages-in-one"
    whole = run_once(f"stored-{like}", STORED / "job.py", workers=1, arguments=[like])
    torch.testing.assert_close(run.weights(), whole.weights())  # Another machine wrote the sample.
    if kind == "trainer":
        assert (folder / "monitored").read_text() == "15"
    assert ripstop_command("report", folder).returncode == 0


@pytest.mark.parametrize("release", RELEASES)
def test_a_stopped_libtorch_program_goes_on(start, tmp_path, release):
    program = STORED.parents[1] / "build/libtorch/cases"
    run = start(program, workers=2, directory=copy_of(release, "libtorch", tmp_path)).finish()
    assert [event["step"] for event in run.events("resume")] == [6]
    assert load_file(run.dir / "sgd.safetensors")["tally"][0] == 12


@pytest.mark.parametrize("release", RELEASES)
def test_a_federation_keeps_its_members_rules_accounts_and_rounds(tmp_path, release):
    with closing(Home(copy_of(release, "home", tmp_path))) as home:
        home.start_hub()
        membership = home.path / "nodes/a/membership.json"
        membership.write_text(re.sub(r"(?<=127.0.0.1:)\d+", str(home.port), membership.read_text()))
        assert re.search(
            r"a +node +member.*guest +researcher", home.run("hub", "members").stdout, re.S
        )
        assert re.search(r"--budget +50\n", home.run("node", "--name=a", "policy").stdout)
        assert home.run("node", "--name=a", "audit").stdout.count(" done ") == 2
        invitation = (home.path / "invitation.txt").read_text()
        assert "is for a researcher" in home.run("node", "join", invitation, code=1).stderr
        home.start_node("a")
        done = home.run(STORED / "researcher.py", program=[sys.executable, "-m", "ripstop.compat"])
    accountant, spent = RDPAccountant(), []
    for _ in range(3):  # The sample's other experiment has spent the second.
        accountant.step(noise_multiplier=4, sample_rate=1)
        spent.append(accountant.get_epsilon(1e-5))
    assert [*map(float, done.stdout.split()[1:])] == pytest.approx(spent[::2])


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("trainer/events.jsonl", "status ."),
        ("trainer/events.jsonl", "report ."),
        ("trainer/events.jsonl", f"run --dir . {STORED}/job.py trainer"),
        ("trainer/checkpoints/*.json", f"run --dir . {STORED}/job.py trainer"),
        ("trainer/monitors/0.state", f"run --dir . {STORED}/job.py trainer"),
        ("home/hub/members.json", "hub members"),
        ("home/nodes/a/data.json", "node --name=a list"),
        ("home/nodes/a/plans.json", "node --name=a plans"),
        ("home/nodes/a/policy.json", "node --name=a policy"),
        ("home/nodes/a/privacy.json", "node --name=a policy"),
        ("home/nodes/a/audit.jsonl", "node --name=a audit"),
    ],
    ids=lambda text: Path(text.split()[0]).name,
)
def test_a_newer_version_is_refused_and_left_alone(tmp_path, file, command):
    home = Home(copy_of(RELEASES[-1], file.split("/")[0], tmp_path))
    (path,) = tmp_path.glob(file)
    path.write_text(newer := re.sub(r'"version": \d+', '"version": 99', path.read_text()))
    home.spawn("command", *command.split())
    assert home.processes["command"].wait(TIME_LIMIT_S) == 1
    assert "99, and this release reads up to 1. Upgrade Ripstop" in home.log("command")
    assert path.read_text() == newer


def test_a_newer_experiment_or_invitation_is_refused(tmp_path):
    home = Home(copy_of(RELEASES[-1], "home", tmp_path))
    newer = (home.path / "invitation.txt").read_text().replace("ripstop1:", "ripstop2:")
    assert "Upgrade Ripstop" in home.run("researcher", "join", newer, code=1).stderr
    path = home.path / "experiment/rounds/000000.json"
    path.write_text(path.read_text().replace('"version": 1', '"version": 99'))
    with home.in_use(), pytest.raises(ripstop.StorageError, match=r"version 99.*Upgrade Ripstop"):
        ripstop.federated.Experiment(STORED / "plan.py", tags="table", dir=path.parents[1])
