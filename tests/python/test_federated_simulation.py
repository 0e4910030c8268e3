"""Virtual nodes, the aggregators against the papers' formulas, and how a plan travels."""

import importlib
import textwrap

import pytest
import torch
from federated_plans import LEARNING_RATE, Line
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import ripstop
from federation import SIZES, table_of
from harness import assert_same_bits
from ripstop import federated
from ripstop.federated.code import Code

DATA = {node: TensorDataset(*table_of(node)) for node in SIZES}
STEPS = 3
WHOLE_BATCHES = federated.Training(steps=STEPS, batch_size=64)


def flat(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def descend(start, node, correction=lambda x: 0, momentum=0):
    """A node's steps, on a flat vector."""
    (inputs, labels), x, velocity = table_of(node), start, 0
    for _ in range(STEPS):
        loss = lambda x: cross_entropy(inputs.double() @ x[:6].view(2, 3).T + x[6:], labels)  # noqa: E731
        velocity = momentum * velocity + torch.func.grad(loss)(x) + correction(x)
        x = x - LEARNING_RATE * velocity
    return x


def weighted(models):
    return sum(SIZES[node] * x for node, x in models.items()) / sum(SIZES[node] for node in models)


def fedprox(x, rounds):
    for nodes in rounds:
        x = weighted({node: descend(x, node, lambda y, x=x: 0.5 * (y - x)) for node in nodes})
    return x


def scaffold(x, rounds, momentum=0):
    common, own = 0, dict.fromkeys(SIZES, 0)
    reach = LEARNING_RATE * sum(sum(momentum**i for i in range(k + 1)) for k in range(STEPS))
    for nodes in rounds:
        ends = {n: descend(x, n, lambda _, shift=common - own[n]: shift, momentum) for n in nodes}
        own |= {node: own[node] - common + (x - y) / reach for node, y in ends.items()}
        common = sum(own.values()) / len(own)
        x = x + 0.5 * (sum(ends.values()) / len(ends) - x)
    return x


def fedadam(x, rounds):
    first = second = 0
    for nodes in rounds:
        change = weighted({node: descend(x, node) for node in nodes}) - x
        first, second = 0.9 * first + 0.1 * change, 0.99 * second + 0.01 * change**2
        x = x + 0.01 * first / (second.sqrt() + 1e-3)
    return x


def median(x, rounds):
    for nodes in rounds:
        x = torch.stack([descend(x, node) for node in nodes]).quantile(0.5, dim=0)
    return x


@pytest.mark.parametrize("fraction", [1, 0.6])
@pytest.mark.parametrize(
    ("aggregator", "formula", "momentum"),
    [
        (federated.FedProx(0.5), fedprox, 0),
        (federated.Scaffold(lr=0.5), scaffold, 0),
        (federated.Scaffold(lr=0.5), lambda x, rounds: scaffold(x, rounds, 0.9), 0.9),
        (federated.FedAdam(), fedadam, 0),
        (federated.Median(), median, 0),
    ],
    ids=["fedprox", "scaffold", "scaffold with momentum", "fedadam", "median"],
)
def test_each_aggregator_follows_its_formula(tmp_path, aggregator, formula, momentum, fraction):
    options = {"aggregator": aggregator, "selection": federated.Selection(fraction=fraction)}
    options |= {"training": WHOLE_BATCHES, "args": {"momentum": momentum}, "workers": 1}
    trial = federated.simulate(Line, DATA, rounds=0, dir=tmp_path, **options)
    start = flat(trial.model)
    rounds = [list(round.replies) for round in trial.run(4)]
    torch.testing.assert_close(flat(trial.model), formula(start, rounds), rtol=0, atol=1e-12)


class PartlyFrozen(Line):
    def build_optimizer(self, model):
        model.bias.requires_grad_(False)
        return torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.5)


@pytest.mark.parametrize("aggregator", [federated.FedProx(0.5), federated.Scaffold()], ids=str)
def test_no_correction_moves_a_parameter_without_a_gradient(tmp_path, aggregator):
    options = {"aggregator": aggregator, "dir": tmp_path, "workers": 1}
    trial = federated.simulate(PartlyFrozen, DATA, rounds=0, **options)
    before = trial.model.bias.detach().clone()
    trial.run(2)
    torch.testing.assert_close(trial.model.bias.detach(), before, rtol=0, atol=1e-15)


class Census(federated.Plan):
    """Tells which labels a node has."""

    def build_model(self):
        return torch.nn.Sequential(torch.nn.Linear(1, 10), torch.nn.Dropout(0.1))

    def evaluate(self, model, batches):
        return {"labels": len({int(label) for _, labels in batches for label in labels})}


LABELLED = TensorDataset(torch.linspace(0, 1, 4000)[:, None], torch.arange(4000) % 10)


