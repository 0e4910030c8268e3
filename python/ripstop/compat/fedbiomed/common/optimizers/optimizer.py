"""An optimizer for the server."""

from collections.abc import Sequence
from dataclasses import replace

from ripstop.compat.fedbiomed.common.optimizers.declearn import _Module
from ripstop.errors import UsageError, real_number
from ripstop.federated.aggregators import ServerStep


class Optimizer:
    def __init__(
        self,
        lr: float,
        decay: float = 0.0,
        modules: Sequence[_Module] | None = None,
        regularizers: Sequence[object] | None = None,
    ) -> None:
        modules = list(modules or ())
        if regularizers or len(modules) > 1 or not all(isinstance(m, _Module) for m in modules):
            raise UsageError(
                "an Optimizer can have one AdamModule, YogiModule or MomentumModule, and no "
                "regularizers. For anything else, write an Aggregator."
            )
        step = modules[0]._step if modules else ServerStep()
        self._step = replace(
            step, rate=real_number("lr", lr, 0), decay=real_number("decay", decay, 0)
        )
