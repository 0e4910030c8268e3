"""A command on a host, through a real sshd and directly."""

import argparse
import json
import os
import select
import signal
import socket
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest

from ripstop import hosts
from sshd import sshd  # noqa: F401

# Prints its own pid and a child's, and waits.
FAMILY = ["sh", "-c", "sleep 300 & echo $$ $!; wait"]


@pytest.fixture(params=["node-a", "localhost"])
def host(request):
    return request.param


@pytest.fixture
def ssh(request):
    return request.getfixturevalue("sshd").command


def start(host, ssh, arguments, **variables):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return closing(hosts.Command(host, arguments, variables=variables, ssh=ssh, **pipes))


def watch(line):
    return [os.pidfd_open(int(pid)) for pid in line.split()]


def assert_all_end(processes):
    assert len(processes) == 2
    for process in processes:
        assert select.select([process], [], [], 30)[0]
        os.close(process)


def test_arguments_variables_and_the_directory_arrive_as_they_are(host, ssh, tmp_path, monkeypatch):
    texts = ["", "a b", "$(touch x)", "`touch x`; *", 'it\'s "so"', "two\nlines", "é\udcff", "-n"]
    folder = tmp_path / "a folder's $name"
    folder.mkdir()
    monkeypatch.chdir(folder)
    show = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ), os.getcwd()]))"
    variables = {f"TEXT_{index}": text for index, text in enumerate(texts)}
    with start(host, ssh, [sys.executable, "-c", show, *texts], **variables) as command:
        arguments, environment, directory = json.load(command.process.stdout)
        assert command.process.wait() == 0
    assert (arguments, directory) == (texts, str(folder))
    assert variables.items() <= environment.items()
    assert (environment.get("SSH_CONNECTION") != os.environ.get("SSH_CONNECTION")) == (
        host == "node-a"
    )
    assert not list(folder.iterdir())


def test_no_command_line_shows_a_variable(host, ssh):
    secret = os.urandom(16).hex()
    with start(host, ssh, ["sh", "-c", "echo $TOKEN; sleep 300"], TOKEN=secret) as command:
        assert command.process.stdout.readline().decode().strip() == secret
        lines = []
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            with suppress(OSError):
                lines.append(path.read_bytes())
    assert any(b"echo $TOKEN" in line for line in lines)
    assert not any(secret.encode() in line for line in lines)


def test_the_status_tells_an_exit_from_a_signal_and_from_a_failure_to_start(host, ssh):
    with start(host, ssh, ["sh", "-c", "exit 7"]) as command:
        assert command.process.wait() == 7
    with start(host, ssh, FAMILY) as command:
        processes = watch(command.process.stdout.readline())
        command.send_signal(signal.SIGTERM)
        assert command.process.wait() == 128 + signal.SIGTERM
        assert_all_end(processes)
    with start(host, ssh, ["no-such-program"]) as command:
        assert b"cannot run no-such-program on " in command.process.stderr.read()
        assert command.process.wait() == 127


def test_closing_kills_even_a_frozen_command_and_its_children(host, ssh):
    with start(host, ssh, FAMILY) as command:
        processes = watch(command.process.stdout.readline())
        command.send_signal(signal.SIGSTOP)
    assert_all_end(processes)


def test_the_command_ends_with_a_killed_ssh_or_keeper(host, ssh):
    with start(host, ssh, FAMILY) as command:
        processes = watch(command.process.stdout.readline())
        command.process.kill()
        assert_all_end(processes)


def test_the_command_ends_with_a_killed_caller(host, ssh):
    caller = (
        "from ripstop import hosts\n"
        f"hosts.Command({host!r}, {FAMILY!r}, variables={{}}, ssh={ssh!r}).process.wait()"
    )
    with subprocess.Popen([sys.executable, "-c", caller], stdout=subprocess.PIPE) as process:
        processes = watch(process.stdout.readline())
        process.kill()
    assert_all_end(processes)


def test_a_host_that_refuses_gives_ssh_s_reason(request, monkeypatch):
    monkeypatch.setenv("RIPSTOP_SSH", request.getfixturevalue("sshd").variables["RIPSTOP_SSH"])
    parser = argparse.ArgumentParser()
    hosts.add_options(parser)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        ssh = hosts.ssh_command(parser.parse_args(["-p", str(deaf.getsockname()[1])]))
        with start("node-a", ssh, ["true"]) as command:
            assert b"Connection refused" in command.process.stderr.read()
            assert command.process.wait() == hosts.SSH_FAILED
