"""`fit(workers=N)` from a plain script and from a notebook."""

import signal
import threading

import nbformat
import pytest
import zoo
from nbclient import NotebookClient
from torch.nn import functional as F

import ripstop
from harness import Fault, Record, muster


def test_started_workers_leave_the_caller_as_if_it_had_trained(start):
    alone = start("drive.py", fits=[[9, None], [3, None], [2, None]]).finish()
    faults = [Fault("kill", "loss", 2, who=2), muster(4)]
    driven = start("drive.py", fits=[[9, 3], [3, None], [2, 2]], faults=faults).finish()
    assert driven.outcome() == alone.outcome()
    assert driven.causes() == ["died"]
    assert driven.events("step")[-1]["workers"] == 3
    assert Record(driven.scratch, driven.dir / "run-3").steps() == [12, 13]
    assert "step 9/9" in driven.stderr
    assert "Warning" not in driven.stderr
    assert sorted(path.name for path in driven.dir.glob("*.safetensors")) == [
        "best.safetensors",
        "final.safetensors",
    ]


def test_a_samplers_own_generator_goes_on_in_the_caller(start):
    alone = start("drive.py", fits=[[3, None], [3, None]], sampled=True).finish()
    driven = start("drive.py", fits=[[3, 1], [3, None]], sampled=True).finish()
    assert driven.outcome() == alone.outcome()


def test_under_ripstop_run_the_existing_workers_are_used(start):
    run = start("drive.py", workers=2, fits=[[3, 5]]).finish()
    assert len(run.events("join")) == 2


def test_a_failure_reaches_the_caller_with_the_last_good_state(start):
    run = start("drive.py", fits=[[9, 2]], faults=[Fault("raise", "loss", 3, always=True)]).finish()
    (result,) = run.notes("result")
    assert "the planned failure" in result["error"]
    assert result["outcome"][0][2] == 3


def test_the_workers_end_with_their_caller(start):
    run = start("drive.py", fits=[[10**6, 2]])
    run.wait_until(run.steps)
    run.process.kill()
    run.finish(-signal.SIGKILL)
    assert run.events()[-1]["event"] == "stop"


@pytest.mark.usefixtures("in_process")
def test_what_cannot_be_shipped_is_named(tmp_path):
    model, data = zoo.mlp(), zoo.points()
    data.lock = threading.Lock()
    trainer = ripstop.Trainer(model, zoo.sgd(model), F.cross_entropy)
    with pytest.raises(ripstop.UsageError, match=r"cannot send train_set.*lock"):
        trainer.fit(data, batch_size=4, workers=2)
    locked, plain = ripstop.Callback(), ripstop.Callback()
    locked.lock = data.lock
    twins = ripstop.Trainer(model, zoo.sgd(model), F.cross_entropy, callbacks=[locked, plain])
    with pytest.raises(ripstop.UsageError, match="cannot send the callback Callback"):
        twins.fit(zoo.points(), batch_size=4, workers=2)
    with pytest.raises(ripstop.UsageError, match="workers must be at least 1"):
        trainer.fit(zoo.points(), batch_size=4, workers=0)
    assert not list(tmp_path.iterdir())


CELLS = [
    """
import os, signal, torch, ripstop
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 3)

    def forward(self, x):
        return self.layer(nn.functional.dropout(x, 0.1, self.training))
""",
    """
kernel = os.getpid()

class Interrupt(ripstop.Callback):
    def on_step_end(self, trainer, step):
        if step.index == 30 and os.getpid() != kernel and ripstop.is_leader():
            os.kill(kernel, signal.SIGINT)  # As Jupyter's button does.

def build():
    ripstop.seed(0)
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    loss_fn = lambda logits, y: nn.functional.cross_entropy(logits, y)
    return ripstop.Trainer(model, optimizer, loss_fn, engines=4, callbacks=[Interrupt()])

x = torch.randn(100, 6)
data = torch.utils.data.TensorDataset(x, x[:, :3].argmax(1))
""",
    "driven = build(); history = driven.fit(data, data, batch_size=5, epochs=2, workers=2)",
    """
plain = build()
assert plain.fit(data, data, batch_size=5, epochs=2) == history
assert ripstop.digest(plain.model) == ripstop.digest(driven.model)
""",
    "driven.fit(data, batch_size=5, max_steps=10**7, workers=2)",
    """
steps = int(driven.optimizer.state[driven.model.layer.bias]["step"])
assert steps > 30
plain.fit(data, batch_size=5, max_steps=steps - 10)
assert ripstop.digest(plain.model) == ripstop.digest(driven.model)
""",
]


def test_a_notebook_trains_a_model_from_its_cells_and_can_be_interrupted(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    resources = {"metadata": {"path": tmp_path}}
    NotebookClient(notebook, timeout=200, allow_errors=True, resources=resources).execute()

    errors = [[o.ename for o in c.outputs if o.output_type == "error"] for c in notebook.cells]
    assert errors == [[], [], [], [], ["KeyboardInterrupt"], []], notebook.cells
    assert "step 10/10" in "".join(output.text for output in notebook.cells[2].outputs)
    ends = [Record(tmp_path, run).events()[-1]["event"] for run in tmp_path.glob("runs/*")]
    assert ends.count("stop") == 1
