"""Debian's sshd on loopback, with keys of its own. It needs root, and openssh-server.

    from sshd import sshd  # The fixture.

    def test_something(sshd):
        subprocess.run([RIPSTOP, ..., "-H", "node-a:1,node-b:1"], env=os.environ | sshd.variables)

Every host whose name begins with "node-" is this server. To serve a network namespace that the
test has made, use `Sshd(folder, address="10.0.0.2", prefix=["ip", "netns", "exec", name])`, and
name the host by that address.
"""

import shlex
import socket
import subprocess
import threading
from contextlib import closing
from pathlib import Path

import pytest


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Sshd:
    def __init__(self, folder, *, address="127.0.0.1", prefix=()):
        folder.mkdir(parents=True, exist_ok=True)
        self.port = _free_port()
        self.key, host_key = folder / "key", folder / "host_key"
        for key in (self.key, host_key):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        (folder / "known_hosts").write_text(f"sshd {host_key.with_suffix('.pub').read_text()}")
        (folder / "sshd_config").write_text(
            f"ListenAddress {address}:{self.port}\nHostKey {host_key}\nPidFile none\n"
            f"AuthorizedKeysFile {self.key}.pub\nAuthenticationMethods publickey\n"
            "StrictModes no\nUsePAM yes\nMaxStartups 100\nKexAlgorithms curve25519-sha256\n"
            # An empty home, so that no login script of the user's runs.
            f"SetEnv HOME={folder}\n"
        )
        (folder / "ssh_config").write_text(
            f"Host node-*\nHostName {address}\nHost *\nPort {self.port}\nHostKeyAlias sshd\n"
            f"IdentityFile {self.key}\nIdentitiesOnly yes\n"
            f"UserKnownHostsFile {folder / 'known_hosts'}\n"
        )
        self.command = ["ssh", "-F", str(folder / "ssh_config")]
        self.variables = {"RIPSTOP_SSH": shlex.join(self.command)}

        Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)
        self._process = subprocess.Popen(
            [*prefix, "/usr/sbin/sshd", "-D", "-e", "-f", folder / "sshd_config"],
            stderr=subprocess.PIPE,
            text=True,
        )
        self.log = []
        for line in self._process.stderr:
            self.log.append(line)
            if line.startswith("Server listening"):
                break
        else:
            raise RuntimeError(f"sshd did not start: {''.join(self.log)}")
        threading.Thread(target=self._keep_log, daemon=True).start()

    def _keep_log(self):
        with self._process.stderr as lines:
            for line in lines:
                self.log.append(line)

    def close(self):
        self._process.terminate()
        self._process.wait()


@pytest.fixture(scope="session")
def sshd(tmp_path_factory):
    with closing(Sshd(tmp_path_factory.mktemp("sshd"))) as server:
        yield server
