"""DP-SGD, clipped and noisy updates, and what a node's owner can demand."""

import json
import math
import shutil
from contextlib import closing
from itertools import count

import pytest
import torch
from federated_plans import LEARNING_RATE, Line, Small
from opacus.accountants import RDPAccountant
from scipy.stats import binomtest, kstest
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import TensorDataset

import ripstop
from federation import SIZES, Home, table_of
from ripstop import federated
from ripstop.federated import _core

pytestmark = [
    pytest.mark.xdist_group("differential privacy"),
    pytest.mark.filterwarnings("ignore:Optimal order"),
]


def private(kind="local", sigma=1.5, clip=1.0, **options):
    return federated.Training(dp_args={"type": kind, "sigma": sigma, "clip": clip}, **options)


def epsilon_of(*history, delta=1e-5):
    accountant = RDPAccountant()
    accountant.history = list(history)
    return pytest.approx(accountant.get_epsilon(delta), rel=1e-6)


def flat(model):
    return parameters_to_vector(model.parameters()).detach().clone()


@pytest.fixture
def simulated(tmp_path):
    numbers = count()

    def simulated(training, plan=Line, data=None, rounds=1):
        data = {"a": data or TensorDataset(*table_of("a"))}
        options = {"training": training, "dir": tmp_path / str(next(numbers)), "workers": 1}
        before = flat(federated.simulate(plan, data, rounds=0, **options).model)
        trial = federated.simulate(plan, data, rounds=rounds, **options)
        return flat(trial.model) - before, trial

    return simulated


class Wide(federated.Plan):
    """No sample moves it."""

    def build_model(self):
        model = nn.Sequential(nn.Linear(3, 5000))
        model.register_buffer("seen", torch.zeros(()))
        return model

    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), 1)

    def loss(self, model, batch):
        model.seen += batch[0].sum()
        return 0 * model(batch[0]).mean()


def test_dp_sgd_clips_each_samples_gradient(simulated):
    change, _ = simulated(private(sigma=1e-9, clip=0.5, batch_size=64))
    _, start = simulated(federated.Training(), rounds=0)
    gradients = []
    for x, y in zip(*table_of("a"), strict=True):
        loss = nn.functional.cross_entropy(start.model(x.double()), y)
        gradients.append(
            parameters_to_vector(torch.autograd.grad(loss, [*start.model.parameters()]))
        )
    assert {bool(gradient.norm() > 0.5) for gradient in gradients} == {True, False}
    clipped = torch.stack([g * min(1, 0.5 / g.norm()) for g in gradients])
    torch.testing.assert_close(change, -LEARNING_RATE * clipped.mean(0), rtol=1e-5, atol=1e-8)


def test_a_central_update_is_cut_to_the_clip_in_its_own_direction(simulated):
    plain, _ = simulated(federated.Training())
    for clip in (float(plain.norm()) / 3, 10):
        change, _ = simulated(private("central", 1e-9, clip))
        torch.testing.assert_close(change, plain * min(1, clip / plain.norm()), rtol=0, atol=1e-6)


@pytest.mark.parametrize(("kind", "deviation"), [("local", 6 * 40**0.5), ("central", 6)])
def test_the_noise_is_gaussian_and_no_seed_repeats_it(simulated, kind, deviation):
    """Of forty batches with one sample on average, a third are empty, and they get noise too."""
    training = private(kind, 2, 3, batch_size=1)
    (first, trial), (second, _) = simulated(training, Wide), simulated(training, Wide)
    for noise in (first, (first - second) / 2**0.5):
        assert kstest(noise / deviation, "norm").pvalue > 1e-12
        assert float(noise.std()) == pytest.approx(deviation, rel=0.04)
    assert trial.model.seen == 0


class Overflowing(Line):
    def loss(self, model, batch):
        return model(batch[0].double() * math.inf).sin().nan_to_num().mean()


@pytest.mark.parametrize("kind", ["local", "central"])
def test_an_overflow_shows_neither_as_an_error_nor_in_the_update(simulated, kind):
    change, _ = simulated(private(kind), Overflowing)
    assert change.isfinite().all() and change.all()


def test_a_batch_has_each_sample_by_chance():
    first, second = (_core.draw_batch(100_000, 0.01) for _ in range(2))
    assert binomtest(len(first), 100_000, 0.01).pvalue > 1e-12
    assert len({*first} & {*second}) < 60


@pytest.mark.parametrize(
    ("sigma", "samples", "steps"), [(0.05, 2, 3), (0.4, 9, 20), (1.1, 60_000, 7), (30, 100, 1)]
)
def test_epsilon_is_that_of_opacuss_accountant(simulated, sigma, samples, steps):
    data = TensorDataset(torch.zeros(samples, 3), torch.zeros(samples, dtype=torch.int64))
    _, trial = simulated(private(sigma=sigma, batch_size=1, steps=steps), data=data, rounds=2)
    for done in trial.history:
        assert done.replies["a"].epsilon == epsilon_of((sigma, 1 / samples, steps * done.number))


class Unused(Line):
    def build_model(self):
        model = nn.Sequential(super().build_model(), nn.Identity())
        model[1].spare = nn.Linear(1, 1)
        return model


