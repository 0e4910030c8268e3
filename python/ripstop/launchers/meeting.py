"""What agents that are started together need in common: an address, and the job's secret."""

import os
import random
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress

from ripstop.errors import UsageError
from ripstop.runs import TOKEN_VARIABLE

PORTS = range(20_000, 32_000)
"""Below those that Linux gives to outgoing connections."""


def endpoint(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def free_endpoint(host: str) -> str:
    """With a port that is free on `host`, which is this machine."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as probe:
        return endpoint(host, probe.getsockname()[1])


def free_port() -> int:
    """One of `PORTS` on this machine, which no outgoing connection will take in the meantime."""
    for port in random.SystemRandom().sample(PORTS, 100):
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("", port))
            return port
    raise UsageError(f"{socket.gethostname()} has no free port from {PORTS[0]} to {PORTS[-1]}.")


def own_address_towards(host: str, family: int = socket.AF_UNSPEC) -> str:
    """This machine's address on the route to `host`. Nothing is sent. Raises OSError."""
    family, *_, address = socket.getaddrinfo(host, PORTS[0], family, socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect(address)
        return str(route.getsockname()[0])


def join_for(listen: str, first_host: Callable[[], str]) -> str:
    """The --join for agents that are started together with one that has this --listen."""
    host, _, port = listen.rpartition(":")
    if not port.isdecimal() or int(port) == 0:
        raise UsageError(f"--listen needs a port that the other hosts can know, but is {listen!r}.")
    return endpoint(first_host(), port) if host in ("", "0.0.0.0", "[::]") else listen


def new_token() -> str:
    return secrets.token_hex(32)


def given_or_new_token() -> str:
    return os.environ.get(TOKEN_VARIABLE) or new_token()
