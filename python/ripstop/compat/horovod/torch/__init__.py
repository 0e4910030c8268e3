"""`import horovod.torch as hvd`."""

from ripstop.compat.horovod.common.objects import allgather_object, broadcast_object
from ripstop.compat.horovod.torch import elastic, mpi_ops
from ripstop.compat.horovod.torch.compression import Compression
from ripstop.compat.horovod.torch.functions import broadcast_optimizer_state, broadcast_parameters
from ripstop.compat.horovod.torch.mpi_ops import *  # noqa: F403
from ripstop.compat.horovod.torch.optimizer import DistributedOptimizer
from ripstop.compat.horovod.torch.sync_batch_norm import SyncBatchNorm

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "SyncBatchNorm",
    "allgather_object",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "elastic",
]
__all__ += mpi_ops.__all__
