"""What the Trainer does with a gradient: unscale, clip and step."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from numbers import Real

import torch
from torch import Tensor
from torch.optim import Optimizer

from ripstop.errors import UsageError
from ripstop.fused import FusedUpdate
from ripstop.hindrances import Meddling, hindrance_in
from ripstop.precision import Precision
from ripstop.step import Step


class Update:
    """Takes the fused path where it can, and else the general one, through `optimizer.step`."""

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        clip_norm: float | None,
        precision: Precision,
        *,
        meddling: Meddling,
        fuse: bool,
        split: bool,
    ) -> None:
        if clip_norm is not None and not (isinstance(clip_norm, Real) and clip_norm > 0):
            raise UsageError(f"clip_norm must be a number above 0, but is {clip_norm!r}.")
        self._plain = [optimizer for optimizer in optimizers if not _needs_closure(optimizer)]
        self._with_closure = [optimizer for optimizer in optimizers if _needs_closure(optimizer)]
        self._optimizers = optimizers
        self._fused = FusedUpdate(optimizers) if fuse else None
        self._meddling = meddling
        self._hindrance = ""
        self._logged: str | None = None
        self._clip_norm = clip_norm
        self._precision = precision
        for optimizer in optimizers if split else ():
            _check_for_stages(optimizer)
        if precision.scales and self._with_closure:
            raise UsageError(
                f"{type(self._with_closure[0]).__name__} takes a closure, which cannot be skipped "
                'when fp16 overflows. Use precision="bf16".'
            )

    def begin_call(self) -> None:
        self._logged = None

    def prepare(self, step: Step) -> None:
        """Before the step's inner loop."""
        if self._fused is None:
            self._hindrance = "the Trainer has fused=False"
        elif step._plan.on_devices:
            self._hindrance = "the model is not on the CPU"
        elif step._conference is not None and step._conference.has_ties:
            self._hindrance = "weights are tied across stages"
        else:
            held = None if step._conference is None else set(step._loop.state.held().values())
            self._hindrance = self._meddling.find_in(self._optimizers) or hindrance_in(
                self._optimizers, held
            )
        step._fused = not self._hindrance
        step._loss_scale = self._precision.loss_scale()

    def apply(self, step: Step, compute_again: Callable[[], float]) -> None:
        """`compute_again` replaces the gradient with that at the present weights."""
        core, sums = step._loop.core, step._loop.gradients
        conference, in_core = step._conference, step._fused
        step._fused = False  # A callback may repeat the inner loop.
        if in_core and sums.any_sparse(core):
            self._hindrance = "a gradient is sparse"
        if conference is not None and conference.has_ties:
            conference.sum_tied_gradients()
        elif conference is not None:
            self._hindrance = next(filter(None, conference.gather(self._hindrance)), "")
        if in_core and self._hindrance:
            sums.assign(core)
        if self._logged != self._hindrance:
            core.log_update_path(self._hindrance)
            self._logged = self._hindrance
        if self._fused is None or self._hindrance:
            self._apply_generally(step, compute_again)
            return
        updated, overflowed = self._fused.apply(
            core,
            sums.trained(),
            step._loop.state.parameters().values(),
            self._clip_norm,
            step._loss_scale,
        )
        # A stage may have nothing to train.
        if updated or overflowed or (conference is not None and core.gradient_weight() > 0):
            self._precision.adapt(overflowed)

    def _apply_generally(self, step: Step, compute_again: Callable[[], float]) -> None:
        for optimizer in self._unscale(step) if self._precision.scales else self._plain:
            self._clip(optimizer, step)
            optimizer.step()
        for optimizer in self._with_closure:
            optimizer.step(self._closure(optimizer, step, compute_again))  # type: ignore[arg-type]

    def _unscale(self, step: Step) -> list[Optimizer]:
        """Adapts the scale. Returns the optimizers that have a gradient, all of it finite."""
        parts = [[p.grad for p in _trained(o) if p.grad is not None] for o in self._plain]
        own = [self._precision.unscale(part) if part else None for part in parts]
        stages = [own] if step._conference is None else step._conference.gather(own)
        overflows = [set(flags) - {None} for flags in zip(*stages, strict=True)]
        if any(overflows):
            self._precision.adapt(any(True in flags for flags in overflows))
        return [o for o, flags in zip(self._plain, overflows, strict=True) if flags == {False}]

    def _clip(self, optimizer: Optimizer, step: Step) -> None:
        if self._clip_norm is not None:
            gather = step._conference.gather_norms if step._conference else None
            _clip_gradients(_trained(optimizer), self._clip_norm, gather)

    def _closure(
        self, optimizer: Optimizer, step: Step, compute_again: Callable[[], float]
    ) -> Callable[[], Tensor]:
        ready = [step.loss]  # The first gradient is there already.

        def closure() -> Tensor:
            value = ready.pop() if ready else compute_again()
            self._clip(optimizer, step)
            return torch.tensor(value, dtype=torch.float64)

        return closure


def _clip_gradients(
    parameters: Sequence[Tensor],
    limit: float,
    gather: Callable[[Mapping[int, Tensor]], list[Tensor]] | None,
) -> None:
    """As torch's clip_grad_norm_, which does not take sparse gradients.

    With a split model, `gather` turns this stage's norms into those of all gradients.
    """
    gradients = {place: p.grad for place, p in enumerate(parameters) if p.grad is not None}
    terms = entries = [g.values() if g.is_sparse else g for g in gradients.values()]
    if gather is not None:  # The norm of a norm is that number, to the bit.
        norms = torch._foreach_norm(entries) if entries else ()
        terms = gather(dict(zip(gradients, norms, strict=True)))
    scale = (limit / (torch.nn.utils.get_total_norm(terms) + 1e-6)).clamp(max=1.0)
    for tensor in entries:
        tensor.mul_(scale.to(tensor.device))


def _check_for_stages(optimizer: Optimizer) -> None:
    name = type(optimizer).__name__
    if _needs_closure(optimizer) or optimizer.defaults.get("max_grad_norm"):
        raise UsageError(
            f"{name} works on all parameters at once, so its model cannot be split. Use another "
            "optimizer, or the Trainer's clip_norm in place of its max_grad_norm."
        )
    if not type(optimizer).__module__.startswith(("torch.optim", "ripstop.")):
        warnings.warn(
            f"{name} will see only one stage's gradients. If it takes a norm or a mean over "
            "several parameters, the result depends on the cuts.",
            stacklevel=4,
        )


def _trained(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty
