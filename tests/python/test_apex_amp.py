"""apex.amp and fp16_utils, against plain PyTorch."""

import copy
import io
import pickle
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from ripstop.compat.apex import amp, amp_C, fp16_utils
from ripstop.compat.apex.amp import _amp_state
from ripstop.compat.apex.multi_tensor_apply import multi_tensor_applier
from ripstop.compat.apex.optimizers import FusedAdam, FusedLAMB, FusedSGD
from ripstop.compat.apex.parallel.LARC import LARC

HALF, FLOAT = torch.float16, torch.float32
LEVELS = ["O0", "O1", "O2", "O3"]
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def uninitialised():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Threads that spin for each other are slow on a busy machine.
    yield
    torch.set_num_threads(threads)
    _amp_state.__init__()


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 4))


def loss_of(model, step):
    x = torch.randn(16, 8, generator=torch.Generator().manual_seed(step))
    return F.cross_entropy(model(x).float(), x[:, :4].argmax(1))


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def prepared(level, make_optimizer=sgd, seed=0, **options):
    model = network(seed)
    return amp.initialize(model, make_optimizer(model.parameters()), opt_level=level, **options)


def backward(loss, optimizer, **options):
    with amp.scale_loss(loss, optimizer, **options) as scaled:
        scaled.backward()


def train(model, optimizer, steps, backward=backward, factor=1):
    losses = []
    for step in steps:
        optimizer.zero_grad()
        losses.append(loss_of(model, step))
        backward(losses[-1] * factor, optimizer)
        optimizer.step()
    return torch.stack(losses).detach()


def plainly_trained(steps):
    model = network()
    train(model, sgd(model.parameters()), range(steps), lambda loss, _: loss.backward())
    return model


def scale(loss_id=0):
    return amp.state_dict()[f"loss_scaler{loss_id}"]["loss_scale"]


def gradients(optimizer):
    return [parameter.grad.float() for parameter in amp.master_params(optimizer)]


def through_a_file(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize(
    ("level", "options", "linear", "norm", "master", "product", "first_scale"),
    [
        ("O0", {}, FLOAT, FLOAT, FLOAT, FLOAT, 1),
        ("O1", {}, FLOAT, FLOAT, FLOAT, HALF, 2**16),
        ("O2", {}, HALF, FLOAT, FLOAT, HALF, 2**16),
        ("O3", {}, HALF, HALF, HALF, HALF, 1),
        ("O1", {"loss_scale": "128.0"}, FLOAT, FLOAT, FLOAT, HALF, 128),
        ("O2", {"master_weights": False, "max_loss_scale": 8}, HALF, FLOAT, HALF, HALF, 8),
        ("O2", {"keep_batchnorm_fp32": "False"}, HALF, HALF, FLOAT, HALF, 2**16),
        ("O3", {"keep_batchnorm_fp32": True, "loss_scale": 64}, HALF, FLOAT, HALF, HALF, 64),
    ],
)
def test_each_level_has_its_types_and_trains_like_fp32(
    level, options, linear, norm, master, product, first_scale
):
    model, optimizer = prepared(level, **options)
    assert (model[0].weight.dtype, model[1].weight.dtype) == (linear, norm)
    assert next(amp.master_params(optimizer)).dtype == master
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": first_scale, "unskipped": 0}}
    products = set()
    model[0].register_forward_hook(lambda layer, inputs, output: products.add(output.dtype))
    train(model, optimizer, range(10))
    assert products == {product}
    tolerance = 0 if level == "O0" else 5e-3
    assert_close(model.state_dict(), plainly_trained(10).state_dict(), atol=tolerance, rtol=0)
    assert model.forward(torch.ones(2, 8)).dtype == FLOAT


def test_state_from_before_o3_takes_the_weights_type():
    model = network()
    optimizer = sgd(model.parameters())
    train(model, optimizer, range(2), lambda loss, _: loss.backward())
    train(*amp.initialize(model, optimizer, opt_level="O3"), range(2, 4))
    assert optimizer.state[model[0].weight]["momentum_buffer"].dtype == HALF
    assert_close(model.state_dict(), plainly_trained(4).state_dict(), atol=5e-3, rtol=0)


def test_disabled_amp_changes_nothing():
    model, optimizer = prepared("O2", enabled=False)
    train(model, optimizer, range(3))
    amp.load_state_dict(amp.state_dict())
    assert_close(model.state_dict(), plainly_trained(3).state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_overflow_skips_one_step_and_halves_the_scale(level, capsys):
    model, optimizer = prepared(level, min_loss_scale=2**14)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
    before = copy.deepcopy(list(model.parameters()))
    for expected in (2**15, 2**14, 2**14):
        train(model, optimizer, [0], factor=1e6)
        scheduler.step()
        assert amp.state_dict()["loss_scaler0"] == {"loss_scale": expected, "unskipped": 0}
    assert_close(list(model.parameters()), before, atol=0, rtol=0)
    assert not optimizer.state
    assert capsys.readouterr().out.count("Gradient overflow") == 3
    train(model, optimizer, [0])
    assert not torch.equal(model[0].weight, before[0])


def test_the_scale_doubles_after_2000_clean_steps_and_stops_at_its_limit():
    model, optimizer = prepared("O1")
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 2.0**23, "unskipped": 1998}})
    train(model, optimizer, [0], factor=1e-4)
    assert amp.state_dict()["loss_scaler0"] == {"loss_scale": 2**23, "unskipped": 1999}
    train(model, optimizer, [1], factor=1e-4)
    assert amp.state_dict()["loss_scaler0"] == {"loss_scale": 2**24, "unskipped": 0}
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 2.0**24, "unskipped": 1999}})
    train(model, optimizer, [2], factor=1e-4)
    assert amp._amp_state.loss_scalers[0].loss_scale() == 2**24


