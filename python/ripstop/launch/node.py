"""What one host runs. As a program, it is the launcher that another has started on that host."""

import json
import os
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from ripstop import _core
from ripstop.errors import RipstopError
from ripstop.launchers import meeting

TOKEN_VARIABLE = "RIPSTOP_LAUNCH_TOKEN"


@dataclass(frozen=True)
class Node:
    command: list[str]
    tags: bool
    timestamps: bool
    logs: str | None
    name: str
    slots: int
    index: int | None = None
    master_address: str | None = None
    master_port: int | None = None

    def settings(self, *, relays: bool = False) -> _core.NodeSettings:
        node = _core.NodeSettings()
        node.crew.set_command(self.command)
        node.crew.tags, node.crew.timestamps = self.tags, self.timestamps
        if self.logs is not None:
            node.crew.logs = Path(self.logs)
        node.name, node.slots, node.index, node.relays = self.name, self.slots, self.index, relays
        node.master_address = self.master_address or ""
        node.master_port = self.master_port or meeting.free_port()
        return node

    def command_line(self, supervisor: str) -> list[str]:
        """It needs the job's token in `TOKEN_VARIABLE`."""
        return [sys.executable, "-Pm", "ripstop.launch.node", supervisor, json.dumps(asdict(self))]


def main() -> int:
    settings = _core.LaunchSettings()
    settings.join, settings.token = sys.argv[1], os.environ[TOKEN_VARIABLE]
    settings.node = Node(**json.loads(sys.argv[2])).settings(relays=True)
    try:
        return _core.run_launcher(settings, None)
    except RipstopError as error:
        print(f"ripstop: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
