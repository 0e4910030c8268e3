"""One step of the user's own loop."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, SupportsFloat

import torch
from torch import Tensor

from ripstop import _core, devices, randomness
from ripstop.boundary import BoundaryMark
from ripstop.buffers import CommittedBuffers
from ripstop.device_sums import DeviceSums
from ripstop.errors import RipstopError, UsageError
from ripstop.gradients import Gradients
from ripstop.loader import Loader
from ripstop.overlap import Overlap
from ripstop.session import Session
from ripstop.source import Loaded, Order
from ripstop.state import CarriedState
from ripstop.tensors import Outgoing, borrow

if TYPE_CHECKING:
    from ripstop.pipeline.conference import Conference


@dataclass(frozen=True)
class Loop:
    """What the steps of one call share."""

    session: Session
    core: _core.Job
    state: CarriedState
    gradients: Gradients
    overlap: Overlap
    loader: Loader
    device: torch.device
    exact: bool


@dataclass
class Body:
    """What the inner loop's body has said about its micro-batch."""

    loaded: Loaded
    loading_s: float
    weight: float | None = None
    loss: float | None = None
    through_backward: bool = False
    records: dict[str, float] = field(default_factory=dict)

    def final_weight(self) -> float:
        return self.loaded.samples if self.weight is None else self.weight


