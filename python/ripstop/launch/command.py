"""`ripstop launch`: turns its options into the core's settings, and runs that."""

import argparse
import os
import re
import shutil
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from ripstop import _core, hosts, runs, startup
from ripstop._core import MAX_SLOTS
from ripstop.arguments import refuse
from ripstop.errors import UsageError
from ripstop.launch import rendezvous
from ripstop.launch.discovery import Discovery
from ripstop.launch.fleet import Fleet
from ripstop.launch.node import Node
from ripstop.launch.options import complete
from ripstop.launchers import meeting, ssh

_STATIC_PORT, _C10D_PORT = 29500, 29400
_COOLDOWN_S = (10, 600)
_OF_TORCHRUN = ("node_rank", "rdzv_backend", "rdzv_endpoint", "nproc_per_node")


def launch(options: argparse.Namespace) -> int:
    """Returns the exit status."""
    if options.check_build:
        print(_build_report())
        return 0
    complete(options)
    node = Node(
        command=_command(options),
        tags=not options.no_tags,
        timestamps=options.prefix_output_with_timestamp,
        logs=options.log_dir and str(options.log_dir.absolute()),
        name=socket.gethostname(),
        slots=options.num_proc or options.nproc_per_node or options.min_np or 1,
        master_address=options.master_addr,
        master_port=options.master_port,
    )
    settings = _core.LaunchSettings()
    settings.token = meeting.new_token()
    _set_policy(settings.policy, options)
    _export(options)
    for flag, why in options.without_effect.items():
        _no_effect(flag, why)

    chosen = hosts.chosen(options)
    if chosen or options.host_discovery_script:
        refuse(options, "with a list of hosts", *_OF_TORCHRUN)
        if options.nnodes != (1, 1):
            options.parser.error("--nnodes has no use with a list of hosts")
        return _run_on_hosts(settings, options, node, chosen)
    refuse(options, "without a list of hosts", "ssh_port", "ssh_identity_file")
    if options.num_proc:
        refuse(options, "with -np", "nproc_per_node")
    if node.slots > MAX_SLOTS:
        options.parser.error(f"one host can run at most {MAX_SLOTS} ranks")
    if options.max_np and options.max_np > node.slots:
        _no_effect("--max-np", "without a list of hosts, the job has only its first slots")
    if options.standalone or options.nnodes == (1, 1):
        node = _run_alone(options, node)
        settings.listen = "127.0.0.1:0"
    else:
        node = _meet_other_nodes(settings, options, node)
    settings.node = node.settings()
    return _core.run_launcher(settings, None)


def _no_effect(flag: str, why: str) -> None:
    print(f"ripstop: {flag} has no effect here: {why}.", file=sys.stderr)


def _command(options: argparse.Namespace) -> list[str]:
    words: list[str] = options.words[1:] if options.words[:1] == ["--"] else options.words
    if not words:
        options.parser.error("name the command to run")
    first = words[0]
    if options.module:
        refuse(options, "with -m", "no_python")
        return [sys.executable, "-m", *words]
    if not options.no_python:
        if first in ("python", "python3"):
            return [sys.executable, *words[1:]]  # The one that has Ripstop.
        if first.endswith(".py") or not shutil.which(first):
            if Path(first).is_file():
                return [sys.executable, *words]
            options.parser.error(f"there is no script or program {first!r}")
    return words


