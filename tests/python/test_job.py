"""`Job` in one process: the data, the randomness, the gradient and wrong use."""

import copy
import random
import re

import numpy as np
import pytest
import torch
import zoo
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset

import ripstop

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def model():
    ripstop.seed(0)
    return zoo.mlp()


def make_job(model, **options):
    return ripstop.Job(model, zoo.sgd(model), **{"engines": 3} | options)


def batches(model, data, *, seed=0, **options):
    """The micro-batches of each step."""
    seen = []
    for step in make_job(model, seed=seed).steps(data, **options):
        seen.append([])
        for batch in step:
            seen[-1].append(batch.tolist())
            step.backward(model(torch.ones(6)).sum())
    return seen


def draw():
    return torch.tensor([torch.rand(1).item(), np.random.rand(), random.random()], dtype=float)


class Draws(Dataset):
    def __len__(self):
        return 13

    def __getitem__(self, index):
        return draw()


def test_unshuffled_samples_come_in_order_and_nothing_is_padded(model):
    seen = batches(model, range(9), batch_size=2, epochs=1, shuffle=False)
    assert seen == [[[0, 1], [2, 3], [4, 5]], [[6, 7], [8]]]
    assert ripstop.steps_per_epoch(range(9), batch_size=2, engines=3) == 2


def test_the_order_depends_on_the_seed_and_the_epoch(model):
    seen = batches(model, range(30), batch_size=10, epochs=2)
    first, second = (np.ravel(step).tolist() for step in seen)
    assert sorted(first) == sorted(second) == list(range(30))
    assert first != second
    assert batches(model, range(30), batch_size=10, epochs=2) == seen
    assert batches(model, range(30), batch_size=10, epochs=2, seed=1) != seen


def test_drop_last_and_collate_fn(model):
    seen = batches(
        model,
        range(14),
        batch_size=2,
        epochs=2,
        shuffle=False,
        drop_last=True,
        collate_fn=lambda samples: torch.tensor(sum(samples)),
    )
    assert seen == [[1, 5, 9], [13, 17, 21]] * 2


def test_augmentation_differs_for_every_sample_and_epoch_also_in_loader_processes(model):
    seen = batches(model, Draws(), batch_size=2, epochs=2)
    values = [value for step in seen for batch in step for sample in batch for value in sample]
    assert len(set(values)) == len(values) == 2 * 13 * 3
    assert batches(model, Draws(), batch_size=2, epochs=2, loader_workers=2) == seen


def test_every_micro_batch_and_update_draws_other_numbers(model):
    values = []
    for step in make_job(model).steps(zoo.points(24), batch_size=4, epochs=2):
        values += draw().tolist()
        for batch in step:
            values += draw().tolist()
            step.backward(zoo.classify(model, batch))
        values += draw().tolist()
    assert len(set(values)) == len(values) == 4 * 5 * 3


def test_steps_and_epochs_count_on_across_calls(model):
    job, data, seen = make_job(model), zoo.points(20), []
    for _ in range(2):
        for step in job.steps(data, batch_size=4, epochs=1):
            for batch in step:
                step.backward(zoo.classify(model, batch))
            seen.append((step.index, step.epoch, step.ends_epoch))
    assert seen == [(0, 0, False), (1, 0, True), (2, 1, False), (3, 1, True)]


def test_gradient_loss_and_metrics_are_those_of_the_whole_batch(model):
    data, plain = zoo.points(11), copy.deepcopy(model)
    x, y = data.tensors
    loss = F.cross_entropy(plain(x), y) + plain(x).square().mean()
    loss.backward()
    for step in make_job(model).steps(data, batch_size=4, epochs=1):
        for inputs, targets in step:
            step.backward(F.cross_entropy(model(inputs), targets))
            step.backward(model(inputs).square().mean())
            step.record(mean=inputs.mean())
        assert step.loss == pytest.approx(loss.item())
        assert step.metrics["mean"] == pytest.approx(x.mean().item(), abs=1e-6)
        for actual, expected in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(actual.grad, expected.grad)


def test_a_plain_backward_counts_like_that_of_the_step(model):
    data, plain = zoo.points(11), copy.deepcopy(model)
    zoo.classify(plain, data.tensors).backward()
    for step in make_job(model).steps(data, batch_size=4, epochs=1):
        for batch in step:
            zoo.classify(model, batch).backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))


def test_an_unused_parameter_has_no_gradient():
    case, optimizer, _ = zoo.build("unused")
    used = []
    job = ripstop.Job(case.model, optimizer, engines=4)
    for step in job.steps(case.data, batch_size=4, epochs=1, shuffle=False):
        for batch in step:
            step.backward(zoo.classify(case.model, batch))
        assert case.model.idle[0].weight.grad is None
        used.append(case.model.rare[0].weight.grad is not None)
    assert used == [True, False, True]


def test_a_step_without_weight_leaves_no_gradient(model):
    for step in make_job(model).steps(zoo.points(24), batch_size=4, epochs=1):
        for batch in step:
            scale, weight = (float("nan"), 0) if step.index else (1, 1)
            step.backward(zoo.classify(model, batch) * scale, weight=weight)
        assert all((p.grad is None) == (step.index == 1) for p in model.parameters())


