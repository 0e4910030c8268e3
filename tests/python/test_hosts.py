"""Host lists and host files."""

import socket

import pytest

from ripstop import UsageError, hosts
from ripstop.hosts import Host

FILE = "# The rack\nnode1 slots=4\n\nme@node2.example:2  # MPICH's form\n10.0.0.3\nNODE1\n"
HOSTS = [Host("node1", 5), Host("me@node2.example", 2), Host("10.0.0.3", 1)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_host_file_reads_alike_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "hosts").write_text(FILE, encoding, newline=newline)
    assert hosts.read_host_file(tmp_path / "hosts") == HOSTS


@pytest.mark.parametrize(
    "line",
    ["a:2", "a : 2", "a 2", "\ta\tSlots = 2 ", "a slots=2 max_slots=8", "a max-slots=2", "a\na"],
)
def test_the_usual_ways_to_give_slots(line):
    assert hosts.parse_host_lines(line, "text") == [Host("a", 2)]


def test_a_list_takes_names_and_addresses():
    assert hosts.parse_host_list("a:2, b,[::1]:3,fe80::1,a:1,") == [
        Host("a", 3),
        Host("b", 1),
        Host("::1", 3),
        Host("fe80::1", 1),
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("a slots=many", "but are 'many'"),
        ("a:0", "but are '0'"),
        ("a:", "but are ''"),
        ("a:-1", "but are '-1'"),
        ("a b", "cannot make sense of 'b'"),
        ("a:2 slots=2", "given twice"),
        ("a slots=4 max_slots=2", "more than its max_slots"),
        ("slots=2", "'slots=2' is no host name"),
        ("-v", "'-v' is no host name"),
        ("a;b", "'a;b' is no host name"),
    ],
)
def test_a_malformed_line_is_named(tmp_path, line, cause):
    (tmp_path / "hosts").write_text(f"good\n\n{line}\n")
    with pytest.raises(UsageError) as caught:
        hosts.read_host_file(tmp_path / "hosts")
    assert str(caught.value).startswith(f"{tmp_path / 'hosts'}, line 3: ")
    assert cause in str(caught.value)


def test_no_hosts_are_refused(tmp_path):
    with pytest.raises(UsageError, match="cannot read"):
        hosts.read_host_file(tmp_path / "hosts")
    (tmp_path / "hosts").write_text("# none\n")
    with pytest.raises(UsageError, match="names no host"):
        hosts.read_host_file(tmp_path / "hosts")
    with pytest.raises(UsageError, match="is empty"):
        hosts.parse_host_list(" , ")


def test_only_this_host_s_names_and_addresses_are_local():
    assert all(map(hosts.is_local, ["localhost", "127.0.0.1", socket.gethostname().upper()]))
    assert not any(map(hosts.is_local, ["node-a", "me@localhost"]))
