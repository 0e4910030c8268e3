"""Hubs, nodes and researchers of different users, and what happens when they are lost."""

import os
import signal
import socket
import ssl
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from federated_plans import Line, Small
from safetensors.torch import load_file

import ripstop
from federation import Home, Relay, wait_until
from harness import SCRIPTS, assert_same_bits
from ripstop import federated

TRAINING = federated.Training(batch_size=4)


@pytest.fixture
def closer():
    with ExitStack() as stack:
        yield lambda thing: stack.enter_context(closing(thing))


@pytest.fixture
def hub(tmp_path, closer):
    home = closer(Home(tmp_path / "hub"))
    home.start_hub()
    with home.in_use():
        yield home


@pytest.fixture
def clinic(tmp_path, closer):
    return closer(Home(tmp_path / "clinic"))


def test_a_foreign_plan_runs_only_once_the_owner_has_viewed_and_approved_it(hub, clinic, tmp_path):
    clinic.run("node", "--name=a", "join", hub.invite("node", "a"))
    clinic.add_table("a")
    clinic.start_node("a", hub=hub)
    (file := tmp_path / "plan.py").write_text(
        "import pathlib, torch, ripstop.federated  # \x1b[2K\u202e\n"
        "class Mine(ripstop.federated.Plan):\n"
        "    def build_model(self): return torch.nn.Linear(3, 2)\n"
        "if pathlib.Path.cwd().name == 'clinic': pathlib.Path('ran').touch()\n"
    )
    trial = federated.Experiment(file, tags="table", dir=tmp_path / "run")
    with pytest.raises(federated.RoundFailed, match="node a: the plan is not approved") as refusal:
        trial.run(1)
    plan = str(refusal.value).rstrip("`").split()[-1]
    assert f"{plan}  pending  researcher" in clinic.run("node", "--name=a", "plans").stdout
    unseen = clinic.run("node", "--name=a", "approve", plan, "--yes", code=1)
    assert "has not been viewed" in unseen.stderr
    declined = clinic.run("node", "--name=a", "approve", plan, input="no\n", code=1)
    assert "# \\x1b[2K\\u202e\nclass Mine" in declined.stdout
    assert not (clinic.path / "ran").exists()

    clinic.run("node", "--name=a", "approve", plan, input="yes\n")
    assert federated.Hub().submit(file) == {"a": "approved"}
    trial.run(1)
    assert (clinic.path / "ran").exists()

    file.write_text(file.read_text() + " ")
    with pytest.raises(federated.RoundFailed, match="not approved"):
        federated.Experiment(file, tags="table", dir=tmp_path / "changed").run(1)
    clinic.run("node", "--name=a", "reject", plan)
    with pytest.raises(federated.RoundFailed, match="its owner has rejected the plan"):
        trial.run(2)
    events = [entry["event"] for entry in clinic.audit("a")]
    assert events == ["add", "refuse", "approve", "run", "done", "refuse", "reject", "refuse"]

    hub.run("hub", "revoke", "a")
    assert clinic.processes["a"].wait(60) == 1
    assert "the key of a has been revoked" in clinic.log("a")


def test_the_users_own_node_does_not_trust_an_invited_researcher(hub, clinic):
    hub.add_table("a")
    hub.start_node("a")
    clinic.run("researcher", "join", hub.invite("researcher", "guest"))
    assert federated.Hub().submit(Line) == {"a": "approved"}
    with clinic.in_use():
        assert federated.Hub().submit(Small, "a small one") == {"a": "pending"}
        trial = federated.Experiment(Line, tags="table", dir=clinic.path / "run")
        with pytest.raises(federated.RoundFailed, match="not approved"):
            trial.run(1)
        hub.run("hub", "revoke", "guest")
        with pytest.raises(ripstop.RipstopError, match="the key of guest has been revoked"):
            trial.run(1)


