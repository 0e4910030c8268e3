"""Secure aggregation between a real hub and ten real nodes, with a tap on each link."""

import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import count

import numpy as np
import pytest
import torch
from federated_plans import Small
from scipy.stats import chisquare

import ripstop
from federation import ROWS, Home, wait_until
from harness import SCRIPTS, assert_same_bits
from ripstop import federated
from ripstop.federated import _core
from tap import Tap

pytestmark = pytest.mark.xdist_group("secure aggregation")

PLAN = SCRIPTS / "federated_plans.py"


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with ExitStack() as stack:
        home = stack.enter_context(closing(Home(tmp_path_factory.mktemp("secure"))))
        home.start_hub()
        home.taps = {node: stack.enter_context(closing(Tap(home, node))) for node in ROWS}
        for node, tap in home.taps.items():
            home.run(
                "node",
                f"--name={node}",
                "join",
                home.invite("node", node, "--address", tap.address),
            )
            home.run("node", f"--name={node}", "approve", "--file", PLAN, "--yes")
            home.add_table(node)
        for node in ROWS:
            home.start_node(node)
        yield home


def all_come_back(home):
    for tap in home.taps.values():
        tap.open, tap.meddle = True, lambda head, upward: None
    wait_until(lambda: len(federated.Hub().search()) == len(ROWS))


@pytest.fixture
def home(running):
    with running.in_use():
        for tap in running.taps.values():
            tap.received.clear()
        yield running
        all_come_back(running)
        for node in ROWS:
            (running.path / "nodes" / node / "policy.json").unlink(missing_ok=True)


@pytest.fixture
def experiment(home, tmp_path):
    numbers = count()

    def experiment(nodes=ROWS, **options):
        options = {"training": federated.Training(batch_size=4), "secagg": True} | options
        folder = tmp_path / str(next(numbers))
        return federated.Experiment(
            f"{PLAN}:Small", tags="table", nodes=[*nodes], dir=folder, **options
        )

    return experiment


def weights_after(trial, rounds=1):
    trial.run(rounds)
    return trial.model.state_dict()


def assert_close(secure, plain):
    torch.testing.assert_close(secure, plain, rtol=0, atol=1e-6)


def cut_off(home, nodes, phase):
    for tap in (home.taps[node] for node in nodes):

        def cut(head, upward, tap=tap):
            if upward and head.get("phase") == phase:
                tap.open = False
                raise ConnectionError

        tap.meddle = cut


def revealed(home):
    """Each attempt, owner and kind of which the hub has received a share."""
    heads = [head for tap in home.taps.values() for head, _ in tap.received]
    return {
        (head["attempt"], owner, kind)
        for head in heads
        if head.get("phase") == "reveal"
        for kind, shares in head.get("content", {}).items()
        for owner in shares
    }


@pytest.mark.parametrize("phase", ["keys", "shares", "masked", "confirm", "reveal"])
def test_with_three_of_ten_nodes_lost_the_result_is_fedavg_over_those_counted(
    home, experiment, phase
):
    trial = experiment(hub=federated.Hub(patience_s=0.2))
    cut_off(home, "beh", phase)
    (result,) = trial.run(1)
    assert [node for node, tap in home.taps.items() if not tap.open] == list("beh")
    counted = [node for node, reply in result.replies.items() if not reply.error]
    assert counted == (list(ROWS) if phase in ("confirm", "reveal") else list("acdfgij"))
    kinds = {owner: kind for _, owner, kind in revealed(home)}
    assert len(kinds) == len(revealed(home))  # None has both.
    lost = dict.fromkeys("beh", "keys") if phase == "masked" else {}
    assert kinds == dict.fromkeys(counted, "seeds") | lost

    all_come_back(home)
    assert_close(trial.model.state_dict(), weights_after(experiment(counted, secagg=False)))