class FrozenNorm(Line):
    def build_model(self):
        return nn.Sequential(nn.BatchNorm1d(3, affine=False), super().build_model()).double()


class Folded(Line):
    def loss(self, model, batch):
        return model(batch[0].double().repeat(2, 1)).mean()


class Sampled(Line):
    def build_loader(self, data, batch_size, training):
        return torch.utils.data.DataLoader(data, batch_size, sampler=range(3))


@pytest.mark.parametrize(
    ("plan", "words"),
    [
        (Unused, "no gradient by sample for 1.spare.weight"),
        (FrozenNorm, "cannot handle 0, a BatchNorm1d"),
        (Folded, "one row for each sample"),
        (Sampled, "a DataLoader without a sampler"),
    ],
)
def test_a_plan_that_would_void_the_guarantee_is_refused(simulated, plan, words):
    with pytest.raises(federated.RoundFailed, match=words):
        simulated(private(batch_size=20), plan)


@pytest.mark.parametrize(
    "dp_args",
    [{"sigma": 1}, {"sigma": 0, "clip": 1}, {"type": "both", "sigma": 1, "clip": 1}, True],
)
def test_bad_dp_args_are_refused(dp_args):
    with pytest.raises(ripstop.UsageError, match="dp_args"):
        federated.Training(dp_args=dp_args)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with closing(Home(tmp_path_factory.mktemp("private"))) as home:
        home.start_hub()
        home.add_table("a")
        home.start_node("a")
        yield home


@pytest.fixture
def node(running):
    with running.in_use():
        yield lambda *words, **options: running.run("node", "--name=a", *words, **options)
    for name in ("policy.json", "privacy.json"):
        (running.path / "nodes/a" / name).unlink(missing_ok=True)


@pytest.fixture
def train(node, tmp_path):
    def train(training, plan=Line):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        trial = federated.Experiment(plan, tags="table", training=training, dir=tmp_path / "run")
        return trial.run(1)[0].replies["a"]

    return train


def test_the_budget_holds_across_experiments_restarts_and_adding_the_data_again(
    running, node, train
):
    node("policy", "--budget=7", "--delta=1e-6")
    with pytest.raises(federated.RoundFailed, match="Opacus cannot handle 1, a BatchNorm1d"):
        train(private(), Small)
    first = train(private(batch_size=8, epochs=2))
    history = [(1.5, 8 / SIZES["a"], 10)]
    assert (first.epsilon, first.delta) == (epsilon_of(*history, delta=1e-6), 1e-6)
    assert math.isnan(first.loss) and not first.warnings

    running.kill("a")
    node("remove", "table")
    running.add_table("a")
    running.start_node("a")
    second = train(private("central", 2))
    assert second.epsilon == epsilon_of(*history, (1, 1, 1), delta=1e-6)
    for costly in (private("central", 2), private(batch_size=8, steps=10**9)):
        with pytest.raises(federated.RoundFailed, match="its privacy budget does not suffice"):
            train(costly)
        assert running.audit("a")[-1]["event"] == "refuse"
    assert f"table  {second.epsilon:.4g}" in node("policy").stdout


def test_epsilon_comes_with_a_warning_after_a_round_without_privacy(train):
    assert math.isnan(train(federated.Training()).epsilon)
    assert "leaves out earlier uses" in train(private("central")).warnings[0]


@pytest.mark.parametrize(
    ("rule", "training", "words"),
    [
        ("--require-dp", federated.Training(), "requires differential privacy. Give dp_args"),
        ("--budget=100", federated.Training(), "requires differential privacy"),
        ("--require-dp", private(held_out=0.5, evaluate_after=True), "which an evaluation"),
        ("--min-samples=41", federated.Training(), "at least 41 samples"),
        ("--min-samples=10", federated.Training(steps=1, batch_size=9), "at least 10 samples"),
        ("--min-samples=10", federated.Training(epochs=5, max_batches=1, batch_size=9), "least 10"),
        ("--min-samples=10", private(steps=1, batch_size=8), "at least 10 samples"),
        ("--min-samples=10", federated.Training(held_out=0.2, evaluate_before=True), "at least 10"),
    ],
)
def test_a_request_that_breaks_the_policy_is_refused(node, train, rule, training, words):
    node("policy", rule)
    with pytest.raises(federated.RoundFailed, match=f"node a: its owner .*{words}"):
        train(training)


def test_a_bad_rule_changes_nothing_and_a_damaged_file_allows_nothing(running, node, train):
    node("policy", "--min-samples=40")
    for rule, words in (
        ("--budget=nan", "budget"),
        ("--delta=1", "delta"),
        ("--peers=b", "no key"),
    ):
        assert words in node("policy", "--min-samples=41", rule, code=1).stderr
    assert train(private("central")).samples == 40
    for name, key in (("privacy.json", "divergences"), ("policy.json", "min_samples")):
        path = running.path / "nodes/a" / name
        path.write_text(json.dumps(json.loads(path.read_text())).replace(key, "typo"))
        with pytest.raises(ripstop.RipstopError, match="a fault of its own"):
            train(private("central"))
