"""`Trainer` against the plain PyTorch loop that it stands for."""

import copy
from functools import partial, reduce
from types import SimpleNamespace

import pytest
import torch
import zoo
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import ripstop
import workloads
from federation import wait_until
from ripstop import session

pytestmark = pytest.mark.usefixtures("in_process")

FIT = {"batch_size": 4, "epochs": 3, "shuffle": False}


@pytest.fixture
def model():
    ripstop.seed(0)
    return zoo.mlp()


def make_trainer(model, **options):
    return ripstop.Trainer(model, zoo.sgd(model), F.cross_entropy, engines=4, **options)


def train_plainly(model, data, loss):
    optimizer = zoo.sgd(model)
    for batch in list(DataLoader(data, 16)) * 3:
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("interval", ["step", "epoch", "plateau"])
def test_fit_equals_a_plain_loop_with_clipping_scheduler_and_validation(model, interval):
    def build(model):
        optimizer = zoo.sgd(model)
        if interval == "plateau":
            return optimizer, lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        return optimizer, lr_scheduler.ExponentialLR(optimizer, 0.8)

    train_set, val_set, plain = zoo.points(), zoo.points(23), copy.deepcopy(model)
    optimizer, scheduler = build(plain)
    expected = []
    for epoch in range(3):
        total = 0
        for x, y in DataLoader(train_set, 16):
            optimizer.zero_grad()
            loss = F.cross_entropy(plain(x), y)
            loss.backward()
            total += loss.item() * len(x)
            nn.utils.clip_grad_norm_(plain.parameters(), 0.3)
            optimizer.step()
            if interval == "step":
                scheduler.step()
        x, y = val_set.tensors
        val_loss = F.cross_entropy(plain(x), y).item()
        if interval != "step":
            scheduler.step(*[val_loss] * (interval == "plateau"))
        row = {"epoch": epoch, "loss": total / 45, "val_loss": val_loss}
        expected.append(row | {"val_accuracy": (plain(x).argmax(1) == y).float().mean().item()})

    optimizer, scheduler = build(model)
    trainer = ripstop.Trainer(
        model,
        optimizer,
        F.cross_entropy,
        engines=4,
        scheduler=scheduler,
        scheduler_interval="epoch" if interval == "epoch" else "step",
        clip_norm=0.3,
    )
    history = trainer.fit(train_set, val_set, **FIT)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert history == trainer.history
    for row, plain_row in zip(history, expected, strict=True):
        assert {key: row[key] for key in plain_row} == pytest.approx(plain_row, rel=1e-5)


@pytest.mark.parametrize("explicit", [False, True])
def test_micro_batches_are_weighted_by_their_tokens(explicit):
    case, optimizer, _ = zoo.build("uneven_tokens")
    expected = train_plainly(copy.deepcopy(case.model), case.data, case.loss)
    trainer = ripstop.Trainer(
        case.model,
        optimizer,
        lambda logits, y: F.cross_entropy(logits.flatten(0, 1), y.flatten()),
        engines=4,
        weight_fn=case.weight if explicit else None,
    )
    history = trainer.fit(case.data, case.data, **FIT)
    torch.testing.assert_close(case.model.state_dict(), expected)
    val_loss = case.loss(case.model, case.data.tensors).item()
    assert history[-1]["val_loss"] == pytest.approx(val_loss, rel=1e-5)


def test_a_model_that_computes_its_own_loss_gets_mappings(model):
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = model

        def forward(self, inputs, labels):
            logits = self.net(inputs)
            return SimpleNamespace(loss=F.cross_entropy(logits, labels), logits=logits)

    data = zoo.points()
    expected = train_plainly(copy.deepcopy(model), data, zoo.classify)
    mappings = [{"inputs": x, "labels": y} for x, y in data]
    ripstop.Trainer(Wrapper(), zoo.sgd(model), engines=4).fit(mappings, mappings, **FIT)
    torch.testing.assert_close(model.state_dict(), expected)


def test_regression_has_no_accuracy(model):
    data = [(x, x[:3]) for x, _ in zoo.points()]
    expected = train_plainly(copy.deepcopy(model), data, lambda m, b: F.mse_loss(m(b[0]), b[1]))
    history = ripstop.Trainer(model, zoo.sgd(model), F.mse_loss, engines=4).fit(data, data, **FIT)
    torch.testing.assert_close(model.state_dict(), expected)
    assert history[0].keys() == {"epoch", "step", "loss", "val_loss"}


