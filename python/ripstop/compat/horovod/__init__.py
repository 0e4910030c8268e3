"""Horovod 0.28 on Ripstop. docs/horovod.md lists what is supported, and each difference."""
