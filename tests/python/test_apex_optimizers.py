"""Apex's optimizers and layers. float64 takes the path that a GPU takes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import ripstop
from ripstop.compat import notices
from ripstop.compat.apex.normalization import FusedLayerNorm, FusedRMSNorm
from ripstop.compat.apex.optimizers import FusedAdam, FusedLAMB, FusedSGD

both_paths = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def parameters(dtype):
    torch.manual_seed(0)
    shapes = [(), (0,), (17,), (70, 131), (2, 3, 4, 5), (6, 6)]
    tensors = [*(torch.randn(shape).to(dtype) for shape in shapes), torch.zeros(3, dtype=dtype)]
    tensors[4] = tensors[4].contiguous(memory_format=torch.channels_last)
    tensors[5] = tensors[5][:, ::2]
    return [nn.Parameter(tensor) for tensor in tensors]


def run(optimizer, steps=range(5)):
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for step in steps:
        torch.manual_seed(step)
        for weight in weights:
            weight.grad = (torch.randn(weight.shape) / 10**step).to(weight.dtype)
        optimizer.step()
    return [weight.detach() for weight in weights]


class Textbook(torch.optim.Optimizer):
    """LAMB as its paper has it, with Apex's switches. Without `layerwise` it is Adam."""

    def __init__(self, params, lr, eps=1e-6, weight_decay=0.01, **switches):
        super().__init__(params, {})
        self.numbers, self.switches, self.t = (lr, eps, weight_decay), switches, 0

    @torch.no_grad()
    def step(self):
        (lr, eps, decay), switch, self.t = self.numbers, self.switches.get, self.t + 1
        weights = self.param_groups[0]["params"]
        norm = sum(w.grad.square().sum() for w in weights).sqrt()
        for w in weights:
            g = w.grad / max(1, norm / switch("max_grad_norm", 1))
            g = g if switch("adam_w_mode", True) else g + decay * w
            m, v = self.state.get(w, (0, 0))
            m = 0.9 * m + (0.1 if switch("grad_averaging", True) else 1) * g
            m, v = self.state[w] = m, 0.999 * v + 0.001 * g * g
            if switch("bias_correction", True):
                m, v = m / (1 - 0.9**self.t), v / (1 - 0.999**self.t)
            u = m / (v.sqrt() + eps) + (decay * w if switch("adam_w_mode", True) else 0)
            if switch("layerwise", decay or switch("use_nvlamb")) and w.norm() and u.norm():
                u *= w.norm() / u.norm()
            w -= lr * u


@both_paths
@pytest.mark.parametrize(
    ("fused", "plain", "options", "own"),
    [
        (FusedAdam, torch.optim.AdamW, {"weight_decay": 0.1, "betas": (0.8, 0.9)}, {}),
        (FusedAdam, torch.optim.Adam, {"weight_decay": 0.1}, {"adam_w_mode": False}),
        (FusedAdam, torch.optim.Adam, {}, {}),
        (FusedSGD, torch.optim.SGD, {"weight_decay": 0.1}, {}),
        (FusedSGD, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}, {}),
        (FusedSGD, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}, {}),
        (FusedLAMB, Textbook, {}, {}),
        (FusedLAMB, Textbook, {"weight_decay": 0}, {}),
        (FusedLAMB, Textbook, {"weight_decay": 0, "use_nvlamb": True}, {}),
        (FusedLAMB, Textbook, {"adam_w_mode": False, "max_grad_norm": 50}, {}),
        (FusedLAMB, Textbook, {"bias_correction": False, "grad_averaging": False}, {}),
    ],
)
def test_updates_equal_the_plain_ones(fused, plain, options, own, dtype):
    actual = run(fused(parameters(dtype), lr=0.01, **options, **own))
    assert_close(actual, run(plain(parameters(dtype), lr=0.01, **options)))


@both_paths
def test_adam_without_bias_correction(dtype):
    options = {"lr": 0.01, "eps": 1e-6, "weight_decay": 0.01, "bias_correction": False}
    plain = Textbook(parameters(dtype), **options, layerwise=False, max_grad_norm=torch.inf)
    assert_close(run(FusedAdam(parameters(dtype), **options)), run(plain))


