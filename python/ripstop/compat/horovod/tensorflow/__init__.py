"""`horovod.tensorflow`, for eager execution, `tf.function` and the sessions of TensorFlow 1."""

from ripstop.compat.horovod.common.basics import *  # noqa: F403
from ripstop.compat.horovod.tensorflow.collectives import *  # type: ignore[assignment]  # noqa: F403
from ripstop.compat.horovod.tensorflow.compression import Compression as Compression
from ripstop.compat.horovod.tensorflow.functions import *  # noqa: F403
from ripstop.compat.horovod.tensorflow.optimizer import DistributedOptimizer as DistributedOptimizer
from ripstop.compat.horovod.tensorflow.tape import (
    DistributedGradientTape as DistributedGradientTape,
)