def _set_policy(policy: _core.Policy, options: argparse.Namespace) -> None:
    policy.verbose = options.verbose
    policy.start_timeout = options.start_timeout or policy.start_timeout
    policy.shutdown_grace = options.shutdown_timeout or policy.shutdown_grace
    policy.evict_after = options.evict_after or policy.evict_after
    if policy.evict_after.total_seconds() < 1:
        options.parser.error("--evict-after must be at least 1")
    policy.max_restarts = options.max_restarts or 0
    policy.discovers = options.host_discovery_script is not None
    policy.elastic = bool(policy.discovers or options.min_np or options.max_np)
    if policy.discovers:
        refuse(options, "with --host-discovery-script", "hosts", "hostfile")
    else:
        refuse(options, "without --host-discovery-script", "slots_per_host")
        refuse(options, "without --host-discovery-script", "blacklist_cooldown_range")
    if not policy.elastic:
        refuse(options, "without --min-np", "elastic_timeout", "reset_limit")
        return
    refuse(options, "in an elastic job", "max_restarts", *_OF_TORCHRUN)
    if options.nnodes != (1, 1):
        options.parser.error("--nnodes has no use in an elastic job")
    policy.first_workers = options.num_proc or options.min_np or 1
    policy.min_workers = options.min_np or policy.first_workers
    policy.max_workers = options.max_np or policy.max_workers
    policy.elastic_timeout = options.elastic_timeout or policy.elastic_timeout
    policy.reset_limit = options.reset_limit
    if not policy.min_workers <= policy.first_workers <= policy.max_workers:
        options.parser.error("-np must be from --min-np to --max-np")


def _export(options: argparse.Namespace) -> None:
    """Sets the variables that all ranks have in common."""
    interface = options.network_interface
    values = {
        "HOROVOD_TIMELINE": options.timeline_filename and options.timeline_filename.absolute(),
        "HOROVOD_FUSION_THRESHOLD": options.fusion_threshold_mb,
        "HOROVOD_CACHE_CAPACITY": options.cache_capacity,
        "HOROVOD_STALL_CHECK_DISABLE": {True: 0, False: 1}.get(options.stall_check),
        "HOROVOD_STALL_CHECK_TIME_SECONDS": options.stall_check_warning_time_seconds,
        "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": options.stall_check_shutdown_time_seconds,
        rendezvous.TIMEOUT_VARIABLE: options.start_timeout
        and options.start_timeout.total_seconds(),
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": interface,
        "TORCHELASTIC_RUN_ID": options.rdzv_id,
        "ROLE_NAME": options.role,
    }
    os.environ.update({name: str(value) for name, value in values.items() if value is not None})
    os.environ.setdefault("PYTHONUNBUFFERED", "1")
    startup.pass_on(os.environ)


def _run_on_hosts(
    settings: _core.LaunchSettings,
    options: argparse.Namespace,
    node: Node,
    chosen: Sequence[hosts.Host],
) -> int:
    policy = settings.policy
    ssh_command = hosts.ssh_command(options)
    slots = sum(host.slots for host in chosen)
    if chosen and slots < (needed := options.num_proc or options.min_np or 1):
        raise UsageError(f"the job needs {needed} ranks, but its hosts have only {slots} slots.")
    if not policy.elastic:
        chosen = _first_slots(chosen, options.num_proc or slots)
        policy.min_hosts = policy.max_hosts = len(chosen)
    elif not all(hosts.is_local(host.name) for host in chosen):
        ssh.check(chosen, hosts.exported_variables(), ssh_command)

    address = None
    if options.network_interface:
        address = _core.interface_ip(options.network_interface.partition(",")[0])
    elif chosen and all(hosts.is_local(host.name) for host in chosen):
        address = "127.0.0.1"
    settings.listen = meeting.endpoint(address or "0.0.0.0", 0)
    cooldown_s: tuple[float, float] | None = _COOLDOWN_S if policy.elastic else None
    if pauses := options.blacklist_cooldown_range:
        cooldown_s = min(pauses).total_seconds(), max(pauses).total_seconds()

    with ExitStack() as stack:
        fleet = Fleet(lambda: chosen, node, settings.token, ssh_command, address, cooldown_s)
        if policy.discovers:
            discovery = Discovery(options.host_discovery_script, options.slots_per_host or 1)
            fleet.wanted = stack.enter_context(closing(discovery)).latest
        return _core.run_launcher(settings, stack.enter_context(closing(fleet)).muster)


def _first_slots(chosen: Sequence[hosts.Host], count: int) -> list[hosts.Host]:
    used = []
    for host in chosen:
        if count > 0:
            used.append(replace(host, slots=min(host.slots, count)))
        count -= host.slots
    return used


