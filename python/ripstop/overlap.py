"""Sums gradients during backward, as soon as each is final."""

from contextlib import ExitStack
from functools import partial

from torch import Tensor

from ripstop import _core
from ripstop.gradients import Gradients

_LEAST_BYTES = 1 << 18  # A smaller gradient is not worth waking a thread.


class Overlap:
    """For a micro-batch with a single backward call.

    Even that may add to a gradient twice, through reentrant checkpointing, or a hook may change
    one. Then the micro-batch is computed again, and this worker overlaps no more.
    """

    def __init__(self) -> None:
        self._given: list[tuple[Tensor, Tensor, int]] = []
        self._given_up = False

    def backward(self, loss: Tensor, weight: float, core: _core.Job, gradients: Gradients) -> None:
        if self._given_up or not core.has_spare_core():
            loss.backward()
            return
        seen: set[int] = set()

        def give(index: int, parameter: Tensor) -> None:
            gradient = parameter.grad
            if index in seen or gradient is None or not gradients.is_plain(parameter, gradient):
                return
            seen.add(index)
            self._given.append((parameter, gradient, gradient._version))
            core.submit_early(weight, index, gradient.data_ptr())

        with ExitStack() as hooks:
            for index, parameter in enumerate(gradients.trained()):
                if parameter.nbytes >= _LEAST_BYTES:
                    hook = parameter.register_post_accumulate_grad_hook(partial(give, index))
                    hooks.callback(hook.remove)
            try:
                loss.backward()
            except BaseException:
                core.withdraw()  # Its thread must not outlive the gradients.
                self.release()
                raise

    def were_final(self) -> bool:
        """Whether the gradients that the core has been given are still the micro-batch's."""
        if any(p.grad is not given or given._version != at for p, given, at in self._given):
            self._given_up = True
            return False
        return True

    def release(self) -> None:
        """Once the core has done with them."""
        self._given.clear()
