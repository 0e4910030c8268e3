"""The modules `fabric_model` and `pyedt.fabric_model`."""

import os
import sys
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

import ripstop
from ripstop import session
from ripstop.compat.fabric import attributes, environment, results
from ripstop.compat.fabric.datasets import Datasets
from ripstop.compat.fabric.hooks import Hooks
from ripstop.compat.fabric.loggers import DriverLogger, Logger
from ripstop.compat.fabric.steps import Evaluator, Steps, top1_percent
from ripstop.errors import UsageError, whole_number

__all__ = ["FabricModel"]

_LOADERS_VARIABLE = "SPARK_EGO_DATA_LOADER_NUM"


class FabricModel:
    """Trains a PyTorch model on a `ripstop.Trainer`. docs/fabric.md explains each argument."""

    def __init__(
        self,
        model: nn.Module,
        datasets_function: Any,
        loss_function: Any,
        optimizer: Optimizer,
        metrics: Any = None,
        worker_logger_callback: Any = None,
        driver_logger_callback: Any = None,
        save_to_onnx: bool = False,
        keras_custom_objects: Any = None,
        fn_batch_collate: Any = None,
        *,
        evaluator: Evaluator | None = None,
        user_callback: Any = None,
        scaleup_function: Callable[[int, int], int] | None = None,
        driver_logger: Any = None,
        worker_logger: Any = None,
        enable_onnx: bool = False,
        fn_step_train: Any = None,
        fn_test: Any = None,
    ) -> None:
        for name, value, kind in (("model", model, nn.Module), ("optimizer", optimizer, Optimizer)):
            if not isinstance(value, kind):
                raise UsageError(
                    f"{name} must be a torch {kind.__name__}, but is a {type(value).__name__}."
                )
        functions = {"evaluator": evaluator, "scaleup_function": scaleup_function}
        functions |= {"fn_step_train": fn_step_train, "fn_test": fn_test}
        functions |= {"fn_batch_collate": fn_batch_collate, "loss_function": loss_function}
        for name, function in functions.items():
            needed = name == "loss_function" and fn_step_train is None
            if not callable(function) and (function is not None or needed):
                raise UsageError(f"{name} must be a function, but is {function!r}.")
        self.model = model
        self.optimizer = optimizer
        self._datasets = Datasets(datasets_function)
        self._functions: dict[str, Any] = functions
        self._metrics = _named_metrics(evaluator, metrics)
        self._callbacks = _callbacks(user_callback)
        self._driver_logger = _logger("driver_logger", driver_logger, driver_logger_callback, model)
        self._worker_logger = _logger("worker_logger", worker_logger, worker_logger_callback, model)
        self._onnx = bool(save_to_onnx or enable_onnx)
        if self._onnx:
            results.check_onnx()
        self._keras_custom_objects = keras_custom_objects
        self._mentioned: set[str] = set()
        self._trainings = 0
        environment.set_defaults()

    def get_optimizer(self) -> Optimizer:
        return self.optimizer

    def get_loss_function(self) -> Any:
        return self._functions["loss_function"]

    def train(
        self,
        epoch_number: int,
        batch_size: int,
        engines_number: int | None = None,
        num_dataloader_threads: int = 4,
        validation_freq: int = 1,
        checkpoint_freq: int = 1,
        effective_batch_size: int | None = None,
        *,
        worker_num: int | None = None,
        worker_memory: object = None,
        driver_memory: object = None,
        hardware_spec: object = None,
        worker_device_num: object = None,
    ) -> None:
        """Trains on the workers of `ripstop run`, or else on `worker_num` that it starts."""
        epochs = whole_number("epoch_number", epoch_number, least=1)
        batch_size = whole_number("batch_size", batch_size, least=1)
        engines = _engines(batch_size, engines_number, effective_batch_size)
        workers = len(os.sched_getaffinity(0))
        if worker_num is not None:
            workers = whole_number("worker_num", worker_num, least=1)
        loading = {
            "batch_size": batch_size,
            "collate_fn": self._functions["fn_batch_collate"],
            "loader_workers": _loader_workers(num_dataloader_threads),
        }
        frequencies = {"validation_freq": validation_freq, "checkpoint_freq": checkpoint_freq}
        frequencies = {name: _frequency(name, value) for name, value in frequencies.items()}
        schedule = self._schedule(engines, epochs)
        self._mention_unused(
            worker_memory=worker_memory,
            driver_memory=driver_memory,
            hardware_spec=hardware_spec,
            worker_device_num=worker_device_num,
            keras_custom_objects=self._keras_custom_objects,
            worker_num=worker_num if session.under_agent() else None,
        )
        results.model_folder()

        hooks = self._hooks(epochs, loading, frequencies)
        trainer = ripstop.Trainer(
            self.model,
            self.optimizer,
            self.get_loss_function(),  # It says what a micro-batch's loss is a mean over.
            engines=schedule,
            step_fn=hooks.steps.train,
            eval_fn=hooks.eval_fn,
            callbacks=[hooks],
            monitors=[DriverLogger(self._driver_logger)] if self._driver_logger else [],
            state={f"scheduler {number}": item for number, item in enumerate(hooks.schedulers)},
        )
        trainer.fit(hooks.train_set, epochs=epochs, workers=min(workers, engines), **loading)
        self._trainings += 1

    def _schedule(self, engines: int, epochs: int) -> int | Callable[[int], int]:
        if (scaleup := self._functions["scaleup_function"]) is None:
            return engines
        return [
            whole_number(f"scaleup_function({epoch}, {engines})", scaleup(epoch, engines), least=1)
            for epoch in range(epochs)
        ].__getitem__

    def _hooks(self, epochs: int, loading: dict[str, Any], frequencies: dict[str, int]) -> Hooks:
        train_set, test_set = self._datasets.load()
        params = {"optimizer": self.optimizer, "epochs": epochs}
        for callback in self._callbacks:
            callback.model = self.model
            callback.params = (getattr(callback, "params", None) or {}) | params
        driver, worker = self._driver_logger, self._worker_logger
        shared = driver is not None and worker is not None and driver.target is worker.target
        steps = Steps(
            self.model,
            self.optimizer,
            self.get_loss_function(),
            self._metrics,
            self._functions["fn_step_train"],
            self._functions["fn_test"],
            fn_args=params,
            train_loader=DataLoader(
                train_set, loading["batch_size"], collate_fn=loading["collate_fn"]
            ),
            logger=worker.twin() if worker and shared else worker,
        )
        return Hooks(
            steps,
            self._callbacks,
            train_set,
            test_set,
            loading,
            frequencies["validation_freq"],
            frequencies["checkpoint_freq"],
            attributes.schedulers_of(self.optimizer),
            onnx=self._onnx,
            worker_logger_begins_and_ends=not shared,
        )

    def _mention_unused(self, **arguments: object) -> None:
        names = [n for n, v in arguments.items() if v is not None and n not in self._mentioned]
        self._mentioned.update(names)
        if names:
            with ripstop.once(f"mention {names}") as mine:
                if mine:
                    print(
                        f"ripstop: these have no effect here: {', '.join(names)}", file=sys.stderr
                    )

    def download(self, out_dir: str | os.PathLike[str] = ".") -> str:
        """Writes RESULT_DIR as a zip file into `out_dir`, and returns that file's path."""
        path = results.archive_path(out_dir)
        with ripstop.once(f"download {path} {self._trainings}") as mine:
            if mine:
                results.archive(path)
        return str(path)


