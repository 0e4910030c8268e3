"""apex.parallel on real ranks, against one process that sees every rank's batch."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ripstop.compat.horovod.torch as hvd
from horovod_ranks import Ranks
from ranks import run_ranks
from ripstop.compat.apex import amp, parallel
from ripstop.compat.apex.optimizers import FusedSGD
from ripstop.compat.apex.parallel import DistributedDataParallel, SyncBatchNorm


def network(seed, norm=nn.Identity):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), norm(8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 2))


def batch(rank, step=0):
    return torch.randn(8, 6, generator=torch.Generator().manual_seed(100 * step + rank))


def gradients(model):
    return {name: p.grad for name, p in getattr(model, "module", model).named_parameters()}


def assert_averaged(model, passes, factor=1):
    """`passes(model, rank)` runs that rank's backward passes."""
    size, plain = dist.get_world_size(), network(0)
    for rank in range(size):
        passes(plain, rank)
    expected = {n: g if g is None else g * factor / size for n, g in gradients(plain).items()}
    passes(model, dist.get_rank())
    assert_close(gradients(model), expected)


def one_pass(model, rank):
    model(batch(rank)).square().mean().backward()


def check_options(rank, size):
    for options, factor in [
        ({}, 1),
        ({"delay_allreduce": True}, 1),
        ({"message_size": 1}, 1),
        ({"message_size": 20, "gradient_predivide_factor": 8.0}, 1),
        ({"gradient_average": False}, size),
    ]:
        assert_averaged(DistributedDataParallel(network(rank), **options), one_pass, factor)
    layer = nn.Linear(1, 1, bias=False).half()
    DistributedDataParallel(layer, allreduce_always_fp32=True)(
        torch.tensor([6e4]).half()
    ).backward()
    assert layer.weight.grad.item() == 6e4


def check_irregular_passes(rank, size):
    def two_forward_then_two_backward(model, rank):
        for output in [model(batch(rank, step)) for step in range(2)]:
            output.sum().backward()

    def a_layer_for_rank_0_and_one_for_none(model, rank):
        layers = getattr(model, "module", model)
        hidden = layers[0](batch(rank))
        (layers[3](hidden) if rank == 0 else hidden).sum().backward()

    def a_shared_layer_in_checkpoints(model, rank):
        layers = getattr(model, "module", model)
        hidden = layers[0](batch(rank))
        for _ in range(2):
            hidden = checkpoint(layers[3], hidden, use_reentrant=True)
        layers[4](hidden).sum().backward()

    def only_the_last_exchanges(model, rank):
        getattr(model, "disable_allreduce", dict)()
        one_pass(model, rank + 10)
        getattr(model, "enable_allreduce", dict)()
        one_pass(model, rank)

    for passes in (
        two_forward_then_two_backward,
        a_layer_for_rank_0_and_one_for_none,
        a_shared_layer_in_checkpoints,
        only_the_last_exchanges,
    ):
        for delay in (False, True):
            assert_averaged(DistributedDataParallel(network(rank), 1, delay), passes)


def check_thawing_copying_and_reducer(rank, size):
    module = network(rank)
    module[0].requires_grad_(False)
    model = DistributedDataParallel(module)
    assert_averaged(copy.deepcopy(model).requires_grad_(), one_pass)
    assert_averaged(model.requires_grad_(), one_pass)
    reducer = parallel.Reducer(module := network(rank))
    one_pass(module, rank)
    reducer.reduce()
    assert_close(gradients(module), gradients(model))


