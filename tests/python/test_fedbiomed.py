"""Scripts, notebooks and commands of Fed-BioMed 3.4 and 6, with a real hub and two real nodes."""

import json
import os
import sys
import textwrap
from contextlib import closing
from pathlib import Path

import nbformat
import pytest
import torch
from nbclient import NotebookClient
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import cross_entropy

import ripstop
from federation import SIZES, Home, table_of, write_mnist, write_table
from harness import assert_same_bits
from ripstop.compat.fedbiomed import scoring
from ripstop.compat.fedbiomed.common.optimizers import Optimizer, declearn
from ripstop.compat.fedbiomed.researcher import aggregators, strategies
from ripstop.compat.fedbiomed.researcher.experiment import Experiment as Experiment3
from ripstop.compat.fedbiomed.researcher.federated_workflows import Experiment
from ripstop.compat.fedbiomed.researcher.job import localJob
from ripstop.compat.fedbiomed.researcher.requests import Requests
from ripstop.compat.fedbiomed.shipping import with_prelude
from ripstop.federated import RoundFailed, Source, simulate

WRAPPER = [Path(__file__).parents[2] / "scripts" / "fedbiomed_run"]
COMPAT = [sys.executable, "-m", "ripstop.compat"]

PLAN_3 = """
from fedbiomed.common.torchnn import TorchTrainingPlan

WIDTH = 2 * 392

def flat(images):
    return images.view(-1, WIDTH)

class MyTrainingPlan(TorchTrainingPlan):
    def __init__(self, model_args):
        super(MyTrainingPlan, self).__init__()
        self.add_dependency(["from math import sqrt"])
        self.fc = nn.Linear(WIDTH, model_args["classes"])
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        return F.log_softmax(self.fc(flat(x) / sqrt(4)), dim=1)

    def training_data(self, batch_size=48):
        images = datasets.MNIST(self.dataset_path, train=True, transform=transforms.ToTensor())
        return DataLoader(images, batch_size=batch_size, shuffle=True)

    def training_step(self, data, target):
        self.steps += 1
        return F.nll_loss(self.forward(data), target)

    def postprocess(self, params):
        params["fc.bias"] = torch.full_like(params["fc.bias"], 0.25)
        return params
"""
RUN_3 = """
import json, os, torch
torch.manual_seed(1)
from fedbiomed.researcher.environ import environ
from fedbiomed.researcher.experiment import Experiment
from fedbiomed.researcher.aggregators.fedavg import FedAverage

exp = Experiment(
    tags=["#MNIST", "#dataset"], model_class=MyTrainingPlan, model_args={"classes": 10},
    training_args={"batch_size": 4, "lr": 0.01, "batch_maxnum": 3}, round_limit=2,
    aggregator=FedAverage(), node_selection_strategy=None, tensorboard=True,
)
assert (exp.run(), exp.run_once(), exp.run_once(increase=True)) == (2, 0, 1)
assert exp.aggregated_params()[2]["params"]["steps"] == 3 * 2 * 3
assert exp.model_instance().fc.bias.tolist() == [0.25] * 10
frame = exp.training_replies()[0].dataframe()
assert list(frame.node_id) == ["a", "b"] and frame.success.all() and set(frame.msg) == {""}
assert all(t["rtime_total"] * t["rtime_training"] * t["ptime_training"] > 0 for t in frame.timing)
assert os.listdir(os.path.join(environ["TENSORBOARD_RESULTS_DIR"], exp.experimentation_folder()))
print("RESULT", exp.aggregated_params()[2]["params_path"])
"""
PLAN_6 = """
import torch.nn as nn
from fedbiomed.common.training_plans import TorchTrainingPlan
from fedbiomed.common.datamanager import DataManager

def first(target):
    return target[0]

class Clinic(TorchTrainingPlan):
    class Net(nn.Module):
        def __init__(self, width):
            super().__init__()
            hidden = nn.Linear(3, width), nn.BatchNorm1d(width)
            self.layers = nn.Sequential(*hidden, nn.Linear(width, 2))

        def forward(self, x):
            return self.layers(x)

    def init_model(self, model_args):
        return self.Net(model_args["width"])

    def init_optimizer(self, optimizer_args):
        return SGD(self.model().parameters(), lr=optimizer_args["lr"])

    def init_dependencies(self):
        table = "from fedbiomed.common.dataset import TabularDataset"
        return ["from torch.optim import SGD", table]

    def training_data(self):
        return DataManager(TabularDataset(["x", 1, "z"], "sick", target_transform=first))

    def training_step(self, data, target):
        return F.cross_entropy(self.model()(data), target)
"""
RUN_6 = """
from fedbiomed.common.metrics import MetricTypes
from fedbiomed.researcher.aggregators import Scaffold
from fedbiomed.researcher.config import config
from fedbiomed.researcher.federated_workflows import Experiment

exp = Experiment(
    tags=["clinic"], training_plan_class=Clinic, model_args={"width": 4}, round_limit=2,
    aggregator=Scaffold(server_lr=0.8), save_breakpoints=True, secagg=False,
    training_args={
        "loader_args": {"batch_size": 6}, "optimizer_args": {"lr": 0.1}, "num_updates": 7,
        "test_ratio": 0.25, "test_metric": MetricTypes.F1_SCORE, "test_on_global_updates": True,
        "random_seed": 5, "fedprox_mu": 0.1,
    },
)
assert exp.training_plan_approve("why")["a"]["success"] and exp.run() == 2
exp = Experiment.load_breakpoint()
assert (exp.round_current(), exp.run(rounds=1, increase=True)) == (2, 1)
assert exp.training_plan().model().layers[1].num_batches_tracked == 3 * 7
assert exp.training_replies()[2]["b"]["sample_size"] == 18
assert exp.experimentation_path().startswith(config.vars["EXPERIMENTS_DIR"])
print("RESULT", exp.aggregated_params()[2]["params_path"])
"""