class Step:
    """Iterate over it for this worker's micro-batches, of which there may be any number, or none.

    When that inner loop ends, each parameter's `.grad` is the gradient of the whole batch.
    Iterating again repeats the batch at the present weights, as an optimizer's closure needs.

    Attributes:
        index: The step's number. It counts from 0, and continues across calls.
        epoch: Its epoch, likewise.
        begins_epoch: Whether it is the epoch's first.
        workers: How many there were when it began. For logs only: no result may depend on it.
    """

    def __init__(self, loop: Loop, plan: _core.Step) -> None:
        self.index = plan.index
        self.epoch = plan.epoch
        self.begins_epoch = plan.begins_epoch
        self.workers = plan.workers
        self._plan = plan
        # The Trainer sets these three.
        self._loss_scale: float | None = None
        self._fused = False  # The gradient stays in the core, for the fused update.
        self._one_backward = False
        self._conference: Conference | None = None  # With a split model.
        self._loop = loop
        self._mark = BoundaryMark(loop.state)
        self._buffers: CommittedBuffers | None = None  # During a pass.
        self._body: Body | None = None
        self._sums: DeviceSums | None = None
        self._means: dict[str, tuple[float, float]] | None = None

    def __iter__(self) -> Iterator[Any]:
        loop = self._loop
        with self._passing() as buffers:
            while (batch := loop.core.next_batch()) is not None:
                body = self._load(batch)
                if body.loaded.samples:
                    randomness.reseed(batch.compute_seed)
                    self._body = body
                    yield devices.move(body.loaded.data, loop.device)
                    self._body = None
                own_buffers = Outgoing(buffers.current() if batch.engine == 0 else {})
                if loop.overlap.were_final():
                    self._submit(batch.engine, body, own_buffers)
                else:
                    loop.core.withdraw()
                loop.overlap.release()
                loop.gradients.clear()
                buffers.reset()

    @contextmanager
    def _passing(self) -> Iterator[CommittedBuffers]:
        """Begins a gradient, and takes it over once its micro-batches are through."""
        loop = self._loop
        core, gradients = loop.core, loop.gradients
        if core.step_index() > self.index + 1:
            raise UsageError(f"step {self.index} has ended.")
        with loop.session.passing():
            parameters = list(loop.state.held().values())
            if self._plan.on_devices:
                self._sums = DeviceSums(parameters, loop.session.connections, exact=loop.exact)
            core.begin_gradient(gradients.begin(parameters), self._sums, self._fused)
            self._mark.begin_pass()
            buffers = self._buffers = CommittedBuffers(loop.state.slots())
            gradients.clear()
            yield buffers
            self._buffers = None
            buffers.commit(borrow(core.tensors()))
            if self._sums is not None:
                self._sums.assign(core.gradient_weight())
            elif not self._fused:
                gradients.assign(core)
            self._means = {name: (mean, weight) for name, mean, weight in core.metrics()}
            self._plan = core.step()
            randomness.reseed(self._plan.update_seed)

    def _load(self, batch: _core.MicroBatch) -> Body:
        started = time.perf_counter()
        loaded = self._loop.loader.load(Order.of(batch), self._loop.core)
        return Body(loaded, time.perf_counter() - started)

    def _submit(self, engine: int, body: Body, buffers: Outgoing) -> None:
        gradients = self._loop.gradients
        weight = body.final_weight()
        metrics = [(name, value, weight) for name, value in body.records.items()]
        if body.loss is not None:
            metrics.append(("loss", body.loss, weight))
        elif not gradients.exist():
            weight = 0  # The body skipped this micro-batch.
        if self._loss_scale is not None and weight > 0 and not body.through_backward:
            raise UsageError("in fp16 the loss must be scaled. Return it, or call step.backward.")
        shard = None
        if self._loop.loader.source.streamed:
            _, samples, following = body.loaded
            shard = _core.ShardProgress(
                following.position if following else "", samples, not following
            )
        if self._sums is not None:
            self._sums.add(engine, weight)
        raw = gradients.collect() if self._sums is None else []
        self._loop.core.submit(weight, raw, metrics, buffers.raw, shard, body.loading_s)

    def backward(
        self,
        loss: Tensor,
        *,
        weight: SupportsFloat | None = None,
        inputs: Iterable[Tensor] | None = None,
        retain_graph: bool = False,
    ) -> None:
        """Backpropagates the micro-batch's mean loss. Several calls on one micro-batch add up.

        Args:
            weight: What the mean is over, such as the number of tokens. The default is the number
                of samples. A micro-batch of weight 0 is left out, and its loss may be NaN.
            inputs: Only these parameters get a gradient, such as those of one model of a list.
            retain_graph: Keep the graph for another call.
        """
        body = self._open_body("backward")
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise UsageError("the loss must be a tensor with one element: the micro-batch's mean.")
        self.record_loss(loss, weight=weight)
        if body.weight != 0:
            only = None if inputs is None else [tensor for tensor in inputs if tensor.requires_grad]
            scaled = loss if self._loss_scale is None else loss.float() * self._loss_scale
            if self._one_backward and self._sums is None:
                loop = self._loop
                loop.overlap.backward(scaled, body.final_weight(), loop.core, loop.gradients)
            else:
                scaled.backward(inputs=only, retain_graph=retain_graph)
            body.through_backward = True

    def record_loss(self, loss: SupportsFloat, *, weight: SupportsFloat | None = None) -> None:
        """As `backward`, for a loss that the script backpropagates itself."""
        body = self._open_body("record_loss")
        if weight is not None:
            given = _number("weight", weight)
            if not 0 <= given < math.inf:
                raise UsageError(f"weight must be finite and at least 0, but is {given}.")
            if body.weight not in (None, given):
                raise UsageError(
                    f"this micro-batch has weight={body.weight:g} and now gets {given:g}. It has "
                    "one weight; scale the second loss instead."
                )
            body.weight = given
        value = _number("the loss", loss)
        body.loss = value if body.loss is None else body.loss + value
        if body.weight != 0 and not math.isfinite(value):
            raise RipstopError(
                f"the loss is {value}, which is not finite. Check the samples, clip gradients, or "
                "start anew with a lower learning rate. If the micro-batch has no targets, give it "
                "weight 0, through step.backward(weight=) or the Trainer's weight_fn."
            )

    def record(self, **values: SupportsFloat) -> None:
        """Notes the micro-batch's means. `metrics` gives them for the whole batch."""
        body = self._open_body("record")
        if "loss" in values:
            raise UsageError("step.backward records the loss. Give this value another name.")
        body.records |= {name: _number(name, value) for name, value in values.items()}

    @property
    def ends_epoch(self) -> bool:
        """Whether it is the epoch's last."""
        return self._settled_plan().ends_epoch

    @property
    def is_last(self) -> bool:
        """Whether the call runs out of epochs or steps with it."""
        return self._settled_plan().is_last

    def _settled_plan(self) -> _core.Step:
        if self._loop.loader.source.streamed and self._means is None:
            raise UsageError("whether a stream ends with a step is known after the inner loop.")
        return self._plan

    @property
    def loss(self) -> float:
        """The whole batch's weighted mean loss; NaN if no micro-batch had any weight."""
        return self._committed().get("loss", (math.nan, 0))[0]

    @property
    def weight(self) -> float:
        """The total weight behind `loss`."""
        return self._committed().get("loss", (math.nan, 0.0))[1]

    @property
    def metrics(self) -> dict[str, float]:
        """The whole batch's weighted mean of each recorded value."""
        return {name: mean for name, (mean, _) in self._committed().items() if name != "loss"}

    def _has_loss(self) -> bool:
        return self._body is not None and self._body.loss is not None

    def _open_body(self, method: str) -> Body:
        if self._body is None:
            raise UsageError(f"step.{method} belongs inside the inner loop, `for batch in step`.")
        return self._body

    def _committed(self) -> dict[str, tuple[float, float]]:
        if self._means is None or self._buffers is not None:
            raise UsageError("a step's loss and metrics are known only after its inner loop.")
        return self._means

    def _rewind(self) -> bool:
        """After a fault in the inner loop, returns to the boundary's state if that is possible."""
        if self._buffers is not None:
            self._buffers.reset()
        return self._mark.rewind()


def _number(name: str, value: Any) -> float:
    try:
        return float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"{name} must be a single number, but is {value!r}.") from None
