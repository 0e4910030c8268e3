"""`horovod.torch.elastic` with real signals, and `horovod.run`."""

import itertools
import os
import re

import pytest
import torch
from torch.utils.data import DataLoader

from launching import FAKE_SSH
from ripstop.compat import horovod
from ripstop.compat.horovod.common import basics
from ripstop.compat.horovod.torch.elastic import ElasticSampler

SAMPLES = 61

TRAIN = f"""
    import horovod.torch as hvd
    import torch

    if (shared / "killed").exists():
        wait_for("trained-without")
    hvd.init()
    torch.manual_seed(0)
    x, y = torch.randn({SAMPLES}, 3), torch.randn({SAMPLES}, 1)
    torch.manual_seed(int(os.environ["RIPSTOP_LAUNCH_WORKER"]))
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    sampler = hvd.elastic.ElasticSampler(range({SAMPLES}))
    loader = torch.utils.data.DataLoader(range({SAMPLES}), batch_size=2, sampler=sampler)
    state = hvd.elastic.TorchState(
        model, optimizer, sampler=sampler, schedule=schedule, epoch=0, steps=[], loss=None
    )
    resets = []
    state.register_reset_callbacks([lambda: resets.append(hvd.size())])

    @hvd.elastic.run
    def train(state):
        for state.epoch in range(state.epoch, 2):
            sampler.set_epoch(state.epoch)
            for index, batch in enumerate(loader):
                state.loss = torch.nn.functional.mse_loss(model(x[batch]), y[batch])
                state.loss.backward()
                if len(state.steps) == 3 and hvd.rank() == 0 and not (shared / "killed").exists():
                    tell("killed")
                    os.kill(os.getpid(), signal.SIGKILL)
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
                sampler.record_batch(index, len(batch))
                state.steps.append([state.epoch, hvd.allgather_object(batch.tolist())])
                if len(state.steps) % 2 == 0:
                    state.commit()
                while len(state.steps) == 7 and hvd.size() == 2:
                    tell("trained-without")
                    time.sleep(0.02)
                    state.check_host_updates()

    train(state)
    report(steps=state.steps, weights=model.weight.tolist(), resets=resets)
"""

# No torch, for the cases that are about the launcher. `step` runs until the file "done" exists.
COUNT = """
from horovod.common import basics as hvd, elastic, objects

worker = int(os.environ["RIPSTOP_LAUNCH_WORKER"])
hvd.init()
state = elastic.ObjectState(founder=worker, rosters=[])

@elastic.run
def train(state):
    while not objects.broadcast_object((shared / "done").exists()):
        roster = objects.allgather_object(worker)
        if roster not in state.rosters[-1:]:
            state.rosters.append(roster)
        state.commit()
        tell("-".join(map(str, ["roster", *roster])))
        {step}
        time.sleep(0.01)

train(state)
report(founder=state.founder, rosters=state.rosters)
"""


def counting(launch, step="pass"):
    return launch.script(COUNT.format(step=step))


def finish_at(run, roster):
    run.wait_for(roster)
    (run.scratch.parent / "done").touch()
    return run.finish().reports()


def plain_weights(steps):
    torch.manual_seed(0)
    x, y = torch.randn(SAMPLES, 3), torch.randn(SAMPLES, 1)
    torch.manual_seed(1)
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for _, batches in steps:
        optimizer.zero_grad()
        losses = [torch.nn.functional.mse_loss(model(x[batch]), y[batch]) for batch in batches]
        torch.stack(losses).mean().backward()
        optimizer.step()
        schedule.step()
    return model.weight.detach()


def test_training_loses_rank_0_and_gains_a_worker_and_uses_each_sample_once(launch):
    run = launch("-np", 3, "--min-np", 2, launch.script(TRAIN)).finish()
    first, second, newcomer = run.reports()
    assert run.stderr.splitlines() == [
        "ripstop: rank 0 was killed by SIGKILL.",
        "ripstop: going on with 2 workers.",
        "ripstop: going on with 3 workers.",
    ]
    assert (first.pop("resets"), second.pop("resets"), newcomer.pop("resets")) == (
        [2, 3],
        [2, 3],
        [],
    )
    assert first == second == newcomer
    steps = first["steps"]
    assert [len(batches) for _, batches in steps[:8]] == [3, 3, 2, 2, 2, 2, 2, 3]
    for epoch in (0, 1):
        batches = [batch for at, step in steps if at == epoch for batch in step]
        assert sorted(itertools.chain(*batches)) == list(range(SAMPLES))
    torch.testing.assert_close(torch.tensor(first["weights"]), plain_weights(steps))


