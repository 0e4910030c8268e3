"""DistributedOptimizer and its helpers, against one process that computes every rank's batch."""

import copy
import time
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ripstop.compat.horovod.torch as hvd
from horovod_ranks import on_all_ranks, ranks  # noqa: F401


def network(seed=0, outputs=2):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, outputs)).double()


def batch(rank, step, *shape):
    generator = torch.Generator().manual_seed(1000 * rank + step)
    return torch.randn(shape or (5, 4), generator=generator, dtype=torch.float64)


def loss(model, rank, step):
    return model(batch(rank, step)).square().mean()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


class Pair:
    """A model with a DistributedOptimizer, and a copy with the plain optimizer."""

    def __init__(self, model=None, make=sgd, **options):
        self.model = model or network()
        self.reference = copy.deepcopy(self.model)
        self.plain = make(self.reference)
        options.setdefault("named_parameters", self.model.named_parameters())
        self.optimizer = hvd.DistributedOptimizer(make(self.model), **options)

    def train(self, steps, loss=loss, members=None, divisor=None):
        members = members or range(hvd.size())
        for step in steps:
            self.optimizer.zero_grad()
            loss(self.model, hvd.rank(), step).backward()
            self.optimizer.step()
            self.plain.zero_grad(set_to_none=False)
            total = sum(loss(self.reference, peer, step) for peer in members)
            (total / (divisor or len(members))).backward()
            self.plain.step()
        return self

    def check(self, **tolerance):
        assert_close(self.model.state_dict(), self.reference.state_dict(), **tolerance)


@on_all_ranks
def test_training_equals_one_process_with_all_batches(rank, size):
    Pair().train(range(4)).check()
    Pair(make=lambda model: torch.optim.AdamW(model.parameters())).train(range(4)).check()
    Pair(named_parameters=None, gradient_predivide_factor=4).train(range(3)).check()
    Pair(op=hvd.Sum).train(range(3), divisor=1).check()
    Pair(groups=2).train(range(3)).check()
    Pair(num_groups=9).train(range(3)).check()
    model = network()
    Pair(model, groups=[[model[0].bias, model[2].weight]]).train(range(3)).check()
    halved = Pair(compression=hvd.Compression.fp16).train(range(3))
    halved.check(atol=1e-3, rtol=0)
    assert not torch.equal(halved.model[0].weight, halved.reference[0].weight)


@on_all_ranks
def test_it_is_an_optimizer_of_the_wrapped_class(rank, size):
    pair, steps = Pair(), []
    assert isinstance(pair.optimizer, torch.optim.SGD)
    assert type(pair.optimizer).__name__ == "SGD"
    pair.optimizer.load_state_dict(pair.optimizer.state_dict())
    pair.optimizer.register_step_post_hook(lambda *_: steps.append(1))
    both = pair.optimizer, pair.plain
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in both]
    with warnings.catch_warnings(action="error"):
        for step in range(3):
            pair.train([step])
            for scheduler in schedulers:
                scheduler.step()
    pair.check()
    assert (len(steps), pair.optimizer.param_groups[0]["lr"]) == (3, 0.1 / 8)


@on_all_ranks
def test_a_scheduler_from_before_the_wrapping_outlives_a_broadcast(rank, size):
    inner = sgd(network())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(inner, 0.5)
    hvd.broadcast_optimizer_state(optimizer := hvd.DistributedOptimizer(inner), 0)
    with warnings.catch_warnings(action="ignore"):  # It has seen no step.
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.05


@on_all_ranks
def test_setting_the_passes_begins_their_count_anew(rank, size):
    pair = Pair(backward_passes_per_step=2)
    loss(pair.model, rank, 0).backward()
    pair.optimizer.set_backward_passes_per_step(2)
    for _ in range(2):
        loss(pair.model, rank, 0).backward()
    pair.optimizer.step()


@on_all_ranks
def test_a_failed_adasum_step_leaves_the_weights(rank, size):
    pair = Pair(network(outputs=2 + rank), op=hvd.Adasum)
    loss(pair.model, rank, 0).backward()
    with pytest.raises(hvd.HorovodInternalError, match="shape"):
        pair.optimizer.step()
    pair.check(atol=0, rtol=0)


