"""Lists of hosts, and commands that run on them. Nothing here imports torch.

    hosts.add_options(parser)          # -H, --hostfile, --ssh-port, --ssh-identity-file
    options = parser.parse_args()
    for host in hosts.chosen(options):  # Empty if neither -H nor --hostfile was given.
        command = hosts.Command(
            host.name,
            [sys.executable, "-m", "ripstop", "run", "--join", address, "-n", str(host.slots)],
            variables={**hosts.exported_variables(), "RIPSTOP_TOKEN": token},
            ssh=hosts.ssh_command(options),
        )
    ...
    command.send_signal(signal.SIGTERM)
    status = command.process.wait()
    command.close()                    # Kills what is left. So does the end of this process.

Every host needs this Python, Ripstop and the working directory at the same paths.
"""

from ripstop.hosts.command import SSH_FAILED, Command, exported_variables, is_local
from ripstop.hosts.lists import Host, parse_host_lines, parse_host_list, read_host_file
from ripstop.hosts.options import add_options, chosen, ssh_command

__all__ = [
    "SSH_FAILED",
    "Command",
    "Host",
    "add_options",
    "chosen",
    "exported_variables",
    "is_local",
    "parse_host_lines",
    "parse_host_list",
    "read_host_file",
    "ssh_command",
]
