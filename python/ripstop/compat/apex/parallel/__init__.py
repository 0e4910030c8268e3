"""`apex.parallel`: data parallelism on any back end of torch.distributed."""

from torch.distributed import ReduceOp

from ripstop.compat.apex.parallel.distributed import DistributedDataParallel, Reducer
from ripstop.compat.apex.parallel.sync_batchnorm import (
    SyncBatchNorm,
    convert_syncbn_model,
    create_syncbn_process_group,
)

__all__ = [
    "DistributedDataParallel",
    "ReduceOp",
    "Reducer",
    "SyncBatchNorm",
    "convert_syncbn_model",
    "create_syncbn_process_group",
]
