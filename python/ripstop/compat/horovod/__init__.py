"""Horovod 0.28 on Ripstop. docs/horovod.md lists what is supported, and each difference."""

from ripstop.compat.horovod.runner import run

__all__ = ["run"]
__version__ = "0.28.1"
