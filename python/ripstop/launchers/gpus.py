"""The GPUs that a launcher can see without loading PyTorch."""

import ctypes
import os

from ripstop.runs import DEVICES_VARIABLE


def visible() -> list[str]:
    """Their names for --devices, or those in RIPSTOP_DEVICES if that is set."""
    if chosen := os.environ.get(DEVICES_VARIABLE):
        return chosen.split(",")
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return [] if failed else [f"cuda:{index}" for index in range(count.value)]
