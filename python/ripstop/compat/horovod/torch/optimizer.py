"""`DistributedOptimizer`: the script's own optimizer, with gradients reduced before each step."""

import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from ripstop.compat.horovod.common import operations, runtime
from ripstop.compat.horovod.common.operations import Reduction
from ripstop.compat.horovod.common.process_sets import ProcessSet, global_process_set
from ripstop.compat.horovod.torch.collectives import allreduce
from ripstop.compat.horovod.torch.compression import Compression, Compressor, _check_compressor
from ripstop.compat.horovod.torch.reducer import Method, Reducer
from ripstop.compat.notices import no_effect
from ripstop.errors import UsageError, whole_number

_Closure = Callable[[], Any]


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _numbered(parameters: Sequence[Tensor], start: int = 0) -> dict[Tensor, str]:
    return {each: f"parameter {index}" for index, each in enumerate(parameters) if index >= start}


class _Distributed(Optimizer):
    """Comes before the script's class in the bases of a new one."""

    _method: Method

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keeps the groups, to which a scheduler of the wrapped optimizer writes."""
        groups = self.param_groups
        super().load_state_dict(state_dict)
        for group, loaded in zip(groups, self.param_groups, strict=True):
            group.update(loaded)
        self.param_groups = groups

    def _finish_backward(self) -> None:
        """For amp, which must not unscale gradients that are being reduced."""

    def _overflowed_anywhere(self, here: bool) -> bool:
        """For amp, so that all ranks skip the same steps."""
        if not self._method.is_needed():
            return here
        flag, ranks = torch.tensor(int(here), device="cpu"), self._method.process_set
        return bool(allreduce(flag, name="amp's overflow", op=Reduction.Max, process_set=ranks))


class _Averaging(_Distributed):
    _reducer: Reducer
    _skipping = False

    @property
    def backward_passes_per_step(self) -> int:
        return self._reducer.passes_per_step

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._reducer.passes_per_step = whole_number("backward_passes_per_step", passes, least=1)
        self._reducer.count_anew()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._reducer.count_anew()

    def _finish_backward(self) -> None:
        self._reducer.synchronize_ahead()

    def _overflowed_anywhere(self, here: bool) -> bool:
        is_reduced = self._reducer.synchronized or self._reducer.ahead
        return here if is_reduced else super()._overflowed_anywhere(here)

    def synchronize(self) -> None:
        """Waits until `.grad` holds the reduced gradients, say to clip them."""
        self._reducer.synchronize()

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """For a `step` after `synchronize`."""
        before, self._skipping = self._skipping, True
        try:
            yield
        finally:
            self._skipping = before

    def step(self, closure: _Closure | None = None, **options: Any) -> Any:
        reducer = self._reducer
        if not self._skipping and (closure is None or reducer.in_flight):
            if reducer.synchronized:
                warnings.warn(
                    "optimizer.step() called without optimizer.skip_synchronize() context after "
                    "optimizer.synchronize(), so the gradients are reduced twice.",
                    stacklevel=2,
                )
            self.synchronize()
        if closure is not None:
            options["closure"] = closure if self._skipping else lambda: self._evaluate(closure)
        try:
            return super().step(**options)
        finally:
            reducer.synchronized = reducer.ahead = False

    def _evaluate(self, closure: _Closure) -> Any:
        loss = closure()
        if not self._reducer.synchronized:
            self.synchronize()
        return loss

    def zero_grad(self, *arguments: Any, **options: Any) -> None:
        if runtime.active is not None and self._reducer.in_flight:
            raise AssertionError(
                "optimizer.zero_grad() was called after loss.backward() but before "
                "optimizer.step() or optimizer.synchronize(), while gradients are being reduced. "
                "Call one of those first."
            )
        self._reducer.reset()  # An epoch may end with fewer passes than a step takes.
        super().zero_grad(*arguments, **options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        known = len(_parameters(self))
        super().add_param_group(param_group)
        self._reducer.add(_numbered(_parameters(self), known))


class _Adaptive(_Distributed):
    """Adasum combines the steps that the ranks would each take, and not their gradients."""

    _names: dict[Tensor, str]
    backward_passes_per_step: int

    def set_backward_passes_per_step(self, passes: int) -> None:
        self.backward_passes_per_step = whole_number("backward_passes_per_step", passes, least=1)

    def synchronize(self) -> None:
        """Nothing is in flight before the step."""

    def skip_synchronize(self) -> None:
        raise AssertionError("skip_synchronize is not for hvd.Adasum, which reduces in step().")

    def step(self, *arguments: Any, **options: Any) -> Any:
        if not self._method.is_needed():
            return super().step(*arguments, **options)
        names = _numbered(_parameters(self))
        starts = {each: each.detach().clone() for each in names if each.requires_grad}
        loss = super().step(*arguments, **options)
        with torch.no_grad():
            deltas = {each: each - start for each, start in starts.items()}
            for each, start in starts.items():
                each.copy_(start)  # So a failure leaves the weights as they were.
            waits = [
                self._method.start(f"step of {self._names.get(each, names[each])}", [delta])
                for each, delta in deltas.items()
            ]
            operations.run_all(waits)
            for each, delta in deltas.items():
                each.add_(delta)
        return loss


# Else PyTorch would wrap these as well as the step within them, and run its hooks twice.
cast(Any, _Averaging.step).hooked = cast(Any, _Adaptive.step).hooked = True


def _names(optimizer: Optimizer, named_parameters: Iterable[Any] | None) -> dict[Tensor, str]:
    parameters = _parameters(optimizer)
    if named_parameters is None:
        return _numbered(parameters)
    pairs = list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise UsageError("named_parameters must be pairs, as model.named_parameters() gives them.")
    if twice := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise UsageError(f"the names in named_parameters must be unique, but these recur: {twice}.")
    names = {parameter: name for name, parameter in pairs}
    if unnamed := [index for index, each in enumerate(parameters) if each not in names]:
        raise UsageError(
            f"named_parameters lacks the optimizer's parameters {unnamed}. Name all, or none."
        )
    return {parameter: names[parameter] for parameter in parameters}


def _groups(groups: Any, parameters: Iterable[Tensor]) -> list[list[Tensor]]:
    if isinstance(groups, int):
        count = whole_number("groups", groups, least=0)
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        edges = [len(trained) * index // max(count, 1) for index in range(count + 1)]
        return [trained[start:end] for start, end in itertools.pairwise(edges)]
    if not isinstance(groups, list) or not all(
        isinstance(group, list) and all(isinstance(each, Tensor) for each in group)
        for group in groups
    ):
        raise UsageError("groups must be a number, or a list of lists of parameters.")
    members = [each for group in groups for each in group]
    if len(set(members)) < len(members):
        raise UsageError("a parameter occurs in groups more than once.")
    return groups


def _extended(optimizer: Optimizer, mixin: type[_Distributed], method: Method) -> Any:
    """An instance of a new subclass, which shares the groups and the state of `optimizer`."""
    base = type(optimizer)
    extended: Any = object.__new__(type(base.__name__, (mixin, base), {}))
    vars(extended).update(vars(optimizer), _method=method)
    vars(extended).pop("step", None)  # A scheduler's wrapper, which would call the old object.
    return extended


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: type[Compressor] = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Reduction.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns an optimizer of the same class whose gradients are reduced while backward runs.

    Args:
        named_parameters: The names by which ranks match gradients. Else their order counts.
        backward_passes_per_step: So many gradients add up on each rank before they are reduced.
        gradient_predivide_factor: Divides the terms of an average, and multiplies the result.
        groups: Lists of parameters that are each reduced at once, or how many such lists to make.
        num_groups: The older name for a number of `groups`.
    """
    runtime.current()
    op = operations.reduction(op)
    if not isinstance(optimizer, Optimizer):
        raise UsageError(f"optimizer must be a torch optimizer, but is {optimizer!r}.")
    if isinstance(optimizer, _Distributed):
        raise UsageError("this is a DistributedOptimizer already. Wrap an optimizer only once.")
    if hasattr(optimizer, "_amp_scaling"):
        raise UsageError("call hvd.DistributedOptimizer before amp.initialize.")
    _check_compressor(compression)
    if not isinstance(process_set, ProcessSet):
        raise UsageError(f"process_set must be a ProcessSet, but is {process_set!r}.")
    if not (isinstance(gradient_predivide_factor, Real) and gradient_predivide_factor > 0):
        raise UsageError(f"gradient_predivide_factor must be over 0: {gradient_predivide_factor}.")
    if gradient_predivide_factor != 1 and op is not Reduction.Average:
        raise UsageError(f"gradient_predivide_factor is for hvd.Average, but op is {op.name}.")
    passes = whole_number("backward_passes_per_step", backward_passes_per_step, least=1)
    names = _names(optimizer, named_parameters)
    grouping = _groups(num_groups if groups is None else groups, names)
    method = Method(op, compression, gradient_predivide_factor, sparse_as_dense, process_set)

    if op is Reduction.Adasum:
        if grouping:
            no_effect("groups with hvd.Adasum", "all of a step is reduced together")
        extended = _extended(optimizer, _Adaptive, method)
        extended._names = names
        extended.backward_passes_per_step = passes
        return extended
    extended = _extended(optimizer, _Averaging, method)
    extended._reducer = Reducer(method, names, passes)
    for group in grouping:
        extended._reducer.group(group)
    return extended
