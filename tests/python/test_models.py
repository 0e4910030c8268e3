"""Each case of the zoo equals plain PyTorch, and keeps its bits whatever the workers do."""

import pytest
import torch
import zoo
from torch.utils.data import DataLoader

from harness import Fault, assert_same_bits, muster


@pytest.fixture
def expected(run_once):
    return run_once("zoo", "train_zoo.py", cases=list(zoo.CASES))


def weights(run, name):
    return torch.load(run.scratch / f"{name}.pt")


def assert_same_cases(run, expected, names):
    for name in names:
        assert_same_bits(weights(run, name), weights(expected, name), name)
    digests = {note["case"]: note["digest"] for note in expected.notes("digest")}
    assert not [note for note in run.notes("digest") if note["digest"] != digests[note["case"]]]


def backward_in_micro_batches(case, x, y):
    before = {name: buffer.clone() for name, buffer in case.model.named_buffers()}
    after = []
    for batch in zip(x.split(case.batch_size), y.split(case.batch_size), strict=True):
        case.model.load_state_dict(before, strict=False)
        (case.loss(case.model, batch) * len(batch[0]) / len(x)).backward()
        after.append({name: buffer.clone() for name, buffer in case.model.named_buffers()})
    case.model.load_state_dict(after[0], strict=False)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", [name for name in zoo.CASES if name not in zoo.RANDOM])
def test_equals_a_plain_loop_within_rounding(expected, name):
    case, optimizer, scheduler = zoo.build(name)
    for _ in range(zoo.EPOCHS):
        for batch in DataLoader(case.data, batch_size=case.batch_size * case.engines):
            optimizer.zero_grad()
            if name in zoo.NORMALISED:
                backward_in_micro_batches(case, *batch)
                optimizer.step()
            else:
                loss = case.loss(case.model, batch)
                loss.backward()
                zoo.update(optimizer, scheduler, loss.item())
    torch.testing.assert_close(
        weights(expected, name), case.model.state_dict(), rtol=case.tolerance, atol=case.tolerance
    )


@pytest.mark.parametrize("workers", [2, 3, 5])
def test_bits_are_the_same_on_any_number_of_workers(start, expected, workers):
    run = start("train_zoo.py", workers=workers, cases=list(zoo.MODELS)).finish()
    assert_same_cases(run, expected, zoo.MODELS)
    assert {event["workers"] for event in run.events("step")} == {workers}
    assert not run.causes()


def test_every_model_is_handed_to_a_joiner_exactly(start, expected):
    faults = []
    for name in zoo.MODELS:
        faults += [Fault("kill", f"{name} compute", 0), muster(1, f"{name} update")]
    run = start("train_zoo.py", workers=2, cases=list(zoo.MODELS), faults=faults).finish()
    assert_same_cases(run, expected, zoo.MODELS)
    assert run.causes() == ["died"] * len(zoo.MODELS)


@pytest.mark.parametrize("group", ["MODELS", "OPTIMIZERS", "SCHEDULERS"])
def test_every_case_resumes_exactly_from_a_checkpoint(start, expected, group):
    names = list(getattr(zoo, group))
    step = 2 if group == "MODELS" else 5
    faults = [Fault("kill", f"{name} update", step) for name in names]
    run = start("train_zoo.py", workers=1, cases=names, faults=faults, checkpoint_every=2).finish()
    assert_same_cases(run, expected, names)
    assert len(run.events("rollback")) == len(names)
    assert all(event["step"] > 0 for event in run.events("rollback"))
