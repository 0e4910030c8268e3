"""The Trainer's fused update: against torch.optim, and shared among workers."""

import copy
from functools import partial
from types import MethodType

import pytest
import torch
import zoo
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import ripstop
from harness import Fault, assert_same_bits, muster, read_lines

pytestmark = pytest.mark.usefixtures("in_process")

OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.1),
    "dampened": partial(optim.SGD, lr=0.1, momentum=0.8, dampening=0.3, weight_decay=0.1),
    "nesterov": partial(optim.SGD, lr=0.01, momentum=0.8, nesterov=True, maximize=True),
    "adam": partial(optim.Adam, lr=0.01, betas=(0.7, 0.9), eps=1e-4, weight_decay=0.1),
    "decoupled": partial(optim.Adam, weight_decay=0.5, decoupled_weight_decay=True, maximize=True),
    "adamw": partial(optim.AdamW, lr=0.01, weight_decay=0.3, fused=True),
}


def paths(trainer):
    events = read_lines(trainer.job._session.directory / "events.jsonl")
    return [(e["path"], e.get("message")) for e in events if e["event"] == "update"]


def fit(model, optimizer, data=None, **options):
    trainer = ripstop.Trainer(model, optimizer, F.cross_entropy, **options)
    trainer.fit(zoo.points(96) if data is None else data, batch_size=2, shuffle=False)
    return trainer


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("clip_norm", [None, 0.3])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_weights_and_state_equal_torchs_with_groups_and_a_scheduler(kind, clip_norm):
    def set_up(model):
        groups = [{"params": model[0].parameters(), "lr": 0.02}, {"params": model[1:].parameters()}]
        optimizer = OPTIMIZERS[kind](groups)
        return optimizer, optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    ripstop.seed(0)
    model, data = zoo.mlp(nn.Linear(9, 150), nn.Linear(150, 9)), zoo.points(96)
    model[1].unused = nn.Parameter(torch.ones(3))
    plain = copy.deepcopy(model)
    theirs, scheduler = set_up(plain)
    for batch in DataLoader(data, 16):
        theirs.zero_grad()
        zoo.classify(plain, batch).backward()
        if clip_norm:
            assert nn.utils.clip_grad_norm_(plain.parameters(), clip_norm) > clip_norm / 2
        theirs.step()
        scheduler.step()

    ours, scheduler = set_up(model)
    trainer = fit(model, ours, data, scheduler=scheduler, clip_norm=clip_norm)
    assert paths(trainer)[-1] == ("fused", None)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=2e-5, rtol=1e-4)
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


def with_hook(parameters):
    optimizer = optim.AdamW(parameters)
    optimizer.register_step_pre_hook(lambda *_: None)
    return optimizer


def with_own_step(parameters):
    optimizer = optim.AdamW(parameters)
    optimizer.step = MethodType(lambda self: optim.AdamW.step(self), optimizer)
    optim.lr_scheduler.StepLR(optimizer, 5)
    return optimizer


def twice(parameters):
    parameters = list(parameters)
    return [optim.AdamW(parameters), optim.SGD(parameters)]


@pytest.mark.parametrize(
    ("make", "dtype", "reason"),
    [
        (optim.RMSprop, torch.float32, "RMSprop is not torch's"),
        (type("Mine", (optim.AdamW,), {}), torch.float32, "Mine is not torch's"),
        (partial(optim.Adam, amsgrad=True), torch.float32, "amsgrad=True"),
        (partial(optim.Adam, lr=torch.tensor(0.1)), torch.float32, "a tensor for lr"),
        (with_hook, torch.float32, "has hooks"),
        (with_own_step, torch.float32, "replaced AdamW's step"),
        (twice, torch.float32, "trained twice"),
        (optim.AdamW, torch.float64, "a parameter is float64"),
    ],
)
def test_anything_unusual_takes_the_general_path_and_says_why(make, dtype, reason):
    ripstop.seed(0)
    model, data = zoo.mlp().to(dtype), zoo.points(32, dtype)
    twin = copy.deepcopy(model)
    path, message = paths(fit(model, make(model.parameters()), data))[-1]
    assert path == "general"
    assert reason in message
    fit(twin, make(twin.parameters()), data, fused=False)
    assert_same_bits(model.state_dict(), twin.state_dict())