def test_an_invitation_admits_one_key_to_one_hub_once(hub, clinic, tmp_path, closer):
    invitation = hub.invite("node", "a")
    assert "is for a node" in clinic.run("researcher", "join", invitation, code=1).stderr
    assert "no whole invitation" in clinic.run("node", "join", invitation[:-9], code=1).stderr
    mailed = f'"{invitation[:70]}\r\n> {invitation[70:]}"\r\n'
    assert "as the node a" in clinic.run("node", "join", "-", input=mailed).stderr
    second = clinic.run("node", "--name=other", "join", invitation, code=1)
    assert "this invitation has been used already" in second.stderr
    assert "already has a member called a" in hub.run("hub", "invite", "node", "a", code=1).stderr

    withdrawn = hub.invite("node", "b")
    hub.run("hub", "revoke", "b")
    assert "withdrawn" in clinic.run("node", "--name=b", "join", withdrawn, code=1).stderr
    elsewhere = Home(tmp_path / "other").invite("node", "c", f"--address=127.0.0.1:{hub.port}")
    impostor = clinic.run("node", "--name=c", "join", elsewhere, code=1)
    assert "its certificate is not the one that the invitation named" in impostor.stderr

    clinic.run("researcher", "join", hub.invite("researcher", "guest"))
    members = [line.split()[:3] for line in hub.run("hub", "members").stdout.splitlines()[1:]]
    assert members == [["a", "node", "member"], ["guest", "researcher", "member"]]
    (clinic.path / "researchers/researcher/identity.pem").unlink()
    with clinic.in_use(), pytest.raises(ripstop.RipstopError, match="does not know this key"):
        federated.Hub().search()


def test_the_hub_speaks_only_tls_13_and_only_to_keys(hub):
    federated.Hub().search()

    def greet(version, key):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        context.maximum_version = version
        if key:
            context.load_cert_chain(hub.path / "researchers/researcher/identity.pem")
        with context.wrap_socket(socket.create_connection(("127.0.0.1", hub.port), 60)) as tls:
            tls.sendall(
                b"GET /ripstop/federated/1 HTTP/1.1\r\nHost: hub\r\nUpgrade: websocket\r\n"
                b"Connection: upgrade\r\nSec-WebSocket-Version: 13\r\n"
                b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
            )
            return tls.recv(12)

    assert greet(ssl.TLSVersion.TLSv1_3, key=True) == b"HTTP/1.1 101"
    for version, key in ((ssl.TLSVersion.TLSv1_2, True), (ssl.TLSVersion.TLSv1_3, False)):
        with pytest.raises((ssl.SSLError, ConnectionError)):
            greet(version, key)


def test_an_upload_that_is_cut_behind_a_proxy_counts_once(hub, clinic, tmp_path, closer):
    proxy = closer(Relay(hub.port, proxy=True))
    clinic.variables["HTTPS_PROXY"] = f"http://me:p%40ss@{proxy.address}/"
    clinic.run("node", "--name=b", "join", hub.invite("node", "b", "--address=hub.invalid:443"))
    clinic.add_table("b")
    clinic.start_node("b", hub=hub)
    hub.add_table("a")
    hub.start_node("a")
    assert proxy.requests[0].startswith("CONNECT hub.invalid:443 HTTP/1.1\r\n")
    assert "Proxy-Authorization: Basic bWU6cEBzcw==\r\n" in proxy.requests[0]
    plan = f"{SCRIPTS / 'federated_plans.py'}:Small"
    clinic.run("node", "--name=b", "approve", "--file", SCRIPTS / "federated_plans.py", "--yes")

    options = {"tags": "table", "training": TRAINING, "args": {"ballast": 1 << 20}}
    plain = federated.Experiment(plan, dir=tmp_path / "plain", **options)
    plain.run(1)
    proxy.cut_after = 2 << 20
    disturbed = federated.Experiment(plan, dir=tmp_path / "cut", **options)
    disturbed.run(1)
    assert proxy.cuts == 1
    assert_same_bits(disturbed.model.state_dict(), plain.model.state_dict())
    assert [entry["event"] for entry in clinic.audit("b")].count("run") == 2
    wait_until(lambda: not os.listdir(clinic.path / "nodes/b/spool"))


# A shell starts background jobs, such as these tests, with SIGINT ignored.
INTERRUPTIBLE = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
RESEARCHER = """
import sys
from pathlib import Path
from federated_plans import Small
from ripstop import federated

def hold(last):
    if last.number == 2:
        Path("hold-a").touch()

options = {"training": federated.Training(batch_size=4), "aggregator": federated.FedAdam()}
trial = federated.Experiment(Small, tags="table", args={"gate": "."}, dir="run", **options)
trial.run(4, on_round=hold)
"""


