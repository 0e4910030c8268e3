"""The device path. With `--devices cpu:0` the code that sums on a GPU runs on CPU tensors."""

from collections import OrderedDict, namedtuple

import pytest
import torch
from torch import nn

import ripstop
from harness import Fault, assert_same_bits, muster
from ripstop import devices
from several_hosts import assert_whole

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def test_sums_by_torch_operations_have_the_cores_bits_whoever_is_lost(start, undisturbed):
    faults = [muster(1), Fault("kill", "computed", 9), muster(12), Fault("freeze", "loss", 20)]
    flags = ["--devices", "cpu:0,cpu:0,cpu:0", "--evict-after", 1]
    run = start(workers=3, flags=flags, faults=[*faults, muster(23), Fault("hold", "update", 30)])
    with run.held_at(run.faults[-1]):
        assert [worker["device"] for worker in run.status()["workers"]] == ["cpu:0"] * 3
    assert_whole(run.finish(), undisturbed)
    assert run.causes() == ["died", "frozen"]


class Mixed(nn.Module):
    """Parameters of every type and layout, one of them unused and one used only at times."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 4, sparse=True)
        self.narrow = nn.Parameter(torch.randn(4).bfloat16())
        self.wide = nn.Parameter(torch.randn(4).double())
        self.phase = nn.Parameter(torch.randn(4, dtype=torch.complex64))
        self.turned = nn.Parameter(torch.randn(3, 4).t())
        self.rare = nn.Parameter(torch.randn(()))
        self.unused = nn.Parameter(torch.randn(2))

    def forward(self, index):
        x = self.table(index) * self.narrow * self.phase.abs() * self.wide.float()
        return (x @ self.turned).square().mean() + (self.rare if 3 in index else 0)


def gradients_of_mixed():
    ripstop.seed(1)
    model = Mixed()
    job = ripstop.Job(model, torch.optim.SGD(model.parameters(), lr=0.1), engines=5)
    for step in job.steps(list(range(9)), batch_size=2, shuffle=False):
        for index in step:
            step.backward(model(index), weight=0 if 7 in index else 0.3 * len(index))
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def test_every_kind_of_gradient_is_summed_as_by_the_core(in_process, monkeypatch):
    monkeypatch.setenv("RIPSTOP_DEVICES", "cpu")
    expected = gradients_of_mixed()
    monkeypatch.setenv("RIPSTOP_DEVICES", "cpu:0")
    actual = gradients_of_mixed()
    assert actual.pop("unused") is expected.pop("unused") is None
    assert actual["table.weight"].is_sparse
    assert actual["turned"].stride() == expected["turned"].stride()
    assert_same_bits(*({n: g.to_dense() for n, g in each.items()} for each in (actual, expected)))


def test_batches_are_moved_within_their_containers():
    Pair = namedtuple("Pair", "x y")
    batch = OrderedDict(a=[torch.ones(1), "text"], b=Pair(torch.ones(1), (torch.ones(1), 3)))
    moved = devices.move(batch, torch.device("meta"))
    assert type(moved) is OrderedDict
    assert all(tensor.is_meta for tensor in (moved["a"][0], moved["b"].x, moved["b"].y[0]))
    assert (moved["a"][1], moved["b"].y[1]) == ("text", 3)
    assert batch["a"][0].is_cpu


def test_a_model_that_is_spread_over_devices_stays_where_it_is():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1, device="meta"))
    assert devices.place(model, [], []) == torch.device("cpu")
    assert model[1].weight.is_meta


@pytest.mark.parametrize("workers", [None, 1])
def test_running_out_of_memory_comes_with_advice(start, workers):
    fault = Fault("run_out_of_memory", "loss", 1, always=True)
    assert (
        "Halve batch_size and double engines"
        in start(workers=workers, faults=[fault]).finish(1).stderr
    )


def test_a_gpu_that_is_not_there_is_named(start):
    assert "--devices names cuda:77" in start(workers=1, flags=["--devices", 77]).finish(1).stderr


def test_each_worker_sees_only_its_own_group_of_gpus():
    variables = {
        "RIPSTOP_DEVICES": "cuda:0,cuda:1,cuda:2,cuda:3",
        "RIPSTOP_DEVICES_PER_WORKER": "2",
    }
    seen = [devices.seclusion(slot, variables) for slot in range(3)]
    assert [each["CUDA_VISIBLE_DEVICES"] for each in seen] == ["0,1", "2,3", "0,1"]
    assert {each["RIPSTOP_DEVICES"] for each in seen} == {"cuda:0,cuda:1"}
    variables["CUDA_VISIBLE_DEVICES"] = "7,5,GPU-a,GPU-b"
    assert devices.seclusion(1, variables)["CUDA_VISIBLE_DEVICES"] == "GPU-a,GPU-b"


def test_there_is_one_worker_for_each_group_of_devices(start, undisturbed):
    flags = ["--devices", "cpu:0,cpu:0,cpu:0,cpu:0", "--devices-per-worker"]
    run = start(workers=0, flags=[*flags, 2]).finish()
    assert run.events("start")[0]["workers"] == 2
    run.assert_equals(undisturbed)
    assert "needs a multiple of 3 devices" in start(workers=0, flags=[*flags, 3]).finish(1).stderr


@needs_gpu
def test_a_model_that_is_placed_by_hand_has_the_same_bits_on_two_workers(start):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    flags = ["--devices", "0,1", "--devices-per-worker", 2]
    runs = [start("on_gpu.py", workers=n, flags=flags, by_hand=True).finish() for n in (1, 2)]
    runs[0].assert_equals(runs[1])


@needs_gpu
def test_stages_on_a_gpu_have_the_bits_of_one(start):
    options = {"flags": ["--devices", 0], "models": ["sequential", "roberta"]}
    runs = [start("split.py", workers=n, stages=n, **options).finish() for n in (1, 2)]
    assert_same_bits(runs[0].weights(), runs[1].weights())


@needs_gpu
@pytest.mark.parametrize("gpus", ["0,0", "0,1"])
def test_gpu_workers_have_the_bits_of_one_whoever_is_lost(start, gpus):
    if gpus == "0,1" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs two GPUs")
    alone = start("on_gpu.py", workers=1, flags=["--devices", 0]).finish()
    faults = [muster(1), Fault("kill", "loss", 5), muster(8), Fault("freeze", "loss", 11)]
    flags = ["--devices", gpus]
    run = start("on_gpu.py", workers=2, flags=flags, faults=faults).finish()
    assert run.outcome()["device"] == "cuda"
    run.assert_equals(alone)


def test_the_gpu_tests_script_trains_on_the_device_path(start):
    faults = [muster(1), Fault("kill", "loss", 5)]
    run = start("on_gpu.py", workers=2, flags=["--devices", "cpu:0"], faults=faults).finish()
    run.assert_equals(start("on_gpu.py").finish())
