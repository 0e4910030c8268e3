"""Batch normalisation over the samples of all ranks."""

from torch import Tensor

from ripstop.batch_norm import SharedBatchNorm
from ripstop.compat.horovod.common import basics
from ripstop.compat.horovod.torch.collectives import allreduce


class SyncBatchNorm(SharedBatchNorm):
    """Takes the arguments of `torch.nn.BatchNorm2d`, and inputs of any number of dimensions."""

    def _ranks(self) -> int:
        return basics.size()

    def _shares_statistics(self) -> bool:
        return self.training or not self.track_running_stats

    def _sum(self, tensor: Tensor) -> Tensor:
        return allreduce(tensor, name="SyncBatchNorm", op=basics.Sum)