def node_command(home, node, *arguments, **options):
    line = ["node", "config", f"etc/{node}.ini", *arguments]
    return home.run(*line, program=WRAPPER, **options)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with closing(Home(tmp_path_factory.mktemp("fedbiomed"))) as home:
        home.run("network", program=WRAPPER)
        try:
            write_mnist(home.path / "a-mnist/MNIST/raw", 30)
            write_mnist(home.path / "b-mnist", 20, compressed=True)
            for node, verb in (("a", ["start"]), ("b", ["run", "--gpu-only", "--gpunum", "1"])):
                line = ["node", "config", f"{node}.ini", *verb, "--threads=1"]
                home.spawn(node, *line, program=WRAPPER)
                node_command(home, node, "add", input=f"2\ny\n{node}-mnist\n")
                table = write_table(home.path / f"{node}.csv", node)
                node_command(home, node, "add", input=f"9\n1\nward\nclinic, table\n\n'{table}'\n")
                home.wait_for(node, "Starting task manager")
            yield home
        finally:
            home.run("network", "stop", program=WRAPPER)


@pytest.fixture
def home(running):
    with running.in_use():
        yield running


@pytest.fixture
def plans(tmp_path):
    """The plans' classes, as a user's module has them."""
    (tmp_path / "plan3.py").write_text(PLAN_3)
    (file := tmp_path / "plan6.py").write_text(PLAN_6)
    ripstop.compat.aliases.add()
    module = sys.modules["plan6"] = type(sys)("plan6")
    module.__file__ = str(file)
    exec(PLAN_6, vars(module))
    yield module
    del sys.modules["plan6"]


@pytest.fixture
def version_6(home, plans):
    def version_6(training_args=(), **options):
        torch.manual_seed(0)
        given = {"loader_args": {"batch_size": 64}, "optimizer_args": {"lr": 0.5}, "epochs": 1}
        options = {"training_plan_class": plans.Clinic, "model_args": {"width": 4}} | options
        return Experiment(tags="clinic", training_args=given | dict(training_args), **options)

    return version_6


def weights_of(experiment):
    return {n: t.clone() for n, t in experiment.training_plan().model().state_dict().items()}


@pytest.mark.parametrize(("plan", "run"), [(PLAN_3, RUN_3), (PLAN_6, RUN_6)], ids=["3.4", "6"])
def test_a_script_and_notebook_cells_give_the_same_model(home, tmp_path, plan, run):
    os.environ["IPYTHONDIR"] = str(tmp_path / "ipython")  # `home` restores the variables.
    stale = plan.replace("return F.", "return 0 * F.")
    (script := tmp_path / "script.py").write_text(f"{stale}{plan}\ndatasets = []{run}{stale}")
    from_script = home.run(script, program=COMPAT).stdout

    cells = ["import ripstop\nripstop.compat.install()", stale, "%time 1 + 1", plan, run]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    from_cells = "".join(output.get("text", "") for output in notebook.cells[-1].outputs)

    paths = [text.split("RESULT ")[1].splitlines()[0] for text in (from_script, from_cells)]
    assert paths[0] != paths[1]
    assert_same_bits(*map(load_file, paths))