@pytest.mark.parametrize("delay", [False, True])
@pytest.mark.parametrize("level", LEVELS)
def test_gradients_add_up_unscaled(level, delay):
    model, optimizer = prepared(level, loss_scale=1024)
    plain = network()
    for step in range(3):
        backward(loss_of(model, step), optimizer, delay_unscale=delay and step < 2)
        loss_of(plain, step).backward()
    assert_close(gradients(optimizer), [p.grad for p in plain.parameters()], atol=3e-3, rtol=0)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_each_loss_has_its_own_scale_and_each_optimizer_skips_alone(level):
    models = [network(0), network(1)]
    optimizers = [sgd(model.parameters()) for model in models]
    assert amp.initialize(models, optimizers, opt_level=level, num_losses=2) == (models, optimizers)
    backward(loss_of(models[0], 0) * 1e6, optimizers[0], loss_id=1)
    backward(loss_of(models[0], 1) + loss_of(models[1], 1), optimizers, loss_id=1)
    backward(loss_of(models[1], 2), optimizers[1], loss_id=0)
    assert (scale(0), scale(1)) == (2**16, 2**15)
    plain = network(1)
    (loss_of(plain, 1) + loss_of(plain, 2)).backward()
    assert_close(gradients(optimizers[1]), [p.grad for p in plain.parameters()], atol=3e-3, rtol=0)
    for optimizer in optimizers:
        optimizer.step()
    assert [bool(optimizer.state) for optimizer in optimizers] == [False, True]


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_sparse_gradients_are_unscaled(level):
    table = nn.Embedding(5, 2, sparse=True)
    table, optimizer = amp.initialize(table, sgd(table.parameters()), opt_level=level)
    for _ in range(2):
        backward(table(torch.tensor([1, 3])).mean(), optimizer)
    assert gradients(optimizer)[0].to_dense()[:, 0].tolist() == [0, 0.5, 0, 0.5, 0]


