"""Samplers, streams and limits, in one process."""

import itertools

import pytest
import torch
import zoo
from torch.utils.data import BatchSampler, IterableDataset, RandomSampler

import ripstop
from workloads import Shard

pytestmark = pytest.mark.usefixtures("in_process")


class Numbers(Shard):
    def sample(self, x):
        return 100 * self.number + self.position - 1


def numbers(*lengths, starts=None):
    return ripstop.Stream(lambda engine, _: Numbers(engine, lengths[engine], starts))


class Watcher:
    """A job that only looks at its batches."""

    def __init__(self, engines=2):
        self.model = zoo.mlp()
        self.job = ripstop.Job(self.model, zoo.sgd(self.model), engines=engines, seed=0)
        self.ends = []

    def batches(self, data, **options):
        seen = []
        for step in self.job.steps(data, **options):
            seen.append([batch.tolist() for batch in step])
            self.ends.append((step.epoch, step.ends_epoch, step.is_last))
        return seen


def test_a_sampler_decides_the_order_and_the_length():
    options = {"batch_size": 2, "sampler": [4, 4, 0, 9, 1]}
    assert Watcher().batches(range(10), **options) == [[[4, 4], [0, 9]], [[1]]]
    assert ripstop.steps_per_epoch(range(10), engines=2, **options) == 2


def test_a_batch_sampler_makes_the_micro_batches():
    options = {"batch_sampler": [[3], [1, 2, 0], [5, 4]]}
    assert Watcher().batches(range(6), **options) == [[[3], [1, 2, 0]], [[5, 4]]]
    assert Watcher().batches(range(6), drop_last=True, **options) == [[[3], [1, 2, 0]]]
    assert ripstop.steps_per_epoch(range(6), engines=2, **options) == 2


def test_a_sampler_is_drawn_under_the_seed_and_the_epoch():
    options = {"batch_sampler": BatchSampler(RandomSampler(range(20)), 10, False), "epochs": 2}
    first, second = seen = Watcher().batches(range(20), **options)
    assert first != second
    torch.manual_seed(77)
    assert Watcher().batches(range(20), **options) == seen


def test_shards_may_end_unevenly_and_each_sample_comes_once():
    watcher = Watcher(3)
    epoch = [[[0, 1], [200, 201]], [[2], [202, 203]], [[204, 205]]]
    assert watcher.batches(numbers(3, 0, 6), batch_size=2, epochs=2) == epoch * 2
    assert watcher.ends == [(e, s == 2, (e, s) == (1, 2)) for e in range(2) for s in range(3)]


def test_drop_last_drops_the_short_end_of_each_shard():
    seen = Watcher().batches(numbers(3, 5), batch_size=2, drop_last=True)
    assert seen == [[[0, 1], [100, 101]], [[102, 103]]]


@pytest.mark.parametrize("loader_workers", [0, 2])
def test_a_second_call_reads_on_from_the_position(loader_workers):
    watcher, starts = Watcher(), []
    stream, options = numbers(50, 50, starts=starts), {"loader_workers": loader_workers}
    watcher.batches(stream, batch_size=2, max_steps=10, **options)
    starts.clear()
    assert watcher.batches(stream, batch_size=2, max_steps=1, **options) == [[[20, 21], [120, 121]]]
    assert loader_workers or starts[-2:] == [20, 20]
    assert watcher.batches(stream, batch_size=1, max_steps=1, **options) == [[[22], [122]]]
    assert watcher.batches(numbers(9, 9), batch_size=1, max_steps=1) == [[[0], [100]]]


def test_a_stream_is_evaluated_shard_by_shard():
    job, stream = Watcher(3).job, numbers(3, 0, 2)
    gathered = job.evaluate(stream, lambda batch: {"n": batch}, batch_size=2, gather=True)
    assert gathered["n"].tolist() == [0, 1, 2, 200, 201]
    assert job.evaluate(stream, lambda batch: {"n": batch}, batch_size=2) == {"n": 404 / 5}


def test_max_steps_crosses_epochs_unless_they_end_first():
    watcher = Watcher()
    assert len(watcher.batches(range(8), batch_size=2, max_steps=5)) == 5
    assert watcher.ends[-2:] == [(1, True, False), (2, False, True)]
    assert len(watcher.batches(range(8), batch_size=2, max_steps=5, epochs=1)) == 2
    assert watcher.batches(range(8), batch_size=2, max_steps=0) == []


def test_engines_may_change_by_epoch():
    seen = Watcher(lambda epoch: 1 + 2 * epoch).batches(range(6), batch_size=2, epochs=2)
    assert list(map(len, seen)) == [1, 1, 1, 3]


def test_loader_processes_see_what_changes_between_epochs():
    data, watcher, seen = [0, 0, 0, 0], Watcher(), []
    for step in watcher.job.steps(data, batch_size=1, epochs=3, loader_workers=1):
        seen += [batch.item() for batch in step]
        if step.ends_epoch:
            data[:] = [step.epoch + 1] * 4
    assert seen == [0] * 4 + [1] * 4 + [2] * 4


class Plain(IterableDataset):
    def __iter__(self):
        return iter(range(9))


class Forgetful(Numbers):
    def load_state_dict(self, state):
        pass


class Unstorable(Numbers):
    def state_dict(self):
        return {"file": object()}


class Endless:
    def __iter__(self):
        return itertools.repeat(0)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (Plain(), {}, r"ripstop\.Stream\(lambda"),
        (ripstop.Stream(lambda *_: Plain()), {}, "Plain, which cannot save its position"),
        (ripstop.Stream(lambda e, _: Forgetful(e, 9)), {}, "other samples after load_state_dict"),
        (ripstop.Stream(lambda e, _: Unstorable(e, 9)), {}, "stream's state_dict.file"),
        (numbers(0, 0), {}, "stream is empty"),
        (numbers(1, 1), {"drop_last": True}, "drop_last"),
        (numbers(4, 4), {"sampler": [0]}, "no indices"),
        (range(4), {"sampler": [0, 4]}, "index 4.*4 samples"),
        (range(4), {"sampler": [-1]}, "whole numbers"),
        (range(4), {"sampler": [[0, 1]]}, "whole numbers"),
        (range(4), {"sampler": []}, "no samples"),
        (range(4), {"sampler": iter([0])}, "anew"),
        (range(4), {"sampler": Endless()}, "endless"),
        (range(4), {"batch_sampler": [[0]]}, "Drop batch_size"),
        (range(4), {"batch_sampler": [[0], []], "batch_size": None}, "empty batch"),
        (range(4), {"batch_sampler": [0, 1], "batch_size": None}, "lists of indices"),
        (range(4), {"batch_size": None}, "batch_size"),
        (range(4), {"max_steps": -1}, "max_steps"),
    ],
)
def test_bad_data_gets_a_message(data, options, message):
    with pytest.raises(ripstop.UsageError, match=message):
        Watcher().batches(data, **{"batch_size": 2} | options)


def test_a_bad_engine_count_names_its_epoch():
    with pytest.raises(ripstop.UsageError, match=r"engines\(1\)"):
        Watcher(lambda epoch: 1 - epoch).batches(range(4), batch_size=1, epochs=2)
