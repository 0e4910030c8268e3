"""Keeps a launcher running on each host, over ssh where the host is another."""

import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ripstop import hosts
from ripstop.errors import UsageError
from ripstop.launch.node import TOKEN_VARIABLE, Node
from ripstop.launchers import meeting, ssh
from ripstop.text_files import encodable


@dataclass
class _Attempt:
    command: hosts.Command
    cooldown_s: float
    ended_at: float | None = None


@dataclass
class Fleet:
    wanted: Callable[[], Sequence[hosts.Host]]
    node: Node
    """The pattern for each host's."""
    token: str
    ssh: Sequence[str]
    own_address: str | None
    """None if it depends on the route to each host."""
    cooldown_s: tuple[float, float] | None
    """The first and the longest pause before a lost host is tried again. None fails the job."""

    def __post_init__(self) -> None:
        self._attempts: dict[str, _Attempt] = {}

    def muster(self, port: int) -> dict[str, int] | str:
        """Returns the slots to use, or why the job must fail."""
        try:
            wanted = self.wanted()
            for index, host in enumerate(wanted):
                self._tend(replace(self.node, name=host.name, slots=host.slots, index=index), port)
        except UsageError as error:
            return encodable(str(error))
        return {host.name: host.slots for host in wanted}

    def close(self) -> None:
        for attempt in self._attempts.values():
            attempt.command.close()

    def _tend(self, node: Node, port: int) -> None:
        attempt = self._attempts.get(node.name)
        if attempt is None:
            self._start(node, port, self.cooldown_s[0] if self.cooldown_s else 0)
        elif attempt.command.process.poll() is not None:
            if self.cooldown_s is None:
                raise UsageError(
                    f"the launcher on {node.name} has ended with status "
                    f"{attempt.command.process.returncode}.\n{ssh.REQUIREMENTS}"
                )
            attempt.ended_at = attempt.ended_at or time.monotonic()
            if time.monotonic() - attempt.ended_at >= attempt.cooldown_s:
                attempt.command.close()
                self._start(node, port, min(2 * attempt.cooldown_s, self.cooldown_s[1]))

    def _start(self, node: Node, port: int, cooldown_s: float) -> None:
        line = node.command_line(meeting.endpoint(self._address_for(node.name), port))
        variables = hosts.exported_variables() | {TOKEN_VARIABLE: self.token}
        command = hosts.Command(node.name, line, variables=variables, ssh=self.ssh)
        self._attempts[node.name] = _Attempt(command, cooldown_s)

    def _address_for(self, host: str) -> str:
        if self.own_address or hosts.is_local(host):
            return self.own_address or "127.0.0.1"
        try:
            return meeting.own_address_towards(ssh.address_of(host, self.ssh), socket.AF_INET)
        except OSError:  # As when only a jump host knows that name.
            return socket.gethostname()