@on_all_ranks
def test_gradients_are_reduced_while_backward_runs(rank, size):
    pair = Pair()
    (sum(loss(pair.reference, peer, 0) for peer in range(size)) / size).backward()

    def await_last_layer(_):
        while not torch.allclose(pair.model[2].weight.grad, pair.reference[2].weight.grad):
            time.sleep(0)

    hidden = pair.model[0](batch(rank, 0))
    hidden.register_hook(await_last_layer)
    pair.model[1:](hidden).square().mean().backward()
    pair.optimizer.step()


@on_all_ranks
def test_several_backward_passes_add_up_over_epochs(rank, size):
    pair = Pair(backward_passes_per_step=3)
    for epoch, passes in enumerate([3, 3, 2]):
        pair.optimizer.set_backward_passes_per_step(passes)
        loss(pair.model, rank, 99).backward()  # Left over, and cleared without a step.
        for steps in torch.arange(7 * epoch, 7 * epoch + 7).split(passes):  # The last is short.
            for model, optimizer, peers in (
                (pair.model, pair.optimizer, [rank]),
                (pair.reference, pair.plain, range(size)),
            ):
                optimizer.zero_grad()
                for step in steps.tolist():
                    (sum(loss(model, peer, step) for peer in peers) / len(peers)).backward()
                optimizer.step()
    pair.check()


@on_all_ranks
def test_gradients_can_be_clipped_before_the_step(rank, size):
    pair = Pair(op=hvd.Sum)
    for step in range(3):
        pair.optimizer.zero_grad()
        loss(pair.model, rank, step).backward()
        pair.optimizer.synchronize()
        assert nn.utils.clip_grad_norm_(pair.model.parameters(), 0.1) > 0.1
        with pair.optimizer.skip_synchronize():
            pair.optimizer.step()
        pair.plain.zero_grad()
        sum(loss(pair.reference, peer, step) for peer in range(size)).backward()
        nn.utils.clip_grad_norm_(pair.reference.parameters(), 0.1)
        pair.plain.step()
    pair.check()
    pair.optimizer.synchronize()
    with pytest.warns(UserWarning, match="skip_synchronize"):
        pair.optimizer.step()


@on_all_ranks
def test_a_closure_is_reduced_after_it_has_run(rank, size):
    pair = Pair()
    for model, optimizer, peers in (
        (pair.model, pair.optimizer, [rank]),
        (pair.reference, pair.plain, range(size)),
    ):

        def closure(model=model, optimizer=optimizer, peers=peers):
            optimizer.zero_grad()
            (sum(loss(model, peer, 0) for peer in peers) / len(peers)).backward()

        optimizer.step(closure)
        optimizer.step(closure)
    pair.check()


@on_all_ranks
def test_ranks_may_leave_different_parameters_unused(rank, size):
    def one_branch(model, peer, step):
        return loss(model[(peer + step) % 4], peer, step)

    for options in {}, {"groups": 3}:
        branches = nn.ModuleList(network(seed) for seed in range(4))
        Pair(branches, **options).train(range(5), one_branch).check()


@on_all_ranks
def test_parameters_may_be_unfrozen_or_added_later(rank, size):
    model = network()
    model[0].weight.requires_grad_(False)
    pair = Pair(model, lambda model: sgd(model[0])).train(range(2))
    for model, optimizer in (pair.model, pair.optimizer), (pair.reference, pair.plain):
        model.requires_grad_().zero_grad()
        optimizer.add_param_group({"params": model[2].parameters()})
    pair.train(range(2, 5)).check()


@on_all_ranks
def test_a_gan_has_two_optimizers_with_the_same_names(rank, size):
    def train(generator, critic, of_generator, of_critic, peers):
        def mean(losses):
            return sum(map(losses, peers)) / len(peers)

        for step in range(4):
            of_critic.zero_grad()
            fakes = {peer: generator(batch(peer, step)) for peer in peers}
            reals = {peer: batch(peer, 100 + step) for peer in peers}
            mean(lambda i: (critic(fakes[i].detach()) - critic(reals[i])).mean()).backward()  # noqa: B023
            of_critic.step()
            of_generator.zero_grad()
            mean(lambda i: -critic(fakes[i]).mean()).backward()  # noqa: B023
            of_generator.step()
            if hasattr(of_critic, "synchronize"):
                of_critic.synchronize()

    first, second = Pair(network(0, outputs=4)), Pair(network(1, outputs=1))
    train(first.model, second.model, first.optimizer, second.optimizer, [rank])
    train(first.reference, second.reference, first.plain, second.plain, range(size))
    first.check()
    second.check()


