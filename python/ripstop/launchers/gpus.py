"""The GPUs that a launcher can see without loading PyTorch."""

import ctypes
import os

from ripstop.errors import UsageError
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


def in_groups(devices: list[str], each: int) -> list[str]:
    """Returns them, if they make whole groups of that size."""
    if not devices or len(devices) % each:
        raise UsageError(
            f"--devices-per-worker {each} needs a multiple of {each} devices, and this host has "
            f"{len(devices)}. Name them with --devices."
        )
    return devices
