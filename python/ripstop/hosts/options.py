"""The command-line options that name hosts and say how to reach them."""

import argparse
import os
import shlex
from pathlib import Path

from ripstop.errors import UsageError
from ripstop.hosts.lists import Host, parse_host_list, read_host_file


def add_options(parser: argparse._ActionsContainer) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument("-H", "--hosts", metavar="HOST:SLOTS,...", help="hosts to reach by ssh")
    where.add_argument(
        "--hostfile", "-hostfile", type=Path, metavar="FILE", help="lines of 'HOST slots=N'"
    )
    parser.add_argument("-p", "--ssh-port", type=_port, metavar="PORT", help="(default: ssh's)")
    parser.add_argument(
        "-i", "--ssh-identity-file", type=Path, metavar="FILE", help="(default: ssh's)"
    )


def chosen(options: argparse.Namespace) -> list[Host]:
    """The hosts of -H or --hostfile, if any. Raises UsageError."""
    if options.hostfile is not None:
        return read_host_file(options.hostfile)
    return [] if options.hosts is None else parse_host_list(options.hosts)


def ssh_command(options: argparse.Namespace) -> list[str]:
    """`ssh`, or the command in RIPSTOP_SSH, with the port and the key that the options name."""
    try:
        command = shlex.split(os.environ.get("RIPSTOP_SSH", "")) or ["ssh"]
    except ValueError as problem:
        raise UsageError(f"RIPSTOP_SSH is no command: {str(problem).lower()}.") from None
    if options.ssh_port is not None:
        command += ["-p", str(options.ssh_port)]
    if options.ssh_identity_file is not None:
        command += ["-i", str(options.ssh_identity_file)]
    return command


def _port(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= 65535):
        raise argparse.ArgumentTypeError(f"{text!r} is no port from 1 to 65535")
    return int(text)
