"""`horovod.tensorflow.keras`, for Keras 3 on TensorFlow."""

from ripstop.compat.horovod.common.basics import *  # noqa: F403
from ripstop.compat.horovod.tensorflow.compression import Compression as Compression
from ripstop.compat.horovod.tensorflow.functions import allgather_object as allgather_object
from ripstop.compat.horovod.tensorflow.functions import (
    broadcast_global_variables as broadcast_global_variables,
)
from ripstop.compat.horovod.tensorflow.functions import broadcast_object as broadcast_object
from ripstop.compat.horovod.tensorflow.functions import broadcast_variables as broadcast_variables
from ripstop.compat.horovod.tensorflow.keras import callbacks as callbacks
from ripstop.compat.horovod.tensorflow.keras.functions import *  # noqa: F403