def check_batch_norm(rank, size):
    for counts, shape, dtype, options in [
        ([4, 1, 2], (3,), torch.float32, {}),
        ([2, 0, 3], (3, 5), torch.float64, {"momentum": None}),
        ([2, 2, 2], (3, 4, 2), torch.float32, {"affine": False, "track_running_stats": False}),
        ([3, 2, 1], (3, 4), torch.float16, {}),
    ]:
        torch.manual_seed(0)
        counts, wide = counts[:size], torch.promote_types(dtype, torch.float32)
        plain = (nn.BatchNorm2d if len(shape) == 3 else nn.BatchNorm1d)(3, **options).to(wide)
        for parameter in plain.parameters():
            nn.init.normal_(parameter)
        shared = parallel.convert_syncbn_model(copy.deepcopy(plain))
        tolerance = {"atol": 2e-2 if dtype == torch.float16 else 1e-4, "rtol": 0}
        for _ in range(2):
            whole, upstream = torch.randn(2, sum(counts), *shape).to(dtype)
            whole = (whole + 20).requires_grad_()
            own = whole.detach().split(counts)[rank].requires_grad_()
            expected, actual = plain(whole), shared(own)
            expected.backward(upstream)
            actual.backward(upstream.split(counts)[rank])
            assert_close(actual, expected.split(counts)[rank], **tolerance)
            assert_close(own.grad, whole.grad.split(counts)[rank], **tolerance)
        for parameter in shared.parameters():
            dist.all_reduce(parameter.grad)
        assert_close(gradients(shared), gradients(plain), **tolerance)
        assert_close(shared.state_dict(), plain.state_dict(), **tolerance)
        assert_close(shared.eval()(whole), plain.eval()(whole), **tolerance)


def check_batch_norm_forms(rank, size):
    x = torch.stack([batch(other) for other in range(size)])
    expected = nn.BatchNorm1d(6)(x.flatten(0, 1)).view_as(x)[rank]
    layer = SyncBatchNorm(6, channel_last=True, fuse_relu=True)
    assert_close(layer(x[rank][None], x[0])[0], (expected + x[0]).relu())
    alone = SyncBatchNorm(6, process_group=parallel.create_syncbn_process_group(1))
    assert_close(alone(x[rank]), nn.BatchNorm1d(6)(x[rank]))


def check_amp(rank, size):
    """One rank's overflow makes all skip, and they stay equal to the bit."""
    plain = network(0, nn.BatchNorm1d)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1, 0.9)
    for step in (0, 1, 3, 4):
        optimizer.zero_grad()
        plain(torch.cat([batch(r, step) for r in range(size)])).square().mean().backward()
        optimizer.step()
    for level in ("O1", "O2"):
        for wrap in (DistributedDataParallel, nn.parallel.DistributedDataParallel):
            model = parallel.convert_syncbn_model(network(rank, nn.BatchNorm1d))
            optimizer = FusedSGD(model.parameters(), 0.1, 0.9)
            amp.initialize(model, optimizer, opt_level=level, max_loss_scale=1024, verbosity=0)
            wrapped = wrap(model)
            for step in range(5):
                optimizer.zero_grad()
                loss = wrapped(batch(rank, step)).square().mean()
                with amp.scale_loss(loss * (1e9 if (step, rank) == (2, 1) else 1), optimizer) as it:
                    it.backward()
                optimizer.step()
            assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 512, "unskipped": 2}}
            own = torch.cat([p.detach().flatten() for p in amp.master_params(optimizer)])
            dist.broadcast(first := own.clone(), 0)
            assert torch.equal(own, first)
            assert_close(own, nn.utils.parameters_to_vector(plain.parameters()), atol=3e-3, rtol=0)


def check_o2_resumes_with_no_jump_in_loss(rank, size):
    def train(steps, saved=()):
        model = parallel.convert_syncbn_model(network(len(saved), nn.BatchNorm1d))
        optimizer = FusedSGD(model.parameters(), 0.1, 0.9)
        amp.initialize(model, optimizer, opt_level="O2", verbosity=0)
        parts, losses = (model, optimizer, amp), []
        for part, state in zip(parts, saved, strict=False):
            part.load_state_dict(state)
        wrapped = DistributedDataParallel(model)
        for step in steps:
            optimizer.zero_grad()
            losses.append(wrapped(batch(rank, step)).square().mean())
            with amp.scale_loss(losses[-1], optimizer) as scaled:
                scaled.backward()
            optimizer.step()
        return losses, copy.deepcopy([part.state_dict() for part in parts])

    _, saved = train(range(6))
    assert train(range(6, 10), saved)[0] == train(range(10))[0][6:]