def test_masters_collect_updates_that_are_too_small_for_fp16():
    layer = nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1e-4)
    layer, optimizer = amp.initialize(layer, optimizer, opt_level="O2", loss_scale=1)
    layer.weight.data.fill_(1)
    for _ in range(50):
        layer.zero_grad()
        backward(layer(torch.ones(1)).sum(), optimizer)
        optimizer.step()
    assert layer.weight.item() == pytest.approx(0.995, abs=3e-4)


def test_masters_follow_loaded_weights_and_added_groups():
    model = network(seed=1)
    model, optimizer = amp.initialize(model, sgd(model[0].parameters()), opt_level="O2")
    train(model, optimizer, [0])
    optimizer.state.clear()
    model.load_state_dict(network().state_dict())
    optimizer.add_param_group({"params": list(model.parameters())[2:]})
    train(model, optimizer, range(5))
    assert_close(model.state_dict(), plainly_trained(5).state_dict(), atol=5e-3, rtol=0)


@pytest.mark.parametrize("when", ["after initialize", "optimizer first", "before initialize"])
@pytest.mark.parametrize("kind", [torch.optim.Adam, FusedAdam, FusedLAMB, FusedSGD])
def test_o2_resumes_from_a_checkpoint_with_no_jump_in_loss(kind, when):
    def make_optimizer(parameters):
        return kind(parameters, lr=0.01)

    model, optimizer = prepared("O2", make_optimizer)
    train(model, optimizer, [0], factor=1e6)
    train(model, optimizer, range(20))
    saved = through_a_file([part.state_dict() for part in (model, optimizer, amp)])
    expected, expected_scale = train(model, optimizer, range(20, 40)), amp.state_dict()

    model = network(seed=1)
    optimizer = make_optimizer(model.parameters())
    steps = [
        lambda: amp.initialize(model, optimizer, opt_level="O2"),
        lambda: model.load_state_dict(saved[0]),
        lambda: optimizer.load_state_dict(saved[1]),
    ]
    for index in {"after": (0, 1, 2), "optimizer": (0, 2, 1), "before": (1, 2, 0)}[when.split()[0]]:
        steps[index]()
    amp.load_state_dict(saved[2])
    tolerance = 2e-3 if when == "before initialize" else 0
    assert_close(train(model, optimizer, range(20, 40)), expected, atol=tolerance, rtol=0)
    assert amp.state_dict() == expected_scale


def test_o2_takes_the_habits_of_older_scripts():
    class Batch:
        def __init__(self, x):
            self.x = x

        def to(self, dtype):
            return Batch(self.x.to(dtype))

    class Model(nn.Linear):
        def forward(self, batch):
            return Batch(super().forward(batch.x))

        def _apply(self, fn):
            return super()._apply(fn)

    model = Model(3, 1)
    _, optimizer = amp.initialize(model, sgd(model.parameters()), opt_level="O2", loss_scale=1)
    for _ in range(2):
        model.weight.data.zero_()
        output = model(Batch(torch.zeros(3))).x
        backward(output.sum(), optimizer)
        optimizer.step()
        assert (output.dtype, model.weight.any()) == (FLOAT, False)
    model.weight.data.fill_(1)
    optimizer.step()
    assert model.weight.tolist() == [[1, 1, 1]]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("kind", [FusedAdam, FusedLAMB, FusedSGD])
def test_a_gpu_trains_as_the_cpu_does(kind, level):
    def losses(device):
        model = network().to(device)
        optimizer = kind(model.parameters(), lr=0.01)
        amp.initialize(model, optimizer, opt_level=level, max_loss_scale=1024)
        return train(lambda x: model(x.to(device)).cpu(), optimizer, range(10))

    assert_close(losses("cuda"), losses("cpu"), atol=2e-2, rtol=0)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_copies_of_a_model_cast_and_use_their_own_weights(level):
    model, _ = prepared(level)
    x = torch.randn(4, 8)
    copies, expected = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))], model(x)
    nn.init.zeros_(model[0].weight)
    assert all(torch.equal(each(x), expected) for each in copies)
    assert isinstance(model, nn.Sequential)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_recurrent_and_attention_layers_train(level):
    torch.manual_seed(0)
    models = [nn.LSTM(4, 4), nn.TransformerEncoderLayer(4, 2, 8, dropout=0)]
    optimizer, x = sgd(nn.ModuleList(models).parameters()), torch.randn(5, 3, 4)
    models[1](models[0](x)[0] + x)[..., 0].mean().backward()
    expected = gradients(optimizer)
    optimizer.zero_grad()
    amp.initialize(models, optimizer, opt_level=level, loss_scale=128)
    backward(models[1](models[0](x)[0] + x)[..., 0].mean(), optimizer)
    assert_close(gradients(optimizer), expected, atol=1e-2, rtol=0)