def test_the_example_runs_with_one_command(tmp_path):
    write_mnist(tmp_path / "data", 96, compressed=True)
    script = Path(__file__).parents[2] / "examples/federated/run.py"
    done = Home(tmp_path).run(script, "--data=data", program=[sys.executable])
    assert "round 2: 3 nodes" in done.stderr
    weights = load_file(done.stdout.split("The model is ")[1].splitlines()[0])
    assert sum(tensor.numel() for tensor in weights.values()) == 1_199_882
    assert "the hub has ended" in done.stderr


def test_a_round_of_version_6_equals_plain_pytorch(version_6, plans):
    experiment = version_6({"share_persistent_buffers": False})
    before = weights_of(experiment)
    experiment.run(1)

    expected = dict.fromkeys(before, 0)
    for node in "ab":
        (model := plans.Clinic.Net(4)).load_state_dict(before)
        inputs, labels = table_of(node)
        cross_entropy(model(inputs), labels).backward()
        for name, parameter in model.named_parameters():
            expected[name] += (parameter - 0.5 * parameter.grad).detach() * SIZES[node] / 64
    expected |= {name: before[name] for name, _ in model.named_buffers()}
    torch.testing.assert_close(experiment.aggregated_params()[0]["params"], expected)


def test_an_agg_optimizer_steps_the_parameters_and_leaves_buffers_alone(version_6):
    plain = version_6()
    stepped = version_6(agg_optimizer=Optimizer(0.01, modules=[declearn.AdamModule()]))
    model = plain.training_plan().model()
    reference = {n: nn.Parameter(p.detach().double()) for n, p in model.named_parameters()}
    adam = torch.optim.Adam(reference.values(), 0.01, (0.9, 0.99), eps=1e-7)
    for _ in range(2):
        plain.training_plan().set_model_params(before := weights_of(stepped))
        plain.run_once(), stepped.run_once()
        mean = weights_of(plain)
        for name, parameter in reference.items():
            parameter.grad = before[name].double() - mean[name].double()
        adam.step()
        expected = mean | {
            name: parameter.detach().float() for name, parameter in reference.items()
        }
        # A bias before BatchNorm has only rounding for a gradient, which Adam magnifies.
        actual = weights_of(stepped) | {"layers.0.bias": expected["layers.0.bias"]}
        torch.testing.assert_close(actual, expected)


class OnlyB(strategies.DefaultStrategy):
    def refine(self, training_replies, round_i):
        params, weights, *rest = super().refine(training_replies, round_i)
        if isinstance(weights, dict):
            return params, {"a": 0, "b": 1}, *rest
        return params, [0, 1]


class Counting(aggregators.FedAverage):
    calls = 0

    def aggregate(self, model_params, weights, *args, **kwargs):
        self.calls += 1
        return super().aggregate(model_params, weights)


def test_users_strategies_and_aggregators_run_in_both_versions(version_6, tmp_path):
    def version_3(**options):
        torch.manual_seed(0)
        options |= {"model_path": str(tmp_path / "plan3.py"), "model_class": "MyTrainingPlan"}
        return Experiment3(["#MNIST"], model_args={"classes": 10}, **options)

    for version in (version_3, version_6):
        chosen, alone = (
            version(node_selection_strategy=OnlyB, aggregator=Counting),
            version(nodes=["b"]),
        )
        chosen.run(1), alone.run(1)
        chosen.breakpoint()
        chosen = type(chosen).load_breakpoint(
            Path(chosen.experimentation_path(), "breakpoint_0000")
        )
        chosen.run(1), alone.run(1)
        assert chosen.aggregator().calls == 2
        assert_same_bits(*(each.aggregated_params()[1]["params"] for each in (chosen, alone)))


def test_an_earlier_breakpoint_gives_the_same_bits_and_loses_no_later_round(version_6):
    options = {
        "agg_optimizer": Optimizer(0.5, modules=[declearn.MomentumModule()]),
        "round_limit": 3,
    }
    first = version_6(save_breakpoints=True, retain_full_history=False, **options)
    first.run()
    second = Experiment.load_breakpoint(Path(first.experimentation_path(), "breakpoint_0000"))
    assert second.run() == 2
    assert list(first.aggregated_params()) == list(second.training_replies()) == [2]
    assert second.experimentation_path() != first.experimentation_path()
    assert_same_bits(*(each.aggregated_params()[2]["params"] for each in (first, second)))


