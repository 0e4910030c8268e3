"""Experiments with the user's own hub and three nodes of unequal size."""

import json
import os
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch
from federated_plans import LEARNING_RATE, Line, Small
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ripstop
from federation import SIZES, Home, table_of, wait_until
from harness import assert_same_bits
from ripstop import federated

TRAINING = federated.Training(batch_size=4)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with closing(Home(tmp_path_factory.mktemp("federation"))) as home:
        home.start_hub()
        for node in SIZES:
            home.add_table(node)
            home.start_node(node)
        yield home


@pytest.fixture
def home(running):
    with running.in_use():
        yield running


@pytest.fixture
def experiment(home, tmp_path):
    def experiment(plan=Small, dir="run", **options):
        options = {"tags": "table", "training": TRAINING} | options
        return federated.Experiment(plan, dir=tmp_path / dir, **options)

    return experiment


def test_fedavg_over_unequal_nodes_equals_a_float64_calculation(experiment):
    trial = experiment(Line, training=federated.Training(epochs=2, batch_size=64))
    weight, bias = (parameter.detach().clone() for parameter in trial.model.parameters())
    trial.run(3)

    for _ in range(3):
        sums = [0, 0]
        for node, size in SIZES.items():
            (inputs, labels), w, b = table_of(node), weight, bias
            for _ in range(2):
                error = (inputs.double() @ w.T + b).softmax(1) - torch.eye(2)[labels]
                w = w - LEARNING_RATE * error.T @ inputs.double() / size
                b = b - LEARNING_RATE * error.mean(0)
            sums = [sums[0] + size * w, sums[1] + size * b]
        weight, bias = (total / sum(SIZES.values()) for total in sums)
    expected = {"weight": weight, "bias": bias}
    torch.testing.assert_close(trial.model.state_dict(), expected, rtol=0, atol=1e-14)
    assert_same_bits(load_file(trial.dir / "final.safetensors"), trial.model.state_dict())
    assert {n: reply.samples for n, reply in trial.history[2].replies.items()} == SIZES


@pytest.mark.parametrize(
    "aggregator",
    [federated.FedProx(0.5), federated.Scaffold(), federated.FedAdam(), federated.Median()],
    ids=lambda aggregator: type(aggregator).__name__,
)
def test_real_nodes_give_the_bits_of_virtual_ones_across_a_resume(
    home, experiment, tmp_path, aggregator
):
    options = {"aggregator": aggregator, "selection": federated.Selection(fraction=0.67), "seed": 3}
    experiment(**options).run(2)
    resumed = experiment(**options)
    history = resumed.run(4)

    data = {node: federated.Source("csv", home.path / f"secret-{node}.csv") for node in SIZES}
    options |= {"training": TRAINING, "dir": tmp_path / "virtual", "workers": 1}
    simulated = federated.simulate(Small, data, rounds=4, **options)
    assert_same_bits(resumed.model.state_dict(), simulated.model.state_dict())
    chosen = [tuple(round.replies) for round in history]
    assert {len(nodes) for nodes in chosen} == {2}
    assert len(set(chosen)) > 1


def test_a_users_aggregator_gets_each_update_and_keeps_its_state(experiment):
    class Last(federated.Aggregator):
        def __init__(self):
            self.seen = []

        def aggregate(self, model, updates):
            self.seen.append([(update.node, update.samples) for update in updates])
            self.chosen = updates[-1].tensors
            return {name: tensor.double() for name, tensor in self.chosen.items()}

        def state_dict(self):
            return {"seen": self.seen}

        def load_state_dict(self, state):
            self.seen = state["seen"]

    experiment(aggregator=Last()).run(1)
    resumed = experiment(aggregator=(last := Last()))
    resumed.run(2)
    assert last.seen == [list(SIZES.items())] * 2
    assert_same_bits(resumed.model.state_dict(), last.chosen)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("nan", "its update was rejected, because it has NaN in 0.bias"),
        ("name", "has a tensor extra.bias, which the model has not"),
        ("shape", r"has 3.bias as F32 \[3\], where the model has F32 \[2\]"),
        ("size", r"has 419\d+ bytes, where at most \d+ can be right"),
        ("raise", r"the plan raised KeyError at line \d+, in finish: raise KeyError"),
        ("exit", "the plan raised SystemExit"),
        ("crash", "the plan's process was killed by SIGSEGV"),
        ("column", "the CSV file has no columns called 'age'"),
    ],
)
def test_a_bad_node_is_named_and_leaves_the_model_untouched(home, experiment, fault, words):
    trial = experiment(args={"faults": {"b": fault}})
    before = {name: tensor.clone() for name, tensor in trial.model.state_dict().items()}
    with pytest.raises(federated.RoundFailed, match=f"node b: .*{words}"):
        trial.run(1)
    assert_same_bits(trial.model.state_dict(), before)
    assert trial.history == []

    tolerant = experiment(args={"faults": {"b": fault}}, selection=federated.Selection(min_nodes=2))
    assert [n for n, reply in tolerant.run(1)[0].replies.items() if reply.error] == ["b"]
    others = experiment(dir="others", nodes=["a", "c"])
    others.run(1)
    assert_same_bits(tolerant.model.state_dict(), others.model.state_dict())

    stored = [*trial.dir.glob("events.jsonl"), *trial.dir.glob("rounds/*.json")]
    told = home.log("hub") + "".join(path.read_text() for path in stored)
    assert "secret-b" not in told
    assert repr(str(table_of("b")[0][0, 0].item())) not in told
    if fault == "raise":
        wait_until(lambda: "secret-b.csv has" in (home.path / "nodes/b/plans.log").read_text())