@on_all_ranks
def test_sparse_gradients_stay_sparse_unless_asked(rank, size):
    def lookup(model, peer, step):
        return model(torch.tensor([peer, step, step])).square().sum()

    for dense in False, True:
        torch.manual_seed(0)
        pair = Pair(
            nn.Embedding(6, 3, sparse=True),
            lambda model: torch.optim.SGD(model.parameters(), lr=0.1),
            sparse_as_dense=dense,
        )
        pair.train(range(3), lookup).check()
        assert pair.model.weight.grad.is_sparse != dense


@on_all_ranks
def test_adasum_combines_the_steps_that_each_rank_would_take(rank, size):
    pair = Pair(op=hvd.Adasum)
    loss(pair.model, rank, 0).backward()
    pair.optimizer.step()
    loss(pair.reference, rank, 0).backward()
    for parameter, start in zip(pair.model.parameters(), pair.reference.parameters(), strict=True):
        assert_close(parameter, start + hvd.allreduce(-0.1 * start.grad, op=hvd.Adasum))


@on_all_ranks
def test_only_the_members_of_a_process_set_share_gradients(rank, size):
    members = hvd.add_process_set(range(1, size))
    Pair(process_set=members).train(range(3), members=members.ranks if rank else [0]).check()
    hvd.remove_process_set(members)


@on_all_ranks
def test_a_rank_that_has_joined_gives_zeros(rank, size):
    pair = Pair().train(range(2))
    if rank:
        pair.train(range(2, 4), members=range(1, size), divisor=size)
    hvd.join()
    pair.check()


@on_all_ranks
def test_an_optimizer_outlives_a_shutdown_in_the_middle_of_a_step(rank, size):
    pair = Pair().train(range(2))
    if rank == 0:
        loss(pair.model, rank, 2).backward()
    hvd.shutdown()
    hvd.init()
    pair.train(range(2, 4)).check()


@on_all_ranks
def test_a_second_backward_or_an_early_zero_grad_is_refused(rank, size):
    pair = Pair()
    loss(pair.model, rank, 0).backward()
    with pytest.raises(AssertionError, match=r"before optimizer\.step"):
        pair.optimizer.zero_grad()
    with pytest.raises(AssertionError, match=r"more than backward_passes_per_step .* 2\.bias"):
        pair.model[2].bias.sum().backward()
    pair.optimizer.step()


@on_all_ranks
def test_the_roots_model_and_optimizer_reach_every_rank(rank, size):
    def trained(seed):
        model = nn.Sequential(network(seed), nn.BatchNorm1d(2).double())
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1 * (seed + 1), betas=(0.8, 0.9))
        for step in range(seed):  # Rank 0 has no state yet.
            loss(model, seed, step).backward()
            optimizer.step()
        return model, optimizer

    for root in 1, 0:
        (model, optimizer), (of_root, its_optimizer) = trained(rank), trained(root)
        hvd.broadcast_parameters(model.state_dict(), root_rank=root)
        hvd.broadcast_optimizer_state(optimizer, root_rank=root)
        assert_close(model.state_dict(), of_root.state_dict())
        assert_close(optimizer.state_dict(), its_optimizer.state_dict())
    for form in nn.Module.named_parameters, nn.Module.parameters:
        hvd.broadcast_parameters(form(model := network(rank)), 1)
        assert_close(model.state_dict(), network(1).state_dict())


@on_all_ranks
def test_sync_batch_norm_equals_batch_norm_of_all_samples(rank, size):
    shared, plain = hvd.SyncBatchNorm(3).double(), nn.BatchNorm2d(3).double()
    inputs = [batch(peer, 0, peer + 1, 3, 2, 2).requires_grad_() for peer in range(size)]
    expected = plain(torch.cat(inputs)).split([len(x) for x in inputs])
    gradients = torch.autograd.grad(torch.cat(expected).sin().sum(), [inputs[rank], plain.weight])
    output = shared(inputs[rank])
    output.sin().sum().backward()
    assert_close(output, expected[rank])
    assert_close((inputs[rank].grad, hvd.allreduce(shared.weight.grad, op=hvd.Sum)), gradients)
    assert_close(shared.state_dict(), plain.state_dict())
    untracked = hvd.SyncBatchNorm(3, track_running_stats=False).double().eval()
    assert_close(untracked(inputs[rank]), expected[rank])