def test_an_exported_model_is_where_another_experiment_starts(version_6, tmp_path):
    first, second = version_6(), version_6({"random_seed": 9})
    first.run(1)
    first.training_plan().export_model(tmp_path / "model.pt")
    second.training_plan().import_model(tmp_path / "model.pt")
    first.run(1), second.run(1)
    assert_same_bits(weights_of(first), weights_of(second))


def test_version_3_has_setters_a_dry_run_a_local_job_and_model_approval(home, plans, tmp_path):
    path = str(tmp_path / "plan3.py")
    experiment = Experiment3()
    experiment.set_tags("#MNIST"), experiment.set_nodes(["a"]), experiment.set_round_limit(1)
    experiment.set_model_args({"classes": 10}), experiment.set_model_class("MyTrainingPlan")
    experiment.set_model_path(path), experiment.set_training_args({"dry_run": True})
    with pytest.raises(ripstop.UsageError, match="Absent"):
        experiment.set_model_class("Absent")
    assert experiment.model_class() == "MyTrainingPlan"
    assert experiment.run(5) == 1
    assert experiment.model_instance().steps == 1
    assert [reply["node_id"] for reply in experiment.training_replies()[0].data()] == ["a"]

    node_command(home, "a", "register-model", input=f"mine\nA line\n{path}\n")
    assert "approved  the owner" in node_command(home, "a", "list-models").stdout
    statuses = {s["node_id"]: s["is_approved"] for s in experiment.check_model_status().data()}
    assert statuses == {"a": True, "b": False}

    job = localJob(
        str(home.path / "a-mnist"), "MyTrainingPlan", path, {"batch_size": 10}, {"classes": 10}
    )
    job.start_training()
    assert job.model.steps == 2 * 3


def test_a_plan_of_version_3_also_runs_on_virtual_nodes(home, plans, tmp_path):
    (path := tmp_path / "shipped.py").write_text(with_prelude(PLAN_3))
    args = {"model_args": {"classes": 10}, "training_args": {"batch_size": 5, "lr": 0.1}}
    source = Source("mnist", home.path / "a-mnist")
    trial = simulate(path, source, rounds=1, nodes=3, args=args, dir=tmp_path / "run", workers=1)
    assert trial.model.steps == 30 // 3 // 5


def test_the_default_strategy_raises_if_one_node_fails(version_6):
    experiment = version_6({"loader_args": {"batch_size": 23}})  # BatchNorm gets one sample at b.
    with pytest.raises(RoundFailed, match="node b: the plan raised ValueError"):
        experiment.run(1)
    assert (experiment.round_current(), experiment.aggregated_params()) == (0, {})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"training_args": {"epoch": 1}}, "unknown argument, 'epoch'. Did you mean epochs"),
        ({"training_args": {"lr": 1}}, r"Did you mean optimizer_args\['lr'\]"),
        ({"training_args": {"dp_args": {"type": "local", "sigma": 1}}}, "type, sigma and clip"),
        ({"training_args": {"test_metric": "AUC"}}, "test_metric must be one of"),
        ({"training_args": {"loader_args": {"sampler": [17]}}}, "cannot have 'sampler'"),
        ({"secagg": "yes"}, "secagg must be a bool"),
    ],
)
def test_what_would_be_ignored_is_refused(version_6, options, words):
    with pytest.raises(ripstop.UsageError, match=words):
        version_6(**options)


def test_secagg_gives_the_plain_model_and_survives_a_breakpoint(home, version_6):
    plain, secure = version_6(), version_6(secagg=True, save_breakpoints=True)
    with pytest.raises(RoundFailed, match="at least 3 nodes, and this one has 2"):
        secure.run(1)
    for node in "ab":
        home.run("node", f"--name={node}", "policy", "--min-group=2")
    assert plain.run(1) == secure.run(1) == 1
    torch.testing.assert_close(weights_of(secure), weights_of(plain), rtol=0, atol=1e-6)
    assert [entry["secagg"] for entry in home.audit("a") if entry["event"] == "run"][-2:] == [
        False,
        True,
    ]
    resumed = Experiment.load_breakpoint()
    assert resumed.secagg.active
    resumed.set_aggregator(aggregators.Scaffold())
    with pytest.raises(ripstop.UsageError, match="secagg shows only their sum"):
        resumed.run(1)


