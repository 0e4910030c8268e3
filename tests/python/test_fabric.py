"""Each argument of FabricModel and `train` has its effect. The training runs in this process."""

import copy
import os
import zipfile
from pathlib import Path

import pytest
import torch
import zoo
from torch.nn import functional as F
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader

import ripstop
from ripstop import driver
from ripstop.compat.fabric.callbacks import Callback, LoggerCallback
from ripstop.compat.fabric.model import FabricModel

TRAIN, TEST = zoo.points(32), zoo.points(12)


@pytest.fixture(autouse=True)
def started(in_process, fabric_environment, monkeypatch):
    """How many workers each `train` would have started, and what it asked of them."""
    calls = []

    def fit_here(trainer, workers, arguments):
        calls.append({"workers": workers} | arguments)
        trainer.fit(**arguments)

    monkeypatch.setattr(driver, "fit", fit_here)
    return calls


def fabric(*more, datasets=lambda: (TRAIN, TEST), **options):
    ripstop.seed(0)
    model = zoo.mlp()
    return FabricModel(model, datasets, F.cross_entropy, zoo.sgd(model), *more, **options)


def train(model, epochs=1, batch_size=4, engines=4, **options):
    model.train(epochs, batch_size, engines, **{"num_dataloader_threads": 0} | options)
    return model


def saved_names():
    return {path.name for path in Path(os.environ["RESULT_DIR"], "model/train").iterdir()}


class Older(LoggerCallback):
    def __init__(self):
        self.train, self.test, self.ends = [], [], 0

    def log_train_metrics(self, loss, acc, completed_batch, worker=0):
        self.train.append((loss, acc, completed_batch, worker))

    def log_test_metrics(self, loss, acc, completed_batch, worker=0):
        self.test.append((loss, acc, completed_batch, worker))

    def on_train_end(self):
        self.ends += 1


class OlderByOtherNames(Older):
    def log_train_metrics(self, a, b, c, d):
        self.train.append((a, b, c, d))

    def log_test_metrics(self, a, b, c, d):
        self.test.append((a, b, c, d))


class Newer(Older):
    def on_train_begin(self):
        self.began_at = len(self.train)

    def log_train_metrics(self, metrics, iteration, epoch, workers):
        self.train.append((metrics, iteration, epoch, workers))

    def log_test_metrics(self, metrics, iteration, epoch):
        self.test.append((metrics, iteration, epoch))


class NewerByOtherNames(Newer):
    def log_train_metrics(self, a, b, c, d):
        self.train.append((a, b, c, d))

    def log_test_metrics(self, a, b, c):
        self.test.append((a, b, c))


def scores(model, data):
    x, y = data.tensors
    percent = 100 * (model(x).argmax(1) == y).double().mean().item()
    return pytest.approx(F.cross_entropy(model(x), y).item()), pytest.approx(percent)


def step_train(model, data, eva, train_loader, fn_args):
    assert (len(train_loader.dataset), fn_args["epochs"], model.training) == (32, 3, True)
    model.get_optimizer().zero_grad()
    outputs = model(data[0])
    loss = model.get_loss_function()(outputs, data[1])
    loss.backward()
    return eva(outputs, data[1]), loss


@pytest.mark.parametrize("options", [{}, {"fn_step_train": step_train}])
@pytest.mark.parametrize("size", [{"engines": 8}, {"engines": None, "effective_batch_size": 32}])
def test_training_equals_a_plain_loop_over_the_effective_batch(options, size):
    logger = Older()
    trained = fabric(driver_logger=logger, **options)
    plain = copy.deepcopy(trained.model)
    optimizer, expected = zoo.sgd(plain), []
    for step, batch in enumerate(list(DataLoader(TRAIN, 32)) * 3, 1):
        expected.append((*scores(plain, TRAIN), step, 0))
        optimizer.zero_grad()
        zoo.classify(plain, batch).backward()
        optimizer.step()
    train(trained, 3, **size)
    torch.testing.assert_close(trained.model.state_dict(), plain.state_dict())
    assert logger.train == expected


@pytest.mark.parametrize("kind", [Older, OlderByOtherNames])
@pytest.mark.parametrize("suffix", ["", "_callback"])
def test_older_loggers(kind, suffix):
    loggers = {f"driver_logger{suffix}": kind(), f"worker_logger{suffix}": kind()}
    model = train(fabric(**loggers), 2).model
    of_driver, of_worker = loggers.values()
    assert [entry[2:] for entry in of_driver.train] == [(step, 0) for step in range(1, 5)]
    assert [entry[2:] for entry in of_worker.train] == [(batch, 1) for batch in range(1, 17)]
    assert of_driver.test[-1] == (*scores(model, TEST), 4, 0)
    assert (len(of_worker.test), of_driver.ends, of_worker.ends) == (6, 1, 1)
    assert {type(value) for entry in of_worker.train for value in entry[:2]} == {float}