def test_nested_inputs_and_outputs_are_cast():
    Pair = namedtuple("Pair", "values labels")

    @dataclass
    class Result:
        logits: torch.Tensor

    class Model(nn.Module):
        def forward(self, pair, *, extra, notes):
            notes.append((pair.values.dtype, pair.labels.dtype, extra["a"][0].dtype))
            return Result(pair.values), "text"

    model = amp.initialize(Model(), opt_level="O2", cast_model_outputs=torch.float64)
    extra, notes = {"a": [torch.ones(1)]}, []
    result, text = model(Pair(torch.ones(1), torch.arange(1)), extra=extra, notes=notes)
    assert notes == [(HALF, torch.int64, HALF)]
    assert (result.logits.dtype, text, extra["a"][0].dtype) == (torch.float64, "text", FLOAT)


def test_o1_casts_can_be_chosen_for_a_function_or_disabled():
    def product(a, b):
        return (a.dtype, b.dtype, (a @ b).dtype)

    library = SimpleNamespace(half=product, float=product, promote=product)
    amp.register_half_function(library, "half")
    amp.register_float_function(library, "float")
    amp.register_promote_function(library, "promote")
    wide, narrow = torch.ones(2, 2), torch.ones(2, 2).half()
    assert amp.half_function(product)(wide, wide) == (FLOAT,) * 3

    class Model(nn.Module):
        def forward(self, function, *arguments):
            return function(*arguments)

    model = amp.initialize(Model(), opt_level="O1")
    assert model(product, wide, wide) == (FLOAT, FLOAT, HALF)
    assert model(library.half, wide, narrow) == library.half(wide, wide) == (HALF,) * 3
    assert model(library.float, narrow, narrow) == (FLOAT,) * 3
    assert model(library.promote, narrow, wide) == (FLOAT,) * 3
    assert model(library.promote, narrow, narrow) == (HALF,) * 3
    assert model(amp.disable_casts()(product), wide, wide) == (FLOAT,) * 3
    with amp.disable_casts():
        assert model(product, wide, wide) == library.half(wide, wide) == (FLOAT,) * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opt_level": "01"}, "'01'.*letter O"),
        ({"opt_level": "O4"}, "'O0', 'O1', 'O2' or 'O3'"),
        ({"opt_level": 2}, "opt_level"),
        ({"loss_scale": "big"}, "loss_scale.*'big'"),
        ({"loss_scale": 0}, "above 0"),
        ({"keep_batchnorm_fp32": "yes"}, "keep_batchnorm_fp32.*'yes'"),
        ({"master_weights": True}, "master_weights is for 16-bit"),
        ({"cast_model_type": torch.int8}, "cast_model_type"),
        ({"num_losses": 0}, "num_losses"),
        ({"min_loss_scale": 8, "max_loss_scale": 4}, "min_loss_scale"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(RuntimeError, match=message):
        amp.initialize(network(), **options)


def test_wrong_orders_of_calls_are_refused():
    def refused(message, call, *args, **kwargs):
        with pytest.raises(RuntimeError, match=message):
            call(*args, **kwargs)

    loss = torch.ones((), requires_grad=True)
    refused("before amp.initialize", backward, loss, sgd([loss]))
    refused("before amp.initialize", amp.state_dict)
    refused("0.weight is torch.float16", amp.initialize, network().half())
    refused("before wrapping", amp.initialize, nn.DataParallel(network()))
    model, optimizer = prepared("O2")
    refused("once", amp.initialize, network(), optimizer)
    refused("not been through", backward, loss, sgd([loss]))
    refused("loss_id is 1", backward, loss, optimizer, loss_id=1)
    refused("closure", optimizer.step, lambda: loss)
    refused("keys .*'model'", amp.load_state_dict, {"model": {}})
    refused("'unskipped'", amp.load_state_dict, {"loss_scaler0": {}})
    loss_of(model, 0).backward()
    refused("amp.scale_loss", optimizer.step)


def test_larc_scales_each_step_to_its_weights():
    def larc(parameters):
        return LARC(torch.optim.SGD(parameters, lr=1), trust_coefficient=0.05, clip=False)

    model, optimizer = prepared("O2", larc)
    before = model[0].weight.detach().float()
    train(model, optimizer, [0])
    assert_close((model[0].weight - before).norm(), 0.05 * before.norm(), atol=0, rtol=0.01)


@pytest.mark.parametrize("flat", [False, True])
def test_a_script_can_keep_its_own_masters(flat):
    model = fp16_utils.network_to_half(network())
    assert [layer.weight.dtype for layer in model[1][:2]] == [HALF, FLOAT]
    weights, masters = fp16_utils.prep_param_lists(model, flat)
    optimizer = sgd(masters)
    for step in range(5):
        model.zero_grad()
        (loss := loss_of(model, step)).backward()
        fp16_utils.model_grads_to_master_grads(weights, masters, flat)
        optimizer.step()
        fp16_utils.master_params_to_model_params(weights, masters, flat)
    assert fp16_utils.to_python_float(loss) == loss.item()
    assert_close(model[1].float().state_dict(), plainly_trained(5).state_dict(), atol=5e-3, rtol=0)


def test_fp16_optimizer_scales_skips_and_resumes():
    def build(**options):
        model = fp16_utils.FP16Model(network())
        return model, fp16_utils.FP16_Optimizer(sgd(model.parameters()), **options)

    def run(model, optimizer, steps):
        return train(model, optimizer, steps, lambda loss, _: optimizer.backward(loss))

    model, optimizer = build(dynamic_loss_scale=True, dynamic_loss_args={"init_scale": 2.0**8})
    train(model, optimizer, [0], lambda loss, _: optimizer.backward(loss * 1e9))
    assert (optimizer.overflow, optimizer.loss_scale) == (True, 2**7)
    assert optimizer.clip_master_grads(1) == -1
    run(model, optimizer, range(5))
    assert_close(model.network[3].weight.float(), plainly_trained(5)[3].weight, atol=5e-3, rtol=0)
    again, its_optimizer = build(dynamic_loss_scale=True)
    again.load_state_dict(model.state_dict())
    its_optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert torch.equal(run(again, its_optimizer, range(5)), run(model, optimizer, range(5)))


def test_multi_tensor_operations_compute_and_flag_overflow():
    xs, flag = [torch.tensor([3.0, 4]).half(), torch.tensor([12.0])], torch.zeros(1).int()
    outputs = [torch.empty(2), torch.empty(1)]
    assert multi_tensor_applier.available
    multi_tensor_applier(amp_C.multi_tensor_scale, flag, [xs, outputs], 0.5)
    multi_tensor_applier(amp_C.multi_tensor_axpby, flag, [xs, outputs, outputs], 2, -2, -1)
    total, each = multi_tensor_applier(amp_C.multi_tensor_l2norm, flag, [outputs], True)
    assert (total.tolist(), each.tolist(), flag.item()) == ([13], [5, 12], 0)
    multi_tensor_applier(amp_C.multi_tensor_scale, flag, [[x / 0 for x in xs], outputs], 1)
    assert flag.item() == 1