def test_uploads_are_uniform_and_never_alike_and_plain_ones_are_neither(home, experiment):
    def two_uploads(secagg):
        home.taps["a"].received.clear()
        for _ in range(2):
            experiment("abc", secagg=secagg, args={"width": 4096}).run(1)
        return [np.frombuffer(files, np.uint8) for _, files in home.taps["a"].received if files]

    def is_uniform(upload):
        places = upload[-(len(upload) // 8 * 8) :].reshape(-1, 8).T
        return min(chisquare(np.bincount(p, minlength=256)).pvalue for p in places) > 1e-12

    (plain, plain_again), (masked, masked_again) = two_uploads(False), two_uploads(True)
    assert not is_uniform(plain) and not is_uniform(plain ^ plain_again)
    assert is_uniform(masked) and is_uniform(masked ^ masked_again)


def test_too_few_survivors_and_a_forged_key_unmask_nothing_and_keep_the_model(home, experiment):
    trial = experiment("abcd", hub=federated.Hub(patience_s=0.2))
    before = {name: tensor.clone() for name, tensor in trial.model.state_dict().items()}
    cut_off(home, "ab", "masked")
    with pytest.raises(federated.RoundFailed, match=r"too few nodes are left.*needs 3, and has 2"):
        trial.run(1)
    all_come_back(home)

    def forge(head, upward):
        if not upward and head.get("phase") == "shares":
            head["content"]["b"]["masking_key"] = head["content"]["c"]["sealing_key"]

    home.taps["a"].meddle = forge
    with pytest.raises(federated.RoundFailed, match="node a: the key message of b is forged"):
        trial.run(1)
    assert "is forged" in home.audit("a")[-1]["message"]
    assert not revealed(home) and not trial.history
    assert_same_bits(trial.model.state_dict(), before)


@pytest.mark.parametrize("victim", ["b", "hub"])
def test_a_restart_within_the_protocol_brings_new_masks_and_the_same_bits(home, experiment, victim):
    options = {"nodes": "abc", "aggregator": federated.FedAdam()}
    undisturbed = weights_after(experiment(**options), 2)
    assert_close(undisturbed, weights_after(experiment(secagg=False, **options), 2))
    reached, restarted = threading.Event(), threading.Event()

    def hold(head, upward):
        if upward and head.get("phase") == "confirm":
            reached.set()
            restarted.wait()

    home.taps["b"].meddle, trial = hold, experiment(**options)
    home.taps["a"].received.clear()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(weights_after, trial, 2)
        reached.wait()
        home.kill(victim)
        restarted.set()
        home.start_hub() if victim == "hub" else home.start_node("b")
        assert_same_bits(running.result(), undisturbed)
    uploads = [bytes(files) for _, files in home.taps["a"].received if files]
    assert len(set(uploads)) == len(uploads) == 3


def test_a_value_that_cannot_be_encoded_is_an_error_at_the_node(home, experiment):
    for fault, words in (("huge", "changes ballast by too much"), ("nan", "has NaN in 0.bias")):
        with pytest.raises(federated.RoundFailed, match=f"node b: its update was .* it {words}"):
            experiment("abc", args={"faults": {"b": fault}}).run(1)


def test_the_owner_requires_secagg_a_group_and_its_peers(home, experiment):
    keys = {node: _core.node_key(home.path, node) for node in "abcd"}
    rules = ["--require-secagg", "--min-group=4", f"--peers={keys['b']},{keys['c']} {keys['d']}"]
    assert keys["a"] in home.run("node", "--name=a", "policy", *rules).stdout
    for nodes, secagg, words in (
        ("abcd", False, "its owner requires secure aggregation"),
        ("abc", True, "its owner requires a secure sum of at least 4 nodes, and this one has 3"),
        ("abce", True, "the key of e is not among the peers"),
    ):
        with pytest.raises(federated.RoundFailed, match=f"node a: {words}"):
            experiment(nodes, secagg=secagg).run(1)
    assert not any(files for _, files in home.taps["a"].received)
    assert len(experiment("abcd").run(1)) == 1


def test_a_node_refuses_a_secure_sum_whose_task_has_more_than_the_model(home, experiment):
    def call_it_secure(head, upward):
        if not upward and head["type"] == "task":
            head["secure_nodes"] = 3

    trial = experiment("abc", secagg=False, aggregator=federated.Scaffold())
    trial.run(1)  # From now on each node is sent controls of its own.
    home.taps["a"].received.clear()
    home.taps["a"].meddle = call_it_secure
    with pytest.raises(federated.RoundFailed, match=r"node a: .*has more than the model"):
        trial.run(2)
    assert not any(files for _, files in home.taps["a"].received)


def test_without_statistics_a_node_tells_neither_its_loss_nor_its_samples(home, experiment):
    options = {"batch_size": 4, "log_every": 1}
    plain = weights_after(experiment("abc", secagg=False))
    home.run("node", "--name=a", "policy", "--no-statistics")
    assert federated.Hub().search()["a"][0]["shape"] == []
    with pytest.raises(federated.RoundFailed, match="node a: it withholds its number of samples"):
        experiment("abc", secagg=False).run(1)

    for statistics, silent in ((True, "a"), (False, "abc")):
        trial = experiment("abc", training=federated.Training(statistics=statistics, **options))
        for tap in home.taps.values():
            tap.received.clear()
        assert_close(weights_after(trial), plain)
        for node in "abc":
            said = json.dumps([head for head, _ in home.taps[node].received])
            told = [word in said for word in ('"loss"', '"samples"', '"steps"', '"progress"')]
            assert told == [node not in silent] * 4
        assert math.isnan(trial.history[0].loss) != statistics


class Own(federated.Aggregator):
    def aggregate(self, model, updates):
        return model


@pytest.mark.parametrize("aggregator", [federated.Median(), federated.Scaffold(), Own()])
def test_an_aggregator_that_needs_single_updates_is_refused(aggregator):
    with pytest.raises(ripstop.UsageError, match="needs each node's update, and secagg shows"):
        federated.Experiment(Small, tags="table", secagg=True, aggregator=aggregator)