@pytest.mark.parametrize(
    ("split", "fewest", "most"),
    [(None, 9, 10), (federated.Dirichlet(0.3, min_samples=2), 3, 7), (federated.Shards(2), 1.5, 2)],
    ids=["iid", "dirichlet", "shards"],
)
def test_a_hundred_nodes_get_each_sample_once(tmp_path, split, fewest, most):
    training = federated.Training(held_out=1)
    options = {"split": split, "training": training, "dir": tmp_path, "workers": 1}
    replies = federated.simulate(Census, LABELLED, rounds=0, **options).evaluate().replies.values()
    assert (len(replies), sum(reply.samples for reply in replies)) == (100, 4000)
    assert fewest <= sum(reply.before["labels"] for reply in replies) / 100 <= most


def test_the_bits_depend_on_neither_the_workers_nor_a_resume(tmp_path):
    def simulate(dir, rounds, workers, nodes=100, **options):
        options |= {"dir": tmp_path / dir, "rounds": rounds, "workers": workers, "nodes": nodes}
        return federated.simulate(
            Census, LABELLED, selection=federated.Selection(fraction=0.1), **options
        )

    state, seen = torch.get_rng_state(), []
    alone = simulate(
        "alone", 3, 1, keep_models=True, on_round=lambda last, _: seen.append(last.number)
    )
    assert torch.equal(torch.get_rng_state(), state)
    simulate("shared", 1, 2)
    assert_same_bits(simulate("shared", 3, 3).model.state_dict(), alone.model.state_dict())
    assert seen == [1, 2, 3]
    kept = [len(list((tmp_path / dir).glob("rounds/*.safetensors"))) for dir in ("alone", "shared")]
    assert kept == [4, 1]
    with pytest.raises(ripstop.MismatchError, match="shares = 100 nodes"):
        simulate("shared", 4, 1, nodes=50)


def test_a_folder_of_a_later_release_is_refused(tmp_path):
    federated.simulate(Line, DATA, rounds=1, dir=tmp_path, workers=1)
    record = tmp_path / "rounds/000000.json"
    record.write_text(record.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(ripstop.StorageError, match="has version 2, and this release reads up to 1"):
        federated.simulate(Line, DATA, rounds=2, dir=tmp_path, workers=1)


class Spoiler(federated.Aggregator):
    def aggregate(self, model, updates):
        return {name: tensor * torch.nan for name, tensor in model.items()}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"data": LABELLED, "nodes": 5000}, "4000 samples cannot give 5000 nodes 1 each"),
        ({"data": LABELLED, "split": federated.Dirichlet(0.001)}, "Raise alpha"),
        ({"data": LABELLED, "split": federated.Shards(), "labels": [0.5] * 4000}, "Give labels"),
        ({"nodes": 3}, "dealt already"),
        ({"data": {"a b": LABELLED}}, "cannot be a name"),
        ({"selection": federated.Selection(deadline_s=1)}, "has no deadline"),
        ({"training": {"epochs": 1}}, "training must be a federated.Training"),
        ({"args": {"path": object()}}, "args"),
        ({"aggregator": Spoiler()}, "the result of Spoiler.aggregate has NaN in bias"),
        (
            {"data": LABELLED, "nodes": 12, "selection": federated.Selection(min_nodes=1)},
            r"(?s)node-01: Traceback.*shapes cannot.*and 2 more",
        ),
    ],
)
def test_bad_input_is_named(tmp_path, options, words):
    with pytest.raises(ripstop.RipstopError, match=words):
        federated.simulate(
            Line, **{"data": DATA, "rounds": 1, "dir": tmp_path, "workers": 1} | options
        )


def test_a_plan_takes_what_it_needs_from_its_file_and_nothing_else(tmp_path, monkeypatch):
    source = """
        import functools, os.path, pytest
        from torch import nn
        from ripstop.federated import Plan

        PASSWORD = "hunter2"
        WIDTH = len(os.path.join("a", "b"))
        LAYER = nn.Linear
        args = pytest

        @functools.cache
        def width():
            return WIDTH  # As it is now.

        class Base(Plan):
            def build_model(self, args=None):
                return args or LAYER(width(), 1)

        if True:
            class Mine(Base):
                pass
    """
    (tmp_path / "experiment_of_mine.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    code = Code.of(importlib.import_module("experiment_of_mine").Mine)
    assert code.build({}).build_model().in_features == 3
    assert "return WIDTH  # As it is now." in code.source
    assert not [word for word in ("hunter2", "pytest", "os.path") if word in code.source]

    for encoding, end in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")):
        (tmp_path / "plan.py").write_text(code.source, encoding, newline=end)
        assert Code.of(f"{tmp_path}/plan.py:Mine") == code
    with pytest.raises(ripstop.UsageError, match="source of Made cannot be found"):
        Code.of(type("Made", (federated.Plan,), {}))
