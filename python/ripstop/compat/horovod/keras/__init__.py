"""`horovod.keras`. With Keras 3, `tf.keras` is `keras`, so the two packages are alike."""

from ripstop.compat.horovod.tensorflow.keras import *  # noqa: F403
