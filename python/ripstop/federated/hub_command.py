"""`ripstop hub` and `ripstop researcher`."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

from ripstop import runs
from ripstop.arguments import whole
from ripstop.errors import RipstopError
from ripstop.federated import _core
from ripstop.federated.console import say, show_table

Verb = Callable[[str, Callable[[argparse.Namespace], None], str], argparse.ArgumentParser]


def verbs_of(parser: argparse.ArgumentParser) -> Verb:
    verbs = parser.add_subparsers(required=True, metavar="VERB")

    def verb(
        name: str, action: Callable[[argparse.Namespace], None], text: str
    ) -> argparse.ArgumentParser:
        sub = verbs.add_parser(name, help=text, description=text, allow_abbrev=False)
        sub.set_defaults(command=action, parser=sub)
        return sub

    return verb


def add_hub(parser: argparse.ArgumentParser) -> None:
    verb = verbs_of(parser)
    start = verb("start", _start, "run the hub")
    start.add_argument("--listen", metavar="HOST:PORT", help="(default: a free port on loopback)")
    start.add_argument("--background", action="store_true", help="return once it is ready")
    start.add_argument("--ready-fd", type=int, help=argparse.SUPPRESS)
    verb("stop", lambda _: stop(), "end the hub and wait for that")
    invite = verb("invite", _invite, "print a one-time invitation")
    invite.add_argument("role", choices=["node", "researcher"])
    invite.add_argument("member", metavar="NAME")
    text = "by which the member reaches the hub (default: where it listens)"
    invite.add_argument("--address", metavar="HOST:PORT", help=text)
    invite.add_argument(
        "--days", type=whole(1, 3650), default=7, help="until it expires (default: 7)"
    )
    verb("members", _members, "list members and open invitations")
    revoke = verb("revoke", _revoke, "expel a member, or withdraw an invitation")
    revoke.add_argument("member", metavar="NAME")


def add_researcher(parser: argparse.ArgumentParser) -> None:
    text = "as in federated.Hub(NAME), for several on one machine (default: researcher)"
    parser.add_argument("--name", default="researcher", help=text)
    add_join(verbs_of(parser), "researcher")


def add_join(verb: Verb, role: str) -> None:
    def join(options: argparse.Namespace) -> None:
        text = sys.stdin.read() if options.invitation == ["-"] else "".join(options.invitation)
        text = text.encode(errors="replace").decode()
        name, address = _core.join(runs.home(), role, options.name, text)
        say(f"joined the hub at {address} as the {role} {name}")

    sub = verb("join", join, "enrol at a hub, in place of your own")
    sub.add_argument("invitation", nargs="+", metavar="INVITATION", help="or - for standard input")


def log(text: str) -> None:
    say(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}")


def _start(options: argparse.Namespace) -> None:
    def ready(address: str) -> None:
        log(f"the hub listens on {address}")
        if options.ready_fd is not None:
            with open(options.ready_fd, "w") as pipe:
                pipe.write(address)

    if options.background:
        start_in_background(options.listen)
    else:
        _core.run_hub(runs.home(), options.listen, log, ready)


def start_in_background(listen: str | None = None) -> None:
    path: Path = _core.Registry(runs.home()).folder / "hub.log"
    reader, writer = os.pipe()
    command = [sys.executable, "-Pm", "ripstop", "hub", "start", f"--ready-fd={writer}"]
    with path.open("ab") as output, open(reader) as pipe:
        begins = output.tell()
        hub = subprocess.Popen(
            [*command, *([f"--listen={listen}"] if listen else [])],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[writer],
            start_new_session=True,
        )
        os.close(writer)
        address = pipe.read()
    if not address:
        hub.wait()
        cause = path.read_bytes()[begins:].decode(errors="replace")
        raise RipstopError(cause.strip().removeprefix("ripstop: "))
    say(f"the hub listens on {address}, as process {hub.pid}. Its log is {path}")


def stop() -> None:
    say("the hub has ended" if _core.stop_hub(runs.home()) else "no hub is running")


def _invite(options: argparse.Namespace) -> None:
    registry, validity = _core.Registry(runs.home()), timedelta(days=options.days)
    invitation, address = registry.invite(options.role, options.member, options.address, validity)
    print(invitation)
    say(f"give it to `ripstop {options.role} join`. It works once, and leads to {address}.")


def _members(options: argparse.Namespace) -> None:
    members = _core.Registry(runs.home()).list()
    rows = ([m["name"], m["role"], m["state"], m["key"][:16]] for m in members)
    show_table(["NAME", "ROLE", "STATE", "KEY"], rows)


def _revoke(options: argparse.Namespace) -> None:
    _core.Registry(runs.home()).revoke(options.member)
    say(f"{options.member} is revoked")
