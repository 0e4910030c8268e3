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
