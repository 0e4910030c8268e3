"""FabricModel scripts on real workers, some of which die."""

import gzip
import json
import random
import runpy
from pathlib import Path

import nbformat
import pytest
import torch
from nbclient import NotebookClient

from harness import Fault, assert_same_bits, muster

EXAMPLES = Path(__file__).parents[2] / "examples"
SCRIPT = "fabric_script.py"


def saved(run, epoch="final"):
    return torch.load(run.dir / f"results/model/train/model_epoch_{epoch}.pth")


def logged(*runs):
    return [note["step"] for run in runs for note in run.notes("logged")]


@pytest.fixture
def calm(run_once):
    return run_once("fabric", SCRIPT, workers=1)


def assert_as_if_calm(run, calm):
    run.assert_equals(calm)
    assert json.loads((run.dir / "results/gathered.json").read_text()) == calm.outcome()[2:]
    assert [note["weights"] for note in run.notes("ended")] == [saved(run)["0.bias"].tolist()]
    for epoch in (1, 2, 3, 4, "final"):
        assert_same_bits(saved(run, epoch), saved(calm, epoch))


def test_callbacks_and_the_driver_logger_act_once(calm):
    rate, begun, steps, tests = calm.outcome()
    assert rate == pytest.approx(0.01 * 0.75**4 * 0.25 * 0.5)
    assert begun == [0, 1, 2, 3]
    assert [step[0] for step in steps] == logged(calm) == list(range(1, 33))
    assert [step[1] for step in steps] == [event["loss"] for event in calm.events("step")]
    assert [test[0] for test in tests] == [8, 16, 24, 32]
    assert not list(calm.dir.glob("scratch*"))


def test_nothing_changes_when_the_leader_and_then_all_workers_die(start, calm):
    faults = [Fault("kill", "compute", 3, who="leader"), muster(10)]
    faults += [Fault("kill", "epoch_end", 15, who="leader"), muster(18)]
    faults += [Fault("kill_all", "update", 27), Fault("kill", "epoch_end", 31, who="leader")]
    run = start(SCRIPT, workers=3, faults=faults).finish()
    assert_as_if_calm(run, calm)
    assert run.events("rollback")
    assert logged(run) == list(range(1, 33))
    assert [line for line in run.stdout.split("\n") if line] == [f"driver {n}" for n in logged(run)]
    assert [note["exists"] for note in run.notes("download")].count(False) == 1


def test_a_download_that_dies_is_done_by_the_next_worker(start, calm):
    run = start(SCRIPT, workers=2, faults=[Fault("kill", "download")]).finish()
    assert_as_if_calm(run, calm)
    assert [note["exists"] for note in run.notes("download")][:3] == [False, False, True]


def test_the_driver_logger_goes_on_after_a_resume_and_after_its_own_death(start, calm):
    first = start(SCRIPT, workers=2, faults=[Fault("stop_job", "update", 11)]).finish(143)
    second = start(SCRIPT, workers=1, directory=first.dir, faults=[Fault("kill", "log", 29)])
    assert_as_if_calm(second.finish(), calm)
    assert logged(first, second)[:29] == list(range(1, 30))


@pytest.mark.parametrize("point", ["log", "epoch_begin"])
def test_an_exception_in_a_logger_or_callback_is_reported_and_can_be_resumed(start, calm, point):
    run = start(SCRIPT, workers=2, faults=[Fault("raise", point, 12, always=True)]).finish(1)
    assert "RuntimeError: the planned failure" in run.stderr
    resumed = start(SCRIPT, workers=2, directory=run.dir).finish()
    assert resumed.events("resume")[0]["step"] >= 8
    assert_as_if_calm(resumed, calm)
    assert logged(run, resumed) == list(range(1, 33))


def test_a_driver_logger_that_keeps_crashing_fails_the_job(start):
    run = start(SCRIPT, workers=1, faults=[Fault("kill", "log", 30, always=True)]).finish(1)
    assert "keeps ending. Last, it was killed by SIGKILL" in run.stderr


def test_plain_python_starts_its_own_workers(start, calm):
    faults = [Fault("kill", "compute", 3, who=1), muster(10)]
    run = start(SCRIPT, through="ripstop.compat", worker_num=2, faults=faults).finish()
    assert_as_if_calm(run, calm)
    assert run.events("start")[0]["workers"] == 2
    assert logged(run) == list(range(1, 33))


def test_other_scripts_get_none_of_the_variables(run_once):
    names = run_once("fine-tune", "fine_tune.py", workers=1).notes("start")[0]["environment"]
    assert not {"DATA_DIR", "RESULT_DIR", "LOG_DIR", "FABRIC_HOME"} & set(names)


@pytest.mark.long
def test_the_example_gives_the_same_bits_on_any_workers(start, tmp_path, monkeypatch):
    for split, count in (("train", 1500), ("t10k", 50)):
        draw = random.Random(count)
        images, labels = draw.randbytes(784 * count), bytes(draw.choices(range(10), k=count))
        for name, data in (("images-idx3", bytes(16) + images), ("labels-idx1", bytes(8) + labels)):
            (tmp_path / f"{split}-{name}-ubyte.gz").write_bytes(gzip.compress(data))
    monkeypatch.setenv("DATA_DIR", str(tmp_path))

    def example(workers):
        script = EXAMPLES / "fabric/elastic-main.py"
        return start(script, workers=workers, arguments=["--epochs", 2])

    alone, three, killed = example(1).finish(), example(3).finish(), example(2)
    killed.kill_a_worker()
    assert killed.finish().causes() == ["died"]
    for run in (three, killed):
        assert_same_bits(saved(run), saved(alone))
        assert len(json.loads((run.dir / "results/curves.json").read_text())) == 16
    model = runpy.run_path(EXAMPLES / "fashion_mnist.py")["cnn"]()
    model.load_state_dict(saved(killed, 1))
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.load_state_dict(saved(killed, "final_optimizer_state"))
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.0007)


CELLS = [
    "import ripstop\nripstop.compat.install()",
    """
import os, threading, torch
from pyedt.fabric_model import FabricModel
from callbacks import LoggerCallback

class Points(torch.utils.data.TensorDataset):
    def __init__(self, size):
        x = torch.randn(size, 6)
        super().__init__(x, x[:, :3].argmax(1))
        self.lock = threading.Lock()

class Both(LoggerCallback):
    def __init__(self):
        self.seen = []

    def log_train_metrics(self, metrics, iteration, epoch, workers):
        self.seen.append((iteration, workers, metrics["loss"]))

model, logger = torch.nn.Linear(6, 3), Both()
fabric = FabricModel(
    model, (lambda: Points(160), lambda: Points(9)), torch.nn.CrossEntropyLoss(),
    torch.optim.SGD(model.parameters(), lr=0.5), None, logger, logger,
)
fabric.train(3, 4, effective_batch_size=16, worker_num=2)
""",
    """
assert [seen[:2] for seen in logger.seen] == [(step, 2) for step in range(1, 31)]
assert logger.seen[-1][2] < logger.seen[0][2]
final = torch.load(os.environ["RESULT_DIR"] + "/model/train/model_epoch_final.pth")
assert torch.equal(final["weight"], model.weight)
""",
]


def test_a_notebook_trains(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    NotebookClient(notebook, timeout=200, resources={"metadata": {"path": tmp_path}}).execute()
    assert "finished" in "".join(output.text for output in notebook.cells[1].outputs)
