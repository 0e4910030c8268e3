"""The elastic state of a PyTorch script."""

from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from ripstop.compat.horovod.common.elastic import ObjectState
from ripstop.compat.horovod.torch.functions import broadcast_optimizer_state, broadcast_parameters


class TorchState(ObjectState):
    """Carries a model, an optimizer and any other values, each as the attribute of its name.

    More models and optimizers, samplers and schedulers may be among the values.
    """

    def __init__(
        self, model: Module | None = None, optimizer: Optimizer | None = None, **values: Any
    ) -> None:
        super().__init__(model=model, optimizer=optimizer, **values)

    def restore(self) -> None:
        super().restore()
        for name in self._saved:
            if isinstance(value := getattr(self, name), Module):
                value.zero_grad()  # They are those of a step that never ended.

    def _content(self, name: str) -> Any:
        content = super()._content(name)
        is_in_graph = isinstance(content, Tensor) and not content.is_leaf  # Such as the last loss.
        return content.detach() if is_in_graph else content

    def sync(self) -> None:
        others = []
        for name in sorted(self._saved):
            value = getattr(self, name)
            tensors = value.state_dict() if isinstance(value, Module) else {}
            if tensors and all(isinstance(each, Tensor) for each in tensors.values()):
                broadcast_parameters(tensors, root_rank=0)
            elif isinstance(value, Optimizer):
                broadcast_optimizer_state(value, root_rank=0)
            else:
                others.append(name)
        self._sync_values(others)
        self.save()