def test_lbfgs_equals_plain_lbfgs(model):
    data, plain = zoo.points(16, torch.float64), copy.deepcopy(model.double())
    options = {"max_iter": 3, "line_search_fn": "strong_wolfe"}
    optimizer = torch.optim.LBFGS(plain.parameters(), **options)

    def closure():
        optimizer.zero_grad()
        loss = zoo.classify(plain, data.tensors)
        loss.backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)
    lbfgs = torch.optim.LBFGS(model.parameters(), **options)
    ripstop.Trainer(model, lbfgs, F.cross_entropy, engines=4).fit(data, **FIT)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_callbacks_run_in_order_and_can_stop_training(model):
    calls = []

    class Recorder(ripstop.Callback):
        def on_step_end(self, trainer, step):
            calls.append(step.index)

        def on_eval_end(self, trainer, metrics):
            calls.append("eval")

        def on_epoch_end(self, trainer, epoch):
            calls.append(f"epoch {epoch}")
            if epoch == 1:
                trainer.stop()

        def on_train_end(self, trainer):
            calls.append("end")

    history = make_trainer(model, callbacks=[Recorder()]).fit(zoo.points(32), zoo.points(), **FIT)
    assert calls == [0, 1, "eval", "epoch 0", 2, 3, "eval", "epoch 1", "end"]
    assert len(history) == 2


def test_the_best_model_is_kept_while_training_gets_worse(model):
    snapshots = []

    class Spoiler(ripstop.Callback):
        def on_epoch_end(self, trainer, epoch):
            snapshots.append(copy.deepcopy(model.state_dict()))
            if epoch == 1:
                model[2].bias.data[0] += 100

    data = zoo.points()
    trainer = make_trainer(model, callbacks=[Spoiler()], keep_best="loss")
    history = trainer.fit(data, data, **FIT)
    assert (trainer.best.epoch, trainer.best.value) == (1, history[1]["val_loss"])
    torch.testing.assert_close(trainer.best.state_dict, snapshots[1], rtol=0, atol=0)


def test_the_best_accuracy_is_the_highest(model):
    trainer = make_trainer(model, keep_best="accuracy")
    history = trainer.fit(zoo.points(), zoo.points(), **FIT)
    assert trainer.best.value == max(row["val_accuracy"] for row in history)


def test_nothing_is_kept_without_validation_or_when_not_asked_for(model):
    for val_set, keep_best in [(None, "loss"), (zoo.points(), None)]:
        trainer = make_trainer(model, keep_best=keep_best)
        trainer.fit(zoo.points(), val_set, **FIT)
        assert trainer.best is None


def test_the_best_model_is_saved_beside_the_final_one(run_once):
    run = run_once("fine-tune", "fine_tune.py", workers=1)
    assert load_file(run.dir / "best.safetensors").keys() == run.weights().keys()


@pytest.mark.parametrize(
    ("name", "value"), [("scheduler_interval", "batch"), ("keep_best", "f1"), ("clip_norm", -1)]
)
def test_a_bad_option_is_named(model, name, value):
    with pytest.raises(ripstop.UsageError, match=name):
        make_trainer(model, **{name: value})


def test_pairs_need_a_loss_function(model):
    with pytest.raises(ripstop.UsageError, match="loss_fn"):
        ripstop.Trainer(model, zoo.sgd(model), engines=4).fit(zoo.points(), **FIT)


@pytest.mark.parametrize(
    "loss_fn",
    [
        partial(F.cross_entropy, ignore_index=1),
        nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2]), ignore_index=2),
        partial(F.cross_entropy, weight=torch.tensor([1.0, 5.0, 0.2])),
    ],
)
def test_the_default_weight_is_what_the_loss_divides_by(model, loss_fn):
    data = zoo.points()
    expected = train_plainly(copy.deepcopy(model), data, lambda m, b: loss_fn(m(b[0]), b[1]))
    ripstop.Trainer(model, zoo.sgd(model), loss_fn, engines=4).fit(data, **FIT)
    torch.testing.assert_close(model.state_dict(), expected)


def test_eval_every_validates_by_steps_and_at_the_end(model):
    data = zoo.points(64)
    history = make_trainer(model).fit(data, data, batch_size=4, max_steps=7, eval_every=3)
    rows = [(row["epoch"], row["step"], "val_loss" in row) for row in history]
    assert rows == [(0, 2, True), (0, 3, False), (1, 5, True), (1, 6, True)]
    assert history[-1]["val_loss"] == pytest.approx(zoo.classify(model, data.tensors).item())


def test_metrics_are_means_or_of_the_whole_validation_set(model):
    metrics = {"mean": lambda logits, _: logits.mean()}
    metrics |= {
        fn.__name__: ripstop.Metric(fn, gather=True) for fn in (workloads.f1, workloads.auc)
    }
    trainer, val_set = make_trainer(model, metrics=metrics, keep_best="f1"), zoo.points(23)
    history = trainer.fit(zoo.points(), val_set, **FIT)
    x, y = val_set.tensors
    with torch.no_grad():
        expected = {n: float(getattr(m, "fn", m)(model(x), y)) for n, m in metrics.items()}
    assert {name: history[-1][f"val_{name}"] for name in metrics} == pytest.approx(expected)
    assert history[-1].keys() & metrics.keys() == {"mean"}
    assert trainer.best.value == max(row["val_f1"] for row in history)
    again = trainer.evaluate(val_set, batch_size=4)
    assert {f"val_{name}": value for name, value in again.items()}.items() <= history[-1].items()


