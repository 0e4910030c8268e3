"""Tells which ranks can share memory."""

import os
from pathlib import Path


def host_identity() -> str:
    """Equal for processes that can reach each other's abstract sockets, and may."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    network = os.readlink("/proc/self/ns/net")
    return f"{boot} {network} {os.geteuid()} {os.environ.get('RIPSTOP_HOST', '')}"
