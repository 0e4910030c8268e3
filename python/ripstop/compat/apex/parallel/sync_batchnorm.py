"""Batch normalisation over a group of torch.distributed."""

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ripstop.batch_norm import SharedBatchNorm
from ripstop.compat.apex.errors import ApexError


class SyncBatchNorm(SharedBatchNorm):
    """Before `init_process_group`, and in evaluation, it is an ordinary batch normalisation."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: dist.ProcessGroup | None = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.process_group = process_group
        self.channel_last = channel_last
        self.fuse_relu = fuse_relu

    def forward(self, input: Tensor, z: Tensor | None = None) -> Tensor:
        """`z` is a residual, which is added before the ReLU."""
        if self.channel_last:
            output = super().forward(input.movedim(-1, 1)).movedim(1, -1)
        else:
            output = super().forward(input)
        output = output if z is None else output + z
        return output.relu() if self.fuse_relu else output

    def _ranks(self) -> int:
        return dist.get_world_size(self.process_group) if dist.is_initialized() else 1

    def _sum(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor, group=self.process_group)
        return tensor


def convert_syncbn_model(
    module: nn.Module, process_group: dist.ProcessGroup | None = None, channel_last: bool = False
) -> nn.Module:
    """The new layers hold the old ones' parameters, so an optimizer may exist already."""
    if not isinstance(module, _BatchNorm):
        for name, child in module.named_children():
            setattr(module, name, convert_syncbn_model(child, process_group, channel_last))
        return module
    settings = (module.eps, module.momentum, module.affine, module.track_running_stats)
    layer = SyncBatchNorm(module.num_features, *settings, process_group, channel_last)
    for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
        setattr(layer, name, getattr(module, name))
    return layer.train(module.training)


def create_syncbn_process_group(group_size: int) -> dist.ProcessGroup | None:
    """This rank's group of `group_size` neighbours, or for 0 all ranks. Every rank calls it."""
    if group_size == 0:
        return None
    if group_size < 0 or dist.get_world_size() % group_size:
        raise ApexError(f"{dist.get_world_size()} ranks do not make groups of {group_size}.")
    group: dist.ProcessGroup = dist.new_subgroups(group_size)[0]
    return group