def test_the_bits_are_the_same_after_the_researcher_the_hub_and_a_node_are_killed(hub, tmp_path):
    for node in "ab":
        hub.add_table(node)
        hub.start_node(node)
    options = {"tags": "table", "training": TRAINING, "aggregator": federated.FedAdam()}
    plain = federated.Experiment(Small, dir=tmp_path / "plain", **options)
    plain.run(4)
    (hub.path / "researcher.py").write_text(RESEARCHER)
    script = {"program": [sys.executable], "variables": {"PYTHONPATH": str(SCRIPTS)}}

    def next_held():
        held = hub.path / "held-a"
        pid = wait_until(lambda: held.exists() and held.read_text())
        held.unlink()
        return pid

    hub.spawn("researcher", "researcher.py", **script)
    next_held()
    hub.kill("researcher")
    researcher = hub.spawn("researcher", "researcher.py", **script)
    pid = next_held()
    hub.kill("a")
    hub.start_node("a")
    next_held()
    assert not os.path.exists(f"/proc/{pid}/cwd")  # It has gone with its node.
    hub.kill("hub")
    hub.wait_for("researcher", "lost the hub")
    hub.start_hub()
    (hub.path / "go-a").touch()
    assert researcher.wait(100) == 0, hub.log("researcher")

    assert "after round 2" in hub.log("researcher")
    assert_same_bits(load_file(hub.path / "run/final.safetensors"), plain.model.state_dict())
    rounds = [entry["round"] for entry in hub.audit("a") if entry["event"] == "run"]
    assert rounds[4:] == [1, 2, 3, 3, 3, 4]  # The hub's restart has cost no training.


def test_a_revoked_nodes_update_is_not_counted_though_it_is_offline(hub, tmp_path):
    for node in "ab":
        hub.add_table(node)
        hub.start_node(node)
    (tmp_path / "hold-a").touch()
    options = {"args": {"gate": str(tmp_path)}, "selection": federated.Selection(min_nodes=1)}
    trial = federated.Experiment(Small, tags="table", dir=tmp_path / "run", **options)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(trial.run, 1)
        hub.wait_for("b", "round 1: done")
        federated.Hub().search(nodes=["b"])  # Its answer comes behind its update.
        hub.kill("b")
        hub.wait_for("hub", "node b is offline")
        hub.run("hub", "revoke", "b")
        (tmp_path / "go-a").touch()
        assert running.result()[0].replies["b"].error == "it has been revoked"


def test_ctrl_c_ends_the_nodes_work_and_the_first_round_keeps_its_nodes(hub):
    for node in "ab":
        hub.add_table(node)
        hub.start_node(node)
    (hub.path / "hold-a").touch()
    (hub.path / "researcher.py").write_text(f"{INTERRUPTIBLE}{RESEARCHER}")
    script = {"program": [sys.executable], "variables": {"PYTHONPATH": str(SCRIPTS)}}
    researcher, held = hub.spawn("researcher", "researcher.py", **script), hub.path / "held-a"
    pid = wait_until(lambda: held.exists() and held.read_text())
    researcher.send_signal(signal.SIGINT)
    assert researcher.wait(100) == -signal.SIGINT
    hub.wait_for("a", "the round went on without it")
    wait_until(lambda: not os.path.exists(f"/proc/{pid}"))

    hub.kill("b")
    options = {"training": TRAINING, "aggregator": federated.FedAdam(), "args": {"gate": "."}}
    again = federated.Experiment(Small, tags="table", dir=hub.path / "run", **options)
    assert again.nodes == ["a", "b"]


def test_nothing_waits_for_ever_on_a_node_or_a_hub_that_stays_away(hub, tmp_path):
    hub.add_table("a")
    hub.start_node("a")
    (tmp_path / "hold-a").touch()
    options = {"args": {"gate": str(tmp_path)}, "hub": federated.Hub(patience_s=0.5)}
    trial = federated.Experiment(Small, tags="table", dir=tmp_path / "run", **options)
    for victim, words in (("a", "node a: it has been offline"), ("hub", "It has been away")):
        with ThreadPoolExecutor() as pool:
            running = pool.submit(trial.run, 1)
            wait_until((tmp_path / "held-a").exists)
            (tmp_path / "held-a").unlink()
            hub.kill(victim)
            with pytest.raises(ripstop.RipstopError, match=words):
                running.result()
        if victim == "a":
            hub.start_node("a")