def test_discovery_grows_the_job_and_moves_it_to_other_hosts_with_its_state(launch):
    def offer(text):
        (launch.folder / "draft").write_text(text)
        (launch.folder / "draft").replace(launch.folder / "hosts")

    (discover := launch.folder / "find hosts").write_text('cat "$TEST_SHARED/hosts"\n')
    discover.chmod(0o755)
    offer("localhost:1\n")
    flags = ["--min-np", 1, "--max-np", 2, "--host-discovery-script", discover]
    run = launch(*flags, "--network-interface", "lo", counting(launch), RIPSTOP_SSH=FAKE_SSH)
    run.wait_for("roster-1")
    offer("localhost:3\n")
    run.wait_for("roster-1-2")
    offer("localhost:many\n")
    run.wait_until(lambda: "line 1: slots must be" in run.stderr)
    offer("node-b\n")
    rosters = [[1], [1, 2], [1, 2, 3], [3]]
    (report,) = finish_at(run, "roster-3")
    assert report["founder"] == 1
    assert report["rosters"] in (rosters, [[1], [1, 2], [3]])


def test_a_frozen_worker_is_evicted_and_the_rest_wait_for_its_replacement(launch):
    script = counting(launch, "if worker == 2: os.kill(os.getpid(), signal.SIGSTOP)")
    run = launch("--min-np", 2, "--evict-after", 3, script)
    assert finish_at(run, "roster-1-3") == [{"founder": 1, "rosters": [[1, 2], [1, 3]]}] * 2
    assert "rank 1 has fallen silent" in run.stderr


def test_the_job_goes_on_without_a_lost_host_and_takes_it_back(launch):
    script = counting(launch, "if worker == 2: os.kill(os.getppid(), signal.SIGKILL)")
    (discover := launch.folder / "discover").write_text(
        '#!/bin/sh\necho localhost; [ ! -e "$TEST_SHARED/roster-1" ] || echo 127.0.0.1\n'
    )
    discover.chmod(0o755)
    flags = ["--host-discovery-script", discover, "--blacklist-cooldown-range", 0.1, 1]
    run = launch(*flags, "--network-interface", "lo", script)
    assert finish_at(run, "roster-1-3")[1]["founder"] == 1
    assert "rank 1 was lost with 127.0.0.1" in run.stderr


@pytest.mark.parametrize(
    ("flags", "step", "words"),
    [
        ("--min-np 1", "raise ValueError('a bug')", "no worker that has the state is left"),
        ("--min-np 2", "assert worker == 1, 'a bug'", "needs 2 workers, but has only 1 left"),
        ("--min-np 1 --reset-limit 0", "assert worker == 1, 'a bug'", "--reset-limit 0"),
    ],
)
def test_a_job_that_cannot_go_on_fails_with_one_traceback(launch, flags, step, words):
    run = launch("-np", 2, *flags.split(), counting(launch, step)).finish(1)
    assert len(re.findall("Error: a bug", run.stderr)) == 1
    assert words in run.stderr.splitlines()[-1]


def test_a_script_that_cannot_start_does_not_wait_for_more_slots(launch):
    flags = ["--host-discovery-script", "echo localhost:2", "--network-interface", "lo"]
    assert "no worker is left" in launch(*flags, "false").finish(1).stderr


def test_ranks_that_disagree_do_not_reset_for_ever(launch):
    script = counting(launch, "objects.broadcast_object(0, root_rank=hvd.rank(), name='mine')")
    run = launch("--min-np", 2, script).finish(1)
    assert re.search("HorovodInternalError: .*mine", run.stderr)


