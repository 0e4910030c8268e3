"""`ripstop run --ray`: an agent on each node of a Ray cluster, for as long as the job lasts."""

import argparse
import os
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ripstop import _core, hosts, runs
from ripstop.display import plain
from ripstop.errors import UsageError
from ripstop.launchers import agent, meeting

_POLL_S = 0.2
_MOST_STARTS_ON_A_NODE = 3


class _Agent:
    """The actor. Its agent is a process of its own, which ends when the actor does."""

    def free_endpoint(self, address: str) -> str:
        return meeting.free_endpoint(address)

    def start(self, line: Sequence[str], variables: Mapping[str, str], directory: str) -> None:
        os.chdir(directory)
        self._command = hosts.Command("localhost", line, variables=variables)

    def status(self) -> int | None:
        return self._command.process.poll()

    def send_signal(self, number: int) -> None:
        self._command.send_signal(number)


@dataclass
class _Running:
    actor: Any
    endpoint: str
    status: Any
    """The reference to its next answer. A frozen node must not hold up the others."""


class _Fleet:
    def __init__(self, ray: Any, options: argparse.Namespace) -> None:
        self._ray = ray
        self._options = options
        self._variables = {
            name: text
            for name, text in hosts.exported_variables().items()
            if not name.startswith(("RAY_", "CUDA_VISIBLE_DEVICES"))
        }
        self._variables[runs.TOKEN_VARIABLE] = meeting.given_or_new_token()
        self._variables["SLURM_STEP_ID"] = ""  # srun may have started Ray, but not the agents.
        self._running: dict[str, _Running] = {}  # By node, oldest first.
        self._starting: dict[str, tuple[Any, Any]] = {}  # The actor, and its endpoint to come.
        self._starts: dict[str, int] = {}
        self._statuses: list[int] = []
        self._signals: list[int] = []
        self._ending = False

    def pass_on(self, number: int, _frame: object) -> None:
        self._signals.append(number)

    def run(self) -> int:
        while True:
            while self._signals:
                self._ending, number = True, self._signals.pop(0)
                self._statuses.append(128 + number)
                for running in self._running.values():
                    running.actor.send_signal.remote(number)
            self._collect()
            if not self._ending:
                self._follow_nodes()
            elif not self._running:
                return agent.status_of_job(self._statuses)
            time.sleep(_POLL_S)

    def _answer(self, reference: Any) -> tuple[bool, Any]:
        """Whether it has come, and what it is. Raises RayError if the actor is gone."""
        ready, _ = self._ray.wait([reference], timeout=0)
        return bool(ready), self._ray.get(reference) if ready else None

    def _collect(self) -> None:
        for node, running in list(self._running.items()):
            try:
                answered, status = self._answer(running.status)
            except self._ray.exceptions.RayError:
                answered, status = True, 128 + signal.SIGKILL
            if status is None:
                running.status = running.actor.status.remote() if answered else running.status
                continue
            self._ray.kill(self._running.pop(node).actor)
            self._statuses.append(status)
            if status > 128:  # It was killed, and may come back.
                continue
            self._starts[node] = _MOST_STARTS_ON_A_NODE
            self._ending |= status in (0, runs.STOPPED_STATUS) or not self._running

    def _follow_nodes(self) -> None:
        nodes = {node["NodeID"]: node for node in self._ray.nodes() if node["Alive"]}
        wanted = "GPU" if any("GPU" in n["Resources"] for n in nodes.values()) else "CPU"
        usable = {key: node for key, node in nodes.items() if node["Resources"].get(wanted, 0) >= 1}
        for key, node in usable.items():
            if key in self._starting:
                self._start_when_ready(node, wanted)
            elif key not in self._running and self._starts.get(key, 0) < _MOST_STARTS_ON_A_NODE:
                self._create_actor(node, wanted)
        self._starting = {key: pair for key, pair in self._starting.items() if key in usable}
        if usable and not (self._running or self._starting):
            self._ending = True
            self._statuses = self._statuses or [1]

    def _per_worker(self, resource: str) -> int:
        options = self._options
        return int((options.threads if resource == "CPU" else options.devices_per_worker) or 1)

    def _workers_on(self, node: Mapping[str, Any], resource: str) -> int:
        share = self._per_worker(resource)
        return int(self._options.workers or max(1, node["Resources"][resource] // share))

    def _create_actor(self, node: Mapping[str, Any], resource: str) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        key = node["NodeID"]
        self._starts[key] = self._starts.get(key, 0) + 1
        share = self._per_worker(resource)
        amount = min(self._workers_on(node, resource) * share, int(node["Resources"][resource]))
        actor = (
            self._ray.remote(_Agent)
            .options(
                **{"num_cpus": 0} | {f"num_{resource.lower()}s": amount},
                scheduling_strategy=NodeAffinitySchedulingStrategy(key, soft=False),
            )
            .remote()
        )
        self._starting[key] = actor, actor.free_endpoint.remote(node["NodeManagerAddress"])

    def _start_when_ready(self, node: Mapping[str, Any], resource: str) -> None:
        key, address = node["NodeID"], node["NodeManagerAddress"]
        actor, awaited = self._starting[key]
        try:
            answered, endpoint = self._answer(awaited)
        except self._ray.exceptions.RayError as error:
            print(plain(f"ripstop: no agent on {address}: {error}"), file=sys.stderr)
            del self._starting[key]
            return
        if not answered:
            return
        del self._starting[key]
        own = [f"--listen={endpoint}", f"--workers={self._workers_on(node, resource)}"]
        own.append(f"--host-name={node['NodeManagerHostname']}/{key[:6]}")
        if self._running:
            others = ",".join(running.endpoint for running in self._running.values())
            own += [f"--join={others}", "--quiet"]
        actor.start.remote(agent.command_line(self._options, own), self._variables, os.getcwd())
        self._running[key] = _Running(actor, endpoint, actor.status.remote())


def run(options: argparse.Namespace) -> int:
    """Returns the job's exit status."""
    try:
        import ray
    except ImportError:
        raise UsageError("--ray needs Ray: pip install 'ripstop[ray]'") from None
    try:
        ray.init(address=os.environ.get("RAY_ADDRESS", "auto"), logging_level="warning")
    except ConnectionError as error:
        raise UsageError(f"cannot reach a Ray cluster: {error}") from None
    options.dir = options.dir or _core.new_run_folder(options.script[0])
    fleet = _Fleet(ray, options)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, fleet.pass_on)
    try:
        return fleet.run()
    finally:
        ray.shutdown()