@pytest.mark.parametrize("kind", [Newer, NewerByOtherNames])
@pytest.mark.parametrize("suffix", ["", "_callback"])
def test_newer_loggers(kind, suffix):
    loggers = {f"driver_logger{suffix}": kind(), f"worker_logger{suffix}": kind()}
    model = train(fabric(**loggers), 2).model
    of_driver, of_worker = loggers.values()
    assert [entry[1:] for entry in of_driver.train] == [(1, 0, 1), (2, 0, 1), (3, 1, 1), (4, 1, 1)]
    loss, accuracy = scores(model, TEST)
    assert of_driver.test[-1] == ({"loss": loss, "accuracy": accuracy}, 4, 1)
    assert (of_worker.train[-1][1:], of_worker.test[-1][1:]) == ((16, 1, 1), (6, 1))
    assert of_driver.began_at == of_worker.began_at == 0


def test_one_object_as_both_loggers_gathers_each_step_once():
    logger = Older()
    train(fabric(None, logger, logger), 2)
    assert ([entry[2] for entry in logger.train], logger.ends) == ([1, 2, 3, 4], 1)


def test_the_evaluator_and_the_metrics_reach_the_loggers():
    def size(outputs, labels):
        return len(labels)

    older, newer = Older(), Newer()
    train(fabric(evaluator=lambda *_: torch.tensor(7), driver_logger=older))
    assert {entry[1] for entry in older.train + older.test} == {7}
    train(fabric([size, lambda *_: 0.5], None, newer))
    assert newer.train[0][0].items() >= {"size": 4, "<lambda>": 0.5, "accuracy": 4}.items()


def test_fn_test_runs_in_eval_mode_without_gradients_and_never_on_nothing():
    def test(model, test_iter, fn_args):
        assert not model.training and not torch.is_grad_enabled()
        losses = [model.get_loss_function()(model(x), y).item() for x, y in test_iter]
        return 1 + sum(losses) / len(test_iter)

    logger = Older()
    model = train(fabric(fn_test=test, driver_logger=logger), engines=100).model
    assert (logger.test[0][0] - 1, logger.test[0][1]) == scores(model, TEST)


def test_callbacks_see_the_model_and_each_epoch():
    calls = []

    class Freeze(Callback):
        def on_epoch_begin(self, epoch):
            calls.append((epoch, self.params["epochs"], ripstop.digest(self.model)))
            self.params["optimizer"].param_groups[0]["lr"] = 0 if epoch == 1 else 0.1

        def on_epoch_end(self, epoch, save_model=False):
            calls.append(save_model)

    train(fabric(user_callback=Freeze()), 3, checkpoint_freq=2)
    assert calls[1::2] == [False, True, False]
    assert [call[:2] for call in calls[::2]] == [(0, 3), (1, 3), (2, 3)]
    assert calls[0][2] != calls[2][2] == calls[4][2]


def test_the_scaleup_function_grows_the_batch():
    logger = Newer()
    train(
        fabric(scaleup_function=lambda epoch, most: min(1 << epoch, most), driver_logger=logger), 4
    )
    assert [entry[2] for entry in logger.train] == [0] * 8 + [1] * 4 + [2] * 2 + [3] * 2


@pytest.mark.parametrize(("frequency", "epochs"), [(1, [1, 2, 3]), (2, [2]), (0, []), (-1, [])])
def test_validation_and_checkpoint_frequencies(frequency, epochs):
    logger = Newer()
    train(fabric(driver_logger=logger), 3, validation_freq=frequency, checkpoint_freq=frequency)
    assert [entry[2] + 1 for entry in logger.test] == epochs
    suffixes = ("", "_optimizer_state")
    assert saved_names() == {
        f"model_epoch_{n}{s}.pth" for n in [*epochs, "final"] for s in suffixes
    }


def test_two_dataset_functions_and_a_collate_function():
    sizes = []

    def collate(samples):
        sizes.append(len(samples))
        return torch.utils.data.default_collate(samples)

    train(fabric(datasets=(lambda: TEST, lambda: TRAIN), fn_batch_collate=collate), batch_size=10)
    assert sizes == [10, 2, 10, 10, 10, 2]


def test_workers_and_loader_processes(started, monkeypatch):
    fabric().train(1, 4, 2, worker_num=3)
    fabric().train(1, 4, 2, num_dataloader_threads=1, worker_num=1)
    monkeypatch.setenv("SPARK_EGO_DATA_LOADER_NUM", "0")
    fabric().train(1, 4, 1, num_dataloader_threads=1)
    assert [(call["workers"], call["loader_workers"]) for call in started] == [
        (2, 4),
        (1, 1),
        (1, 0),
    ]