def epoch_with_changes(monkeypatch, samples, batch_size, sizes, **options):
    """Each of `sizes` but the last takes one step, from the last one's state. Returns all steps."""
    saved, steps = ElasticSampler(range(samples)).state_dict(), []
    for turn, size in enumerate(sizes, 1):
        shares, states = [], []
        for rank in range(size):
            monkeypatch.setattr(basics, "rank", lambda rank=rank: rank)
            monkeypatch.setattr(basics, "size", lambda size=size: size)
            sampler = ElasticSampler(range(samples))
            sampler.load_state_dict(saved)
            loader = DataLoader(
                range(samples), batch_size, sampler=sampler, collate_fn=list, **options
            )
            batches = list(loader)
            assert len(batches) == len(loader)
            shares.append(batches if turn == len(sizes) else batches[:1])
            for index, batch in enumerate(shares[-1]):
                sampler.record_batch(index, len(batch))
            states.append(sampler.state_dict())
        assert all(state == states[0] for state in states)
        saved = states[0]
        steps += zip(*shares, strict=True)
    return [index for step in steps for batch in step for index in batch]


@pytest.mark.parametrize("sizes", [[3], [3, 2], [4, 3, 2], [3, 3, 1]])
def test_the_sampler_gives_each_sample_once_and_each_rank_as_many_batches(monkeypatch, sizes):
    for samples, batch_size in itertools.product(range(4, 50), (2, 3, 8)):
        used = epoch_with_changes(monkeypatch, samples, batch_size, sizes)
        assert sorted(used) == list(range(samples)), (samples, batch_size)


def test_the_sampler_drops_or_pads_only_the_last_step(monkeypatch):
    for samples in range(12, 30):
        used = epoch_with_changes(monkeypatch, samples, 2, [3, 2], drop_last=True)
        assert len(set(used)) == len(used) == samples - (samples - 6) % 4
        used = epoch_with_changes(monkeypatch, samples, 1, [3, 2])
        assert (len(set(used)), len(used)) == (samples, samples + (samples - 3) % 2)


def test_each_epoch_has_its_own_order_and_begins_anew(monkeypatch):
    monkeypatch.setattr(basics, "rank", lambda: 0)
    monkeypatch.setattr(basics, "size", lambda: 1)
    sampler = ElasticSampler(range(20))
    first = list(sampler)
    sampler.record_batch(0, 8)
    sampler.load_state_dict(sampler.state_dict())
    sampler.set_epoch(0)
    assert list(sampler) == first[8:]
    sampler.record_batch(1, 8)
    sampler.set_epoch(0)
    assert list(sampler) == first
    sampler.set_epoch(1)
    assert list(sampler) != first
    assert sorted(sampler) == list(ElasticSampler(range(20), shuffle=False)) == list(range(20))


def test_a_peek_at_the_loader_loses_no_progress(monkeypatch):
    monkeypatch.setattr(basics, "rank", lambda: 0)
    monkeypatch.setattr(basics, "size", lambda: 1)
    sampler = ElasticSampler(range(20))
    loader = DataLoader(range(20), 2, sampler=sampler)
    sampler.load_state_dict({"epoch": 3, "processed_num": 4})
    next(iter(loader))
    sampler.set_epoch(3)
    for index, _ in enumerate(loader):
        next(iter(loader))
        sampler.record_batch(index, 2)
        assert sampler.processed_num == 6 + 2 * index


def test_run_takes_hosts_and_elastic_keywords(monkeypatch, tmp_path):
    def work():
        from horovod.common import basics

        basics.init()
        return (
            basics.local_rank(),
            basics.cross_rank(),
            basics.cross_size(),
            basics.is_homogeneous(),
        )

    monkeypatch.chdir(tmp_path)
    results = horovod.run(work, num_proc=3, hosts="localhost:2,127.0.0.1:1")
    assert results == [(0, 0, 2, False), (1, 0, 1, False), (0, 1, 2, False)]
    assert horovod.run(work, min_np=2) == [(0, 0, 1, True), (1, 0, 1, True)]


def test_run_returns_each_ranks_result_or_raises_the_first_traceback():
    def work(offset, *, fails):
        from horovod.common import basics, objects

        basics.init()
        assert not (fails and basics.rank() == 1), "the cause"
        return basics.rank(), objects.allgather_object(basics.rank() + offset), os.getpid()

    results = horovod.run(work, args=(10,), kwargs={"fails": False}, num_proc=2)
    assert [result[:2] for result in results] == [(0, [10, 11]), (1, [10, 11])]
    assert len({os.getpid(), *(result[2] for result in results)}) == 3
    with pytest.raises(RuntimeError, match=r"(?s)rank 1 failed.*AssertionError: the cause"):
        horovod.run(work, (0,), {"fails": True}, np=2)
    with pytest.raises(TypeError, match="'ranks'"):
        horovod.run(work, ranks=2)