def test_dp_args_train_a_plan_of_version_3_through_opacus(home, plans, tmp_path):
    dp_args = {"type": "local", "sigma": 2, "clip": 1}
    experiment = Experiment3(
        ["#MNIST"],
        model_path=str(tmp_path / "plan3.py"),
        model_class="MyTrainingPlan",
        model_args={"classes": 10},
        training_args={"batch_size": 10, "epochs": 1, "dp_args": dp_args},
    )
    before = experiment.model_instance().fc.weight.clone()
    experiment.run(1)
    assert not torch.equal(experiment.model_instance().fc.weight, before)
    assert all(0 < reply["epsilon"] < 5 for reply in experiment.training_replies()[0].data())


def test_images_and_mnist_come_as_tensors_and_data_sets_come_and_go(home, plans, tmp_path):
    for number in range(4):
        (folder := tmp_path / "scans" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (28, 28), 51).save(folder / f"{number}.PNG")
    (folder / "._1.PNG").write_bytes(b"Finder's")
    entry = {"path": str(folder.parent), "data_type": "images", "name": "scans", "description": ""}
    (file := tmp_path / "scans.json").write_text(
        json.dumps(entry | {"tags": "scan, grey"}), "utf-8-sig"
    )
    node_command(home, "a", "add-dataset-from-file", file)
    assert Requests().ping_nodes() == ["a", "b"]
    (found,) = Requests().search(["grey", "scan"]).values()
    assert (found[0]["data_type"], found[0]["shape"]) == ("images", [4])
    assert str(tmp_path) not in json.dumps(Requests().list(verbose=True))

    source = textwrap.dedent("""
        from fedbiomed.common.dataset import ImageFolderDataset, MnistDataset
        class Pictures(Clinic):
            def init_model(self):
                return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
            def training_data(self):
                kind = MnistDataset if self.model_args()["kind"] == "mnist" else ImageFolderDataset
                return DataManager(dataset=kind(transform=lambda image: image[:1]), shuffle=True)
            def testing_step(self, data, target):
                return [data.mean(), float(target.dtype == torch.int64)]
    """)
    Path(plans.__file__).write_text(PLAN_6 + source)
    exec(source, vars(plans))
    given = {
        "epochs": 1,
        "optimizer_args": {"lr": 0.1},
        "test_ratio": 0.5,
        "test_on_local_updates": True,
    }
    for tag, kind, mean in (("scan", "images", 0.2), ("#MNIST", "mnist", 0.5)):
        options = {"training_plan_class": plans.Pictures, "model_args": {"kind": kind}}
        (experiment := Experiment(tags=[tag], training_args=given, **options)).run(1)
        events = Path(experiment.experimentation_path(), "events.jsonl").read_text().splitlines()
        logged = json.loads(events[-2])["metrics"]
        assert (logged["held-out Custom_1"], logged["held-out Custom_2"]) == pytest.approx(
            (mean, 1), 0.03
        )

    node_command(home, "a", "delete", input="3\n")
    assert Requests().search(["scan"]) == {}
    node_command(home, "c", "add-dataset-from-file", file)
    assert "scans" in node_command(home, "c", "list").stdout
    node_command(home, "c", "delete-all")
    assert "scans" not in node_command(home, "c", "list").stdout


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("ACCURACY", {}, 3 / 5),
        ("PRECISION", {"average": "macro"}, (1 / 2 + 2 / 3 + 0) / 3),
        ("RECALL", {}, 3 / 5),
        ("F1_SCORE", {}, (2 * 0.5 + 2 * 0.8) / 5),
        ("F1_SCORE", {"average": "binary"}, 0.8),
    ],
)
def test_class_metrics_are_over_all_held_out_samples(name, options, expected):
    outputs, targets = torch.eye(3)[[0, 1, 1, 1, 0]], torch.tensor([0, 0, 1, 1, 2])
    pairs = [(outputs[:2], targets[:2]), (outputs[2:], targets[2:])]
    assert scoring.measure(name, pairs, options) == pytest.approx(expected)


def test_regression_metrics():
    pairs = [(torch.tensor([[1.0], [2.0], [5.0]]), torch.tensor([1.0, 2.0, 3.0]))]
    names = "MEAN_SQUARE_ERROR", "MEAN_ABSOLUTE_ERROR", "EXPLAINED_VARIANCE"
    assert [scoring.measure(name, pairs, {}) for name in names] == pytest.approx(
        [4 / 3, 2 / 3, -1 / 3]
    )