def test_evaluate_counts_each_sample_once_and_gathers_in_order(model):
    job, data = make_job(model), zoo.points(23)
    x, y = data.tensors
    means = job.evaluate(data, lambda batch: {"loss": zoo.classify(model, batch)}, batch_size=4)
    assert means["loss"] == pytest.approx(F.cross_entropy(model(x), y).item())
    for loader_workers in (0, 1):
        gathered = job.evaluate(
            data,
            lambda batch: {"logits": model(batch[0]), "y": batch[1]},
            batch_size=4,
            gather=True,
            loader_workers=loader_workers,
        )
        torch.testing.assert_close(gathered, {"logits": model(x), "y": y})


def test_evaluate_restores_modes_and_random_state():
    model = zoo.mlp(nn.Dropout(), nn.BatchNorm1d(9).eval())
    job, data = make_job(model), zoo.points()
    modes = [module.training for module in model.modules()]

    def score(batch):
        assert not any(module.training for module in model.modules())
        assert not torch.is_grad_enabled()
        return {"noise": draw().sum()}

    ripstop.seed(4)
    expected = draw()
    ripstop.seed(4)
    job.evaluate(data, score, batch_size=4)
    assert torch.equal(draw(), expected)
    assert [module.training for module in model.modules()] == modes


@pytest.mark.parametrize("before", [True, False])
def test_training_can_go_on_after_a_break(model, before):
    job, data, seen = make_job(model), zoo.points(), []
    for last in (1, 3):
        for step in job.steps(data, batch_size=4, epochs=2):
            if before and step.index > last:
                break
            for batch in step:
                step.backward(zoo.classify(model, batch))
            seen.append(step.index)
            if not before and step.index == last:
                break
    assert seen == [0, 1, 2, 3]


def test_digest_sees_a_single_bit(model):
    digest = ripstop.digest(model)
    assert re.fullmatch("[0-9a-f]{64}", digest)
    assert ripstop.digest(copy.deepcopy(model)) == digest
    model[2].bias.data.view(torch.int32)[-1] ^= 1
    assert ripstop.digest(model) != digest


def test_errors_share_one_base():
    for error in ("UsageError", "MismatchError", "StorageError", "JobFailed"):
        assert issubclass(getattr(ripstop, error), ripstop.RipstopError)
    assert issubclass(ripstop.UsageError, ValueError)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("engines", 0),
        ("engines", 2.5),
        ("seed", -1),
        ("checkpoint_every", 0),
        ("state", {"thing": object()}),
    ],
)
def test_a_bad_job_option_is_named(model, name, value):
    with pytest.raises(ripstop.UsageError, match=name):
        make_job(model, **{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [("batch_size", 0), ("epochs", -1), ("loader_workers", -1)],
)
def test_a_bad_steps_option_is_named(model, name, value):
    with pytest.raises(ripstop.UsageError, match=name):
        batches(model, range(9), **{"batch_size": 2, "epochs": 1, name: value})


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [([], {}, "empty"), (range(3), {"drop_last": True}, "drop_last"), (iter([1]), {}, "len")],
)
def test_data_that_gives_no_step_is_refused(model, data, options, message):
    with pytest.raises(ripstop.UsageError, match=message):
        batches(model, data, batch_size=2, epochs=1, **options)


def leave_the_inner_loop(step, loss):
    for batch in step:
        step.backward(loss(batch))
        break


def skip_the_inner_loop(step, loss):
    pass


def call_backward_after_the_inner_loop(step, loss):
    for batch in step:
        step.backward(loss(batch))
    step.backward(loss(batch))


def give_a_negative_weight(step, loss):
    for batch in step:
        step.backward(loss(batch), weight=-1)


@pytest.mark.parametrize(
    "mistake",
    [
        leave_the_inner_loop,
        skip_the_inner_loop,
        call_backward_after_the_inner_loop,
        give_a_negative_weight,
    ],
)
def test_a_mistake_in_the_loop_is_an_error(model, mistake):
    with pytest.raises(ripstop.UsageError):
        for step in make_job(model).steps(zoo.points(), batch_size=4, epochs=1):
            mistake(step, lambda batch: zoo.classify(model, batch))


def test_a_gradient_that_the_script_keeps_is_not_overwritten(model):
    kept = []
    for step in make_job(model).steps(zoo.points(), batch_size=4):
        for batch in step:
            step.backward(zoo.classify(model, batch))
        kept.append((model[0].weight.grad.view(-1), model[0].weight.grad.flatten().clone()))
    assert len(kept) == 4
    assert all(torch.equal(*pair) for pair in kept)


def test_a_break_ends_the_call_though_a_variable_holds_the_steps(model):
    job, data = make_job(model), zoo.points()
    steps = job.steps(data, batch_size=4)
    for step in steps:
        for batch in step:
            step.backward(zoo.classify(model, batch))
        break
    other = make_job(model)  # It could not begin within the first one's loop.
    assert other.evaluate(data, lambda _: {"one": 1}, batch_size=9) == {"one": 1}


def test_an_optimizer_in_state_is_refused(model):
    with pytest.raises(ripstop.UsageError, match="lists of models and optimizers"):
        make_job(model, state={"other": zoo.sgd(zoo.mlp())})