def test_hints_are_mentioned_once(capsys):
    hints = dict.fromkeys(
        ["worker_memory", "driver_memory", "hardware_spec", "worker_device_num"], 1
    )
    train(train(fabric(keras_custom_objects={}), **hints), **hints)
    (line,) = (line for line in capsys.readouterr().err.split("\n") if "no effect" in line)
    assert all(name in line for name in [*hints, "keras_custom_objects"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["enable_onnx", "save_to_onnx"])
def test_the_onnx_model_computes_the_same(name):
    from onnx.reference import ReferenceEvaluator

    model, x = train(fabric(**{name: True})).model, TEST.tensors[0]
    exported = ReferenceEvaluator(f"{os.environ['RESULT_DIR']}/model/train/model_epoch_final.onnx")
    (outputs,) = exported.run(None, {exported.input_names[0]: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(outputs), model(x).detach())
    assert model.training


def test_download_zips_the_results(tmp_path, monkeypatch):
    monkeypatch.setenv("DLI_EXECID", "job-7")
    path = train(fabric()).download(out_dir=tmp_path / "out")
    assert path == str(tmp_path / "out/job-7.zip")
    with zipfile.ZipFile(path) as archive:
        assert set(archive.namelist()) == {f"model/train/{name}" for name in saved_names()}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engines": None}, "engines_number or effective_batch_size, but neither"),
        ({"effective_batch_size": 16}, "engines_number or effective_batch_size, but both"),
        ({"engines": None, "effective_batch_size": 10}, "effective_batch_size=10.*batch_size=4"),
        ({"engines": None, "effective_batch_size": 8.0}, "effective_batch_size must be a whole"),
        ({"epochs": "2"}, "epoch_number must be a whole"),
        ({"batch_size": 4.0}, "batch_size must be a whole"),
        ({"engines": 2.5}, "engines_number must be a whole"),
        ({"engines": 0}, "engines_number must be at least 1"),
        ({"validation_freq": 1.5}, "validation_freq"),
        ({"worker_num": 0}, "worker_num"),
    ],
)
def test_a_bad_argument_of_train_is_named_before_training(started, options, message):
    with pytest.raises(ripstop.UsageError, match=message):
        train(fabric(), **options)
    assert not started


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"datasets": (TRAIN, TEST)}, "datasets_function must be a function"),
        ({"datasets": lambda: TRAIN}, "datasets_function must return.*TensorDataset"),
        ({"datasets": lambda: None}, "datasets_function must return.*NoneType"),
        ({"datasets": lambda: (TRAIN, TEST, TEST)}, "datasets_function must return.*of 3"),
        ({"datasets": lambda: (DataLoader(TRAIN), TEST)}, "datasets_function.*DataLoader"),
        ({"datasets": lambda: (TRAIN, [])}, "datasets_function.*test set.*empty"),
        ({"datasets": lambda: ("a", "b")}, "datasets_function returned text"),
        ({"scaleup_function": lambda *_: 0}, r"scaleup_function\(0, 4\)"),
        ({"driver_logger": Older}, "driver_logger must be"),
        ({"worker_logger": Older(), "worker_logger_callback": Older()}, "either worker_logger"),
        ({"user_callback": print}, "user_callback"),
        ({"metrics": ["accuracy"]}, "metrics must be functions"),
        ({"fn_test": 3}, "fn_test must be a function"),
    ],
)
def test_a_bad_argument_of_the_model_is_named_before_training(started, options, message):
    with pytest.raises(ripstop.UsageError, match=message):
        train(fabric(**options))
    assert not started


def test_the_class_weights_decide_those_of_the_micro_batches():
    model, loss = zoo.mlp(), torch.nn.CrossEntropyLoss(torch.tensor([1.0, 5, 9]), ignore_index=0)
    expected, logger = loss(model(TRAIN.tensors[0]), TRAIN.tensors[1]).item(), Older()
    trained = FabricModel(model, lambda: (TRAIN, None), loss, zoo.sgd(model), None, None, logger)
    train(trained, batch_size=1, engines=32)
    assert logger.train[0][0] == pytest.approx(expected)


def test_callbacks_may_evaluate_and_nest_schedulers_but_not_hide_new_ones():
    hidden, modes = [], []

    class Careless(Callback):
        def on_epoch_begin(self, epoch):
            modes.append(self.model.training)

        def on_epoch_end(self, epoch):
            self.model.eval()
            hidden.append(StepLR(trained.optimizer, 3))

    trained = fabric(user_callback=Careless())
    outer = StepLR(trained.optimizer, 1)
    outer.inner = StepLR(trained.optimizer, 2)
    with pytest.warns(UserWarning, match="StepLR that was made during train"):
        train(trained, 2)
    assert modes == [True, True]
