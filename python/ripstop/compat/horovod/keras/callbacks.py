"""`horovod.keras.callbacks`."""

from ripstop.compat.horovod.tensorflow.keras.callbacks import *  # noqa: F403
