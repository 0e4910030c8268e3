"""Hosts as network namespaces on one bridge, with no route to anything else. It needs root."""

import os
import secrets
import signal
import subprocess
from collections.abc import Iterable
from contextlib import suppress


def _ip(line: str) -> None:
    subprocess.run(["ip", *line.split()], check=True)


class Network:
    """Hosts count from 1."""

    def __init__(self, hosts: int) -> None:
        self._stem = f"ripstop-{secrets.token_hex(4)}"
        self._made: list[str] = []
        try:
            switch = self._add(0)
            _ip(f"-n {switch} link add name switch up type bridge")
            for host in range(1, hosts + 1):
                name = self._add(host)
                _ip(f"-n {name} link add eth0 up type veth peer name port{host} netns {switch}")
                _ip(f"-n {switch} link set port{host} master switch up")
                _ip(f"-n {name} address add {self.address(host)}/24 dev eth0")
        except BaseException:
            self.close()
            raise

    def _add(self, host: int) -> str:
        name = self.name(host)
        _ip(f"netns add {name}")
        self._made.append(name)
        _ip(f"-n {name} link set lo up")
        return name

    def name(self, host: int) -> str:
        return f"{self._stem}-{host}"

    @staticmethod
    def address(host: int) -> str:
        return f"10.77.0.{host}"

    def prefix(self, host: int) -> list[str]:
        """Put this before a command to run it on that host."""
        return ["ip", "netns", "exec", self.name(host)]

    def cut(self, side: Iterable[int], other: Iterable[int], verdict: str = "drop") -> None:
        """Have nftables stop all packets between the two sides."""
        sides = list(side), list(other)
        for near, far in (sides, sides[::-1]):
            for host in near:
                self.filter(host, f"ip saddr {{ {', '.join(map(self.address, far))} }} {verdict}")

    def filter(self, host: int, rule: str) -> None:
        """Apply an nftables rule to what arrives at that host."""
        chain = "chain arriving { type filter hook input priority 0; " + rule + "; }"
        self._nft(host, f"table inet cut {{ {chain}; }}")

    def heal(self) -> None:
        for host in range(1, len(self._made)):
            self._nft(host, "flush ruleset")

    def _nft(self, host: int, script: str) -> None:
        subprocess.run([*self.prefix(host), "nft", "-f", "-"], input=script, text=True, check=True)

    def close(self) -> None:
        """Delete the namespaces, and kill what is left in them."""
        while self._made:
            name = self._made.pop()
            for pid in subprocess.check_output(["ip", "netns", "pids", name]).split():
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            _ip(f"netns delete {name}")
