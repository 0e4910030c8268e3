"""There is no `horovod.mxnet`, and its import says why."""

raise ImportError(
    "Ripstop has no horovod.mxnet, because Apache retired MXNet in 2023. Move the script to "
    "horovod.torch or horovod.tensorflow, whose calls are the same.",
    name="horovod.mxnet",
)