def test_a_deadline_leaves_a_slow_node_out_and_ends_its_work(experiment, tmp_path):
    experiment(dir="warm").run(1)
    (tmp_path / "hold-a").touch()
    selection = federated.Selection(min_nodes=1, deadline_s=3)
    (result,) = experiment(args={"gate": str(tmp_path)}, selection=selection).run(1)
    assert result.replies["a"].error == "it missed the deadline of 3 s"
    pid = (tmp_path / "held-a").read_text()
    wait_until(lambda: not os.path.exists(f"/proc/{pid}"))


def test_a_slow_node_is_not_a_dead_one_and_the_order_of_arrival_changes_no_bit(
    home, experiment, tmp_path
):
    (tmp_path / "hold-a").touch()
    slow = experiment(args={"gate": str(tmp_path)}, hub=federated.Hub(patience_s=0.05))
    with ThreadPoolExecutor() as pool:
        done = {node: len(home.audit(node)) for node in "bc"}
        running = pool.submit(slow.run, 1)
        wait_until((tmp_path / "held-a").exists)
        wait_until(lambda: all(len(home.audit(n)) >= done[n] + 2 for n in done))
        os.kill(home.processes["a"].pid, signal.SIGSTOP)
        assert federated.Hub().search(nodes=["b"]).keys() == {"b"}
        with pytest.raises(TimeoutError):
            running.result(timeout=0.3)
        os.kill(home.processes["a"].pid, signal.SIGCONT)
        (tmp_path / "go-a").touch()
        running.result()
    plain = experiment(dir="plain")
    plain.run(1)
    assert_same_bits(slow.model.state_dict(), plain.model.state_dict())


def test_held_out_metrics_and_each_nodes_loss_reach_the_report_and_tensorboard(
    home, experiment, capfd
):
    training = federated.Training(
        batch_size=3, held_out=0.25, evaluate_after=True, log_every=1, use_gpu=True
    )
    trial = experiment(training=training)
    history = trial.run(2)
    result = trial.evaluate()

    assert {node: reply.samples for node, reply in result.replies.items()} == {
        "a": 10,
        "b": 6,
        "c": 2,
    }
    right = sum(reply.before["accuracy"] * reply.samples for reply in result.replies.values())
    assert result.before["accuracy"] == pytest.approx(right / 18)
    assert history[0].replies["a"].samples == 30
    assert history[0].after.keys() == {"loss", "accuracy"}
    shown = capfd.readouterr().err
    assert "a: epoch 1, step 1  loss" in shown
    assert shown.count("node a: the node has no GPU, and uses its CPU") == 2  # Once in each call.

    board = EventAccumulator(str(trial.dir / "tensorboard")).Reload()
    losses = [round.replies["b"].loss for round in history]
    assert [s.value for s in board.Scalars("training/loss/b")] == pytest.approx(losses)
    assert board.Scalars("validation/accuracy")[0].value == pytest.approx(right / 18)
    home.run("report", trial.dir)
    page = (trial.dir / "report.html").read_text()
    for words in (
        "<dt>Rounds</dt><dd>2</dd>",
        "<h3>loss/c</h3>",
        "<h3>accuracy/a</h3>",
        "finished",
    ):
        assert words in page


def test_a_search_needs_all_tags_and_reveals_no_path(experiment):
    found = federated.Hub().search(["table", "clinic"])
    assert {node: sets[0]["shape"] for node, sets in found.items()} == {
        node: [size, 4] for node, size in SIZES.items()
    }
    assert "secret" not in json.dumps(found)
    with pytest.raises(ripstop.UsageError, match=r"no node has .* the tags \['clinic', 'table'\]"):
        experiment(tags=["table", "x-ray"])
    with pytest.raises(ripstop.UsageError, match="node d is not online"):
        experiment(nodes=["a", "d"])
    with pytest.raises(ripstop.UsageError, match="min_nodes is 4"):
        experiment(selection=federated.Selection(min_nodes=4))


def test_a_folder_with_other_settings_is_not_resumed(experiment):
    experiment().run(1)
    with pytest.raises(ripstop.MismatchError, match="seed = 0, and this script has 1"):
        experiment(seed=1)
    with pytest.raises(ripstop.MismatchError, match="aggregator = FedAvg"):
        experiment(aggregator=federated.Median())


def test_the_audit_log_says_who_ran_what_on_which_data(home, experiment):
    trial = experiment(Line)
    trial.run(1)
    run, done = home.audit("c")[-2:]
    assert (run["event"], done["event"]) == ("run", "done")
    assert (run["researcher"], run["data"], run["round"]) == ("researcher", "table", 1)
    assert run["plan"] == trial._recipe.code.hash
    assert run["plan"][:16] in home.run("node", "--name", "c", "audit").stdout


def test_only_the_user_can_read_the_credentials(home):
    federated.Hub().search()
    for folder in ("hub", "nodes/a", "researchers/researcher"):
        assert stat.S_IMODE((home.path / folder).stat().st_mode) == 0o700
        assert stat.S_IMODE((home.path / folder / "identity.pem").stat().st_mode) == 0o600


def test_a_taken_port_or_folder_is_named(home, tmp_path):
    other = Home(tmp_path).run(
        "hub", "start", f"--listen=127.0.0.1:{home.port}", "--background", code=1
    )
    assert f"cannot listen on 127.0.0.1:{home.port}: Address already in use" in other.stderr
    assert "a hub is already running" in home.run("hub", "start", code=1).stderr
    assert "the node a is already running" in home.run("node", "--name=a", "start", code=1).stderr
    with Home(tmp_path).in_use(), pytest.raises(ripstop.RipstopError, match="ripstop hub start"):
        federated.Hub().search()