def test_alternating_steps_of_two_models_equal_a_plain_loop():
    def loss(models, batch):
        return F.cross_entropy(models[0](batch[0]) + models[1](batch[0]), batch[1])

    models, data = [zoo.mlp(), zoo.mlp()], zoo.points()
    plain = copy.deepcopy(models)
    optimizers = list(map(zoo.sgd, plain))
    for index, batch in enumerate(list(DataLoader(data, 16)) * 3):
        optimizers[index % 2].zero_grad()
        loss(plain, batch).backward()
        optimizers[index % 2].step()

    def step_fn(batch, step):
        step.backward(loss(models, batch), inputs=models[step.index % 2].parameters())

    ripstop.Trainer(models, list(map(zoo.sgd, models)), engines=4, step_fn=step_fn).fit(data, **FIT)
    torch.testing.assert_close(*([m.state_dict() for m in pair] for pair in (models, plain)))


def test_the_averaged_copy_follows_the_weights(model):
    biases = []

    class Recorder(ripstop.Callback):
        def on_step_end(self, trainer, step):
            biases.append(model[0].bias.detach().clone())

    moving, equal = (ripstop.AveragedWeights(model, decay=decay) for decay in (0.75, None))
    make_trainer(model, callbacks=[Recorder(), moving, equal]).fit(zoo.points(), **FIT)
    expected = reduce(lambda old, new: 0.75 * old + 0.25 * new, biases)
    torch.testing.assert_close(moving.model[0].bias, expected)
    torch.testing.assert_close(equal.model[0].bias, torch.stack(biases).mean(0))
    second = session.current().directory / "averaged-2.safetensors"
    wait_until(second.exists)
    assert torch.equal(load_file(second)["0.bias"], equal.model[0].bias)
    assert torch.equal(load_file(second.with_stem("averaged"))["0.bias"], moving.model[0].bias)


def test_early_stopping_waits_for_its_patience(model):
    scores = iter([1, 2, 2, 3, 3.05, 1, 9])
    trainer = make_trainer(
        model,
        metrics={"score": ripstop.Metric(lambda *_: next(scores), gather=True)},
        callbacks=[ripstop.EarlyStopping("score", patience=2, min_delta=0.1)],
    )
    assert len(trainer.fit(zoo.points(), zoo.points(), batch_size=4, epochs=9)) == 6


@pytest.mark.parametrize(
    ("options", "fit", "message"),
    [
        ({}, {"train_set": [(1, 2, 3)]}, "list of 3.*collate_fn"),
        ({}, {"eval_every": 2}, "eval_every needs a validation"),
        ({"callbacks": [ripstop.EarlyStopping()]}, {}, "EarlyStopping needs a validation"),
        ({"step_fn": lambda *_: (1, 2)}, {}, "step_fn must return"),
        ({"callbacks": [ripstop.EarlyStopping("f1")]}, {"val_set": zoo.points()}, "'f1'.*accuracy"),
    ],
)
def test_a_mistake_in_a_fit_is_explained(model, options, fit, message):
    with pytest.raises(ripstop.UsageError, match=message):
        make_trainer(model, **options).fit(**{"train_set": zoo.points(), "batch_size": 4} | fit)


@pytest.mark.parametrize("through_step", [False, True])
def test_a_step_function_may_return_the_number_that_it_has_backpropagated(model, through_step):
    def step_fn(batch, step):
        loss = zoo.classify(model, batch)
        step.backward(loss) if through_step else loss.backward()
        return loss.item()

    data = zoo.points(16)
    expected = zoo.classify(model, data.tensors).item()
    (row,) = make_trainer(model, step_fn=step_fn).fit(data, batch_size=4)
    assert row["loss"] == pytest.approx(expected)


def test_a_monitor_sees_each_step_and_each_evaluation(model):
    seen, data = [], zoo.points(16)

    class Twice(ripstop.Callback):
        def on_epoch_end(self, trainer, epoch):
            trainer.evaluate(data, batch_size=4)

    class Recorder(ripstop.Monitor):
        def on_step(self, event):
            seen.append((event["event"], event["step"]))

        on_eval = on_step

    trainer = make_trainer(model, callbacks=[Twice()], monitors=[Recorder()])
    trainer.fit(data, data, batch_size=4, epochs=2)
    assert seen == [("step", 0), *[("eval", 1)] * 2, ("step", 1), *[("eval", 2)] * 2]
