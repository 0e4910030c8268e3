"""The modules that an `agg_optimizer` can have."""

from ripstop.errors import real_number
from ripstop.federated.aggregators import ServerStep


class _Module:
    _step: ServerStep


class MomentumModule(_Module):
    def __init__(self, beta: float = 0.9) -> None:
        self._step = ServerStep("momentum", beta1=real_number("beta", beta, 0, 1))


class AdamModule(_Module):
    _RULE = "adam"

    def __init__(self, beta_1: float = 0.9, beta_2: float = 0.99, *, eps: float = 1e-7) -> None:
        self._step = ServerStep(
            self._RULE,
            beta1=real_number("beta_1", beta_1, 0, 1 - 1e-12),
            beta2=real_number("beta_2", beta_2, 0, 1 - 1e-12),
            epsilon=real_number("eps", eps, 1e-30),
            corrects_bias=True,
        )


class YogiModule(AdamModule):
    _RULE = "yogi"