@both_paths
def test_sgd_can_keep_the_decay_out_of_its_momentum(dtype):
    def decay(optimizer, *_):
        for weight in optimizer.param_groups[0]["params"]:
            weight.data *= 1 - 0.1 * 0.5

    plain = torch.optim.SGD(parameters(dtype), lr=0.1, momentum=0.9)
    plain.register_step_pre_hook(decay)
    fused = FusedSGD(parameters(dtype), 0.1, 0.9, weight_decay=0.5, wd_after_momentum=True)
    assert_close(run(fused), run(plain))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", [FusedAdam, FusedLAMB])
def test_16_bit_weights_have_fp32_state_also_after_a_resume(kind, dtype):
    optimizer = kind(parameters(dtype), lr=0.01)
    run(optimizer, range(3))
    resumed = kind(copy.deepcopy(optimizer.param_groups[0]["params"]), lr=5)
    resumed.load_state_dict(optimizer.state_dict())
    assert_close(resumed.state_dict()["state"], optimizer.state_dict()["state"], atol=0, rtol=0)
    assert_close(run(resumed, [3]), run(optimizer, [3]), atol=0, rtol=0)
    wide = run(kind(parameters(torch.float32), lr=0.01), range(4))
    assert_close([w.float() for w in run(optimizer, [])], wide, atol=0.05, rtol=0)


def test_fused_adam_goes_on_from_a_checkpoint_of_adamw():
    plain = torch.optim.AdamW(parameters(torch.float32), lr=0.01)
    run(plain, range(2))
    fused = FusedAdam(copy.deepcopy(plain.param_groups[0]["params"]))
    fused.load_state_dict(copy.deepcopy(plain.state_dict()))
    assert_close(run(fused, [2]), run(plain, [2]))


def test_a_step_is_seen_by_autograd_and_leaves_parameters_without_gradients():
    used, unused = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))
    optimizer = FusedAdam([used, unused], weight_decay=0.5)
    loss = used.square().sum()
    assert optimizer.step(lambda: loss.backward(retain_graph=True) or loss) is loss
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
    optimizer.zero_grad()
    assert used.grad is None
    assert unused.tolist() == [1, 1, 1]


def test_trainer_takes_a_fused_optimizer(in_process):
    def trained(kind):
        ripstop.seed(0)
        model, x = nn.Linear(4, 2), torch.randn(64, 4)
        optimizer = kind(model.parameters(), lr=0.01, weight_decay=0.1)
        data = torch.utils.data.TensorDataset(x, x[:, :2].argmax(1))
        ripstop.Trainer(model, optimizer, F.cross_entropy, engines=2).fit(data, batch_size=8)
        return model.state_dict()

    assert_close(trained(FusedAdam), trained(torch.optim.AdamW))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (FusedAdam, {"amsgrad": True}, "AMSGrad"),
        (FusedLAMB, {"betas": (0.9, 1)}, "betas"),
        (FusedSGD, {"lr": -1}, "lr must be"),
        (FusedSGD, {}, "needs lr"),
        (FusedSGD, {"lr": 1, "nesterov": True}, "nesterov"),
    ],
)
def test_bad_options_are_refused(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind(parameters(torch.float32), **options)


def test_sparse_gradients_and_another_models_state_are_refused():
    table = nn.Embedding(4, 2, sparse=True)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="sparse"):
        FusedAdam(table.parameters()).step()
    small, large = (FusedAdam([nn.Parameter(torch.ones(size))]) for size in (2, 5000))
    run(small)
    large.load_state_dict(small.state_dict())
    with pytest.raises(RuntimeError, match=r"\(5000,\) has exp_avg of the shape \(2,\)"):
        run(large)


def test_the_layers_normalise_with_apexs_epsilon():
    x = torch.randn(3, 4, 5) / 100
    centred = x - x.mean((1, 2), keepdim=True)
    variance = centred.square().mean((1, 2), keepdim=True)
    assert_close(FusedLayerNorm((4, 5))(x), centred / (variance + 1e-5).sqrt())
    assert_close(FusedRMSNorm(5)(x), x / (x.square().mean(2, keepdim=True) + 1e-5).sqrt())


def test_an_option_without_effect_says_so_once(monkeypatch, recwarn):
    monkeypatch.setattr(notices, "_said", set())
    for _ in range(2):
        FusedLayerNorm(4, memory_efficient=True)
    assert [str(each.message) for each in recwarn] == ["memory_efficient has no effect in Ripstop."]