def _run_alone(options: argparse.Namespace, node: Node) -> Node:
    if options.standalone:
        return node
    if options.node_rank:
        options.parser.error(f"--node-rank {options.node_rank} needs more --nnodes")
    if options.rdzv_endpoint and options.rdzv_backend == "c10d":
        _no_effect("--rdzv-endpoint", "one node has no other to meet")
    elif options.rdzv_endpoint:
        host, port = _endpoint(options)
        return replace(node, master_address=host, master_port=port or node.master_port)
    return node


def _endpoint(options: argparse.Namespace) -> tuple[str, int | None]:
    found = re.fullmatch(r"(?:\[(.+)\]|([^:]+))(?::([0-9]{1,5}))?", options.rdzv_endpoint.strip())
    if not found or int(found[3] or 0) >= 2**16:
        options.parser.error(f"--rdzv-endpoint is no HOST:PORT: {options.rdzv_endpoint!r}")
    assert found is not None
    return found[1] or found[2], None if found[3] is None else int(found[3])


def _meet_other_nodes(
    settings: _core.LaunchSettings, options: argparse.Namespace, node: Node
) -> Node:
    """Every node has a launcher of its own. The one at the endpoint supervises."""
    refuse(options, "with --nnodes. Use --nproc-per-node", "num_proc")
    settings.policy.min_hosts, settings.policy.max_hosts = options.nnodes
    is_static = options.rdzv_backend != "c10d"
    host, port = options.master_addr or "127.0.0.1", options.master_port or _STATIC_PORT
    if options.rdzv_endpoint:
        host, named_port = _endpoint(options)
        if named_port == 0:
            options.parser.error("--rdzv-endpoint needs a port that the other nodes can know")
        port = named_port or (port if is_static else _C10D_PORT)
        if options.master_addr:
            _no_effect("--master-addr", "the nodes meet at --rdzv-endpoint")
        if options.master_port not in (None, port):
            _no_effect("--master-port", "the nodes meet at --rdzv-endpoint")
    if options.node_rank is not None and not is_static:
        _no_effect("--node-rank", "c10d numbers the nodes as they come")
    index = (options.node_rank or 0) if is_static else None
    if index is not None and index >= settings.policy.max_hosts:
        options.parser.error(f"--node-rank {index} needs more --nnodes")
    endpoint = meeting.endpoint(host, port)
    if index == 0:  # The others may know this node by an address that is not its own.
        settings.listen = endpoint if hosts.is_local(host) else f":{port}"
    else:
        _await_name(host, settings.policy.start_timeout.total_seconds())
        settings.listen, settings.join = endpoint if index is None else "", endpoint
    token = os.environb.get(runs.TOKEN_VARIABLE.encode(), b"").hex()
    settings.token = f"{os.fsencode(options.rdzv_id).hex()} {token}"
    return replace(node, index=index, master_address=host if is_static else None, master_port=None)


def _await_name(host: str, timeout_s: float) -> None:
    """Under Kubernetes a node gets its name as it starts. If it never does, the core says so."""
    for waited_s in range(int(timeout_s)):
        with suppress(socket.gaierror, UnicodeError):
            socket.getaddrinfo(host, 0)
            return
        if not waited_s:
            print(f"ripstop: waiting for the name {host!r} to be known.", file=sys.stderr)
        time.sleep(1)


def _build_report() -> str:
    def line(name: str, available: bool) -> str:
        return f"    [{'X' if available else ' '}] {name}"

    frameworks = (("TensorFlow", "tensorflow"), ("PyTorch", "torch"))
    return "\n".join(
        [
            f"Ripstop {version('ripstop')}, in place of Horovod\n\nAvailable Frameworks:",
            *(line(name, find_spec(module) is not None) for name, module in frameworks),
            line("MXNet", False),
            "\nAvailable Tensor Operations:",
            line("Shared memory, within a host", True),
            line("Gloo, between hosts", True),
            *(line(name, False) for name in ("NCCL", "MPI")),
        ]
    )