def check_bad_input(rank, size):
    with pytest.raises(RuntimeError, match=r"rank 0 has weight .*\(2, 3\).* rank 1 .*\(2, 4\)"):
        DistributedDataParallel(nn.Linear(3 + rank, 2))
    with pytest.raises(RuntimeError, match=r"has bias .* rank 1 has no more"):
        DistributedDataParallel(nn.Linear(3, 2, bias=rank != 1))
    with pytest.raises(RuntimeError, match="gradient of weight is sparse"):
        DistributedDataParallel(nn.Embedding(3, 2, sparse=True))(torch.arange(2)).sum().backward()
    with pytest.raises(RuntimeError, match="groups of 5"):
        parallel.create_syncbn_process_group(5)
    with pytest.raises(ValueError, match=r"\(N, 4, \.\.\.\), but got \(8, 6\)"):
        SyncBatchNorm(4)(batch(rank))


def check_a_rank_that_leaves(rank, size):
    model = DistributedDataParallel(network(rank))
    if rank == 1:
        return
    with pytest.raises(RuntimeError, match="rank 1"):
        one_pass(model, rank)


def run_checks(rank):
    for name, check in globals().items():
        if name.startswith("check_"):
            check(rank, dist.get_world_size())


@pytest.mark.parametrize("hosts", ["aa", "aaa"])
def test_ranks_agree_with_one_process(tmp_path, hosts):
    assert run_ranks(tmp_path, hosts, run_checks) == [0] * len(hosts)


def train_with_horovod(rank, size):
    plain = network(0)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for step in (0, 1, 3):
        optimizer.zero_grad()
        plain(torch.cat([batch(r, step) for r in range(size)])).square().mean().backward()
        optimizer.step()
    cases = [("O1", 1, True), ("O2", 1, True), ("O1", 1, False), ("O1", 2, False), ("O2", 2, False)]
    for level, passes, waits in cases:
        model = network(rank)
        optimizer = hvd.DistributedOptimizer(
            FusedSGD(model.parameters(), 0.1), op=hvd.Sum, backward_passes_per_step=passes
        )
        amp.initialize(model, optimizer, opt_level=level, max_loss_scale=1024, verbosity=0)
        hvd.broadcast_parameters(model.state_dict(), 0)
        hvd.broadcast_optimizer_state(optimizer, 0)
        for step in range(4):
            optimizer.zero_grad()
            for index, part in enumerate(batch(rank, step).chunk(passes)):
                loss = model(part).square().mean() / (size * passes)
                loss = loss * (1e9 if (step, index, rank) == (2, 0, 1) else 1)
                delay = level == "O2" and index < passes - 1
                with amp.scale_loss(loss, optimizer, delay_unscale=delay) as scaled:
                    scaled.backward()
                    if waits:
                        optimizer.synchronize()
            with optimizer.skip_synchronize() if waits else nullcontext():
                optimizer.step()
        assert_close(model.state_dict(), plain.state_dict(), atol=2e-3, rtol=0)
    _, optimizer = amp.initialize(plain, FusedSGD(plain.parameters(), 0.1), verbosity=0)
    with pytest.raises(ValueError, match=r"before amp\.initialize"):
        hvd.DistributedOptimizer(optimizer)


@pytest.mark.parametrize("hosts", ["aa", "aaa"])
def test_amp_with_horovods_optimizer(hosts):
    with Ranks(hosts) as ranks:
        ranks.run(train_with_horovod)


def test_use_before_init_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        DistributedDataParallel(network(0))
    assert_close(SyncBatchNorm(6)(batch(0)), nn.BatchNorm1d(6)(batch(0)))
