"""Horovod's environment variables."""

import math
import os
from dataclasses import dataclass

from ripstop.compat.notices import no_effect
from ripstop.errors import UsageError

_WITHOUT_EFFECT = {
    "HOROVOD_CYCLE_TIME": "operations start as soon as they are ready",
    "HOROVOD_AUTOTUNE": "there is no cycle time to tune",
    "HOROVOD_AUTOTUNE_LOG": "there is no cycle time to tune",
    "HOROVOD_DISABLE_GROUP_FUSION": "fusion changes no result",
    "HOROVOD_LOG_LEVEL": "only stalls and errors are reported",
    "HOROVOD_THREAD_AFFINITY": "threads are not bound to cores",
    "HOROVOD_TORUS_ALLREDUCE": "each host always reduces its own ranks first",
    "HOROVOD_HIERARCHICAL_ALLREDUCE": "each host always reduces its own ranks first",
    "HOROVOD_HIERARCHICAL_ALLGATHER": "ranks of one host always use shared memory",
    "HOROVOD_CPU_OPERATIONS": "tensors move through shared memory and Gloo",
    "HOROVOD_CONTROLLER": "it uses no MPI",
}


@dataclass(frozen=True)
class Settings:
    """None stands for the core's default."""

    fusion_bytes: int | None
    cache_slots: int | None
    stall_report_s: float | None
    stall_timeout_s: float | None
    timeline: str | None
    mark_cycles: bool


def _number(name: str, most: int = 2**62) -> float | None:
    text = os.environ.get(name, "").strip()
    if not text:
        return None
    try:
        if 0 <= float(text) <= most:
            return float(text)
    except ValueError:
        pass
    raise UsageError(f"{name} must be a number from 0 to {most:,}, but is {text!r}.")


def _count(name: str, most: int = 2**62) -> int | None:
    number = _number(name, most)
    return None if number is None else int(number)


def _limit_s(name: str) -> float | None:
    seconds = _number(name)
    return math.inf if seconds == 0 or _number("HOROVOD_STALL_CHECK_DISABLE") else seconds


def read() -> Settings:
    for name, why in _WITHOUT_EFFECT.items():
        if os.environ.get(name):
            no_effect(name, why)
    timeline = os.environ.get("HOROVOD_TIMELINE")
    return Settings(
        fusion_bytes=_count("HOROVOD_FUSION_THRESHOLD"),
        cache_slots=_count("HOROVOD_CACHE_CAPACITY", most=2**20),
        stall_report_s=_limit_s("HOROVOD_STALL_CHECK_TIME_SECONDS"),
        stall_timeout_s=_limit_s("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"),
        timeline=None if timeline == "DYNAMIC" else timeline,  # That waits for start_timeline.
        mark_cycles=bool(_number("HOROVOD_TIMELINE_MARK_CYCLES")),
    )