def _engines(batch_size: int, engines: int | None, effective: int | None) -> int:
    if (engines is None) == (effective is None):
        raise UsageError(
            "give either engines_number or effective_batch_size, but "
            f"{'neither is' if engines is None else 'both are'} given."
        )
    if engines is not None:
        return whole_number("engines_number", engines, least=1)
    total = whole_number("effective_batch_size", effective, least=1)
    if total % batch_size:
        raise UsageError(
            f"effective_batch_size={total} is no multiple of batch_size={batch_size}. Use "
            f"{(total // batch_size + 1) * batch_size}, say."
        )
    return total // batch_size


def _loader_workers(asked: int) -> int:
    if not (text := os.environ.get(_LOADERS_VARIABLE, "").strip()):
        return whole_number("num_dataloader_threads", asked, least=0)
    return whole_number(_LOADERS_VARIABLE, int(text) if text.isdecimal() else text, least=0)


def _frequency(name: str, value: Any) -> int:
    return 0 if isinstance(value, Real) and value < 1 else whole_number(name, value, least=1)


def _as_list(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple) else [given]


def _named_metrics(evaluator: Evaluator | None, given: Any) -> dict[str, Evaluator]:
    named = dict(given) if isinstance(given, Mapping) else {}
    for number, metric in enumerate([] if named else _as_list(given or None)):
        name = getattr(metric, "__name__", type(metric).__name__)
        named[f"{name}_{number}" if name in (*named, "loss") else name] = metric
    for metric in named.values():
        if not callable(metric):
            raise UsageError(f"metrics must be functions of (outputs, labels), not {metric!r}.")
    accuracy = evaluator or named.get("accuracy") or next(iter(named.values()), top1_percent)
    return named | {"accuracy": accuracy}


def _callbacks(given: Any) -> list[Any]:
    callbacks = _as_list(given)
    for item in callbacks:
        has_hook = hasattr(item, "on_epoch_begin") or hasattr(item, "on_epoch_end")
        if isinstance(item, type) or not has_hook:
            raise UsageError(f"user_callback must be Callback objects, not {item!r}.")
    return callbacks


def _logger(name: str, older: Any, newer: Any, model: nn.Module) -> Logger | None:
    if older is not None and newer is not None and older is not newer:
        raise UsageError(f"give either {name} or {name}_callback. They mean the same.")
    logger = newer if older is None else older
    return None if logger is None else Logger(name, logger, model)