def test_a_sparse_gradient_takes_the_general_path():
    model = nn.EmbeddingBag(40, 3, sparse=True)
    before = model.weight.clone()
    trainer = fit(model, optim.SGD(model.parameters(), lr=0.1), zoo.tokens())
    assert paths(trainer)[-1] == ("general", "a gradient is sparse")
    assert not torch.equal(model.weight, before)


@pytest.mark.parametrize("fused", [True, False])
def test_callbacks_see_the_gradient_only_on_the_general_path(fused):
    class Look(ripstop.Callback):
        def on_step_end(self, trainer, step):
            seen.add(model[0].weight.grad is None)
            for batch in step:
                step.backward(zoo.classify(model, batch))
            assert model[0].weight.grad is not None

    model, seen = zoo.mlp(), set()
    fit(model, zoo.sgd(model), callbacks=[Look()], fused=fused)
    assert seen == {fused}


class Twice(nn.Module):
    """With reentrant checkpoints, backward adds to the middle layer's gradient twice."""

    def __init__(self, reentrant):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(6, 300), nn.Linear(300, 300), nn.Linear(300, 3)])
        self.reentrant, self.calls = reentrant, 0

    def forward(self, x):
        self.calls += 1
        x = self.layers[0](x)
        for _ in range(2):
            x = checkpoint(self.layers[1], x.tanh(), use_reentrant=self.reentrant)
        return self.layers[2](x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_summing_during_backward_changes_no_bit(reentrant, monkeypatch):
    ripstop.seed(0)
    data, models = zoo.points(32), [Twice(reentrant)]
    models.append(copy.deepcopy(models[0]))
    for model, spare in zip(models, (True, False), strict=True):
        monkeypatch.setattr(ripstop._core.Job, "has_spare_core", lambda _, spare=spare: spare)
        fit(model, zoo.sgd(model), data)
    assert_same_bits(models[0].state_dict(), models[1].state_dict())
    assert [model.calls for model in models] == [16 + reentrant, 16]


def script(*cases):
    return {"script": "train_workloads.py", "module": "fused_cases", "cases": cases}


def test_shared_state_is_true_for_a_script_that_meddles_with_it(start):
    cases = ["reads", "writes", "hands_its_state_on", "keeps_references", "changes_what_is_trained"]
    alone = start(workers=1, **script(*cases)).finish()
    shared = start(workers=3, faults=[muster(0, "reads update")], **script(*cases)).finish()
    shared.assert_equals(alone)
    assert "the update is fused" in shared.stderr
    assert not any(note["lent"] for note in alone.notes("loan"))
    assert all(note["lent"] for note in shared.notes("loan") if note["step"] in (1, 5))


def test_a_kill_and_a_resume_keep_the_bits_of_absent_gradients_and_strided_weights(start):
    case = "has_gaps_and_strides"
    cases = script("hooked_midway", case)  # A joiner lacks the hook, and must still not fuse.
    alone = start(workers=1, **cases).finish()
    faults = [muster(0, "hooked_midway update"), Fault("kill", "hooked_midway compute", 3)]
    faults += [muster(5, "hooked_midway update"), Fault("kill", f"{case} compute", 2)]
    faults += [muster(4, f"{case} update"), Fault("stop_job", f"{case} update", 7)]
    stopped = start(workers=3, faults=faults, **cases).finish(143)
    start(workers=2, directory=stopped.dir, **cases).finish().assert_equals(alone)


def test_a_worker_that_dies_or_freezes_within_an_update_spoils_nothing(start):
    alone = start(workers=1, **script("long_update")).finish()
    faults = [muster(step, "long_update update") for step in (0, 5)]
    faults += [Fault("kill_soon", "fuse", 2, seconds=0.003), Fault("freeze", "fuse", 7)]
    run = start(workers=3, faults=faults, flags=["--evict-after", "3"], **script("long_update"))
    run.finish().assert_equals(alone)
    assert run.causes() == ["died", "frozen"]
    assert run.steps() == alone.steps()
    for fault in faults[2:]:
        (struck,) = run.struck(fault)
        finished = [note["worker"] for note in run.notes("fused") if note["step"] == struck["step"]]
        assert len(finished) == 2
        assert struck["worker"] not in finished


def test_workers_that_would_take_different_paths_stop_the_job(start):
    case = "hooked_on_the_leader"
    run = start(workers=2, faults=[muster(0, f"{case} update")], **script(case)).finish(1)
    assert "can take the fused update" in run.stderr
