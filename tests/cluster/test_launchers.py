"""Slurm, Ray, ssh and torchrun start a job, each with its real servers in network namespaces."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import pytest

from harness import RIPSTOP
from several_hosts import TOKEN, assert_whole, hold
from sshd import Sshd


@contextmanager
def server(line, log, **variables):
    with open(log, "a") as output:
        process = subprocess.Popen(
            list(map(str, line)),
            env=os.environ | variables,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def succeeds(line, **variables):
    result = subprocess.run(line, env=os.environ | variables, capture_output=True, text=True)
    return result.returncode == 0 and (result.stdout or True)


class Slurm:
    """A controller on host 1, and a node on each of hosts 1 to 3."""

    def __init__(self, network, folder, stack):
        self.prefix = network.prefix(1)
        self.variables = {"SLURM_CONF": str(folder / "slurm.conf"), "RIPSTOP_HOME": str(folder)}
        (folder / "munge.key").write_bytes(os.urandom(64))
        files = [f"--{name}={folder}/munge.{name}" for name in ("socket", "pid-file", "seed-file")]
        munged = ["munged", "--foreground", "--force", f"--key-file={folder}/munge.key", *files]
        stack.enter_context(server(munged, folder / "log"))
        wait_for((folder / "munge.socket").exists)
        nodes = [f"NodeName=n{n} NodeAddr={network.address(n)} Port={6820 + n}" for n in (1, 2, 3)]
        settings = f"""
            ClusterName=test
            SlurmctldHost={socket.gethostname().partition(".")[0]}({network.address(1)})
            AuthInfo=socket={folder}/munge.socket
            SlurmUser=root
            StateSaveLocation={folder}/state
            SlurmdSpoolDir={folder}/spool-%n
            SlurmctldPidFile={folder}/controller.pid
            SlurmdPidFile={folder}/%n.pid
            ProctrackType=proctrack/linuxproc
            SlurmdParameters=config_overrides
            SchedulerParameters=sched_interval=1,batch_sched_delay=0
            ReturnToService=2
            NodeName=DEFAULT CPUs=2
        """
        lines = [*map(str.strip, settings.splitlines()), *nodes]
        lines.append("PartitionName=all Nodes=n[1-3] Default=YES\n")
        (folder / "slurm.conf").write_text("\n".join(lines))
        # By itself slurmd would look for systemd. With this plugin it leaves cgroups alone.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        daemons = [[*self.prefix, "slurmctld", "-D"]]
        daemons += [[*network.prefix(n), "slurmd", "-D", "-N", f"n{n}"] for n in (1, 2, 3)]
        for line in daemons:
            stack.enter_context(server(line, folder / "log", **self.variables))
        wait_for(lambda: self.ask("sinfo", "-h", "-o", "%T %D") == "idle 3\n")

    def ask(self, *line):
        return succeeds([*self.prefix, *line], **self.variables)


@pytest.fixture
def slurm(network, tmp_path):
    (tmp_path / "slurm").mkdir()
    with ExitStack() as stack:
        yield Slurm(network, tmp_path / "slurm", stack)


def test_srun_configures_the_job_and_a_requeued_one_resumes(slurm, start, undisturbed):
    batch = ["sh", "-c", 'exec sbatch --wait --requeue -N 3 -c 2 --wrap "srun $*"', "sh"]
    run = start(
        workers=0,
        name_directory=False,
        faults=[muster := hold(1), requeue := hold(20)],
        prefix=[*slurm.prefix, *batch],
        variables=slurm.variables | {"SRUN_CPUS_PER_TASK": "2"},
    )
    with run.held_at(muster):
        (run.dir,) = run.scratch.glob("runs/slurm-1-*")
        run.prefix = slurm.prefix
        run.wait_for_workers(6)
    with run.held_at(requeue):
        assert slurm.ask("scontrol", "requeue", "1")
        run.wait_until(lambda: run.events("stopping"))
    wait_for(lambda: slurm.ask("squeue", "-h", "-o", "%T") == "PENDING\n")
    assert slurm.ask("scontrol", "update", "JobId=1", "StartTime=now")
    assert_whole(run.finish(), undisturbed)
    assert [event["step"] for event in run.events("resume")] == [21]
    assert {event["host"] for event in run.events("join")} == {"n1", "n2", "n3"}
    assert Path(slurm.variables["RIPSTOP_HOME"], "token").stat().st_mode & 0o077 == 0


def test_agents_follow_the_nodes_of_a_ray_cluster(network, start, undisturbed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("r")  # Its sockets need a short path.
    head = f"{network.address(1)}:6379"
    variables = {"RAY_ADDRESS": head, "RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": str(folder)}
    variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(32).hex()}
    ray = Path(sys.executable).with_name("ray")

    def node(host, *flags):
        line = [*network.prefix(host), ray, "start", "--block", *flags]
        line += [f"--node-ip-address={network.address(host)}", "--object-store-memory=80000000"]
        return server(line, folder / "log", **variables)

    with ExitStack() as stack:
        stack.enter_context(node(1, "--head", "--num-cpus=0", "--include-dashboard=false"))
        wait_for(lambda: "Ray runtime started" in (folder / "log").read_text())
        first = stack.enter_context(ExitStack())
        first.enter_context(node(2, f"--address={head}", "--num-cpus=1"))
        holds = [hold(3), hold(20)]
        run = start(
            workers=0, flags=["--ray"], faults=holds, prefix=network.prefix(1), variables=variables
        )
        run.prefix = network.prefix(2)
        with run.held_at(holds[0]):
            stack.enter_context(node(3, f"--address={head}", "--num-cpus=2"))
            run.wait_for_workers(3)
        with run.held_at(holds[1]):
            first.close()
            run.wait_until(lambda: run.events("takeover"))
        assert_whole(run.finish(), undisturbed)
    assert [event["workers"] for event in run.events("step")][::17] == [1, 3, 2, 2]


@pytest.fixture
def ssh(network, tmp_path):
    """Serves hosts 2 and 3 to host 1, as "node-2" and "node-3"."""
    with ExitStack() as stack:
        settings = []
        for host in (2, 3):
            where = {"address": network.address(host), "prefix": network.prefix(host)}
            sshd = stack.enter_context(closing(Sshd(tmp_path / f"sshd-{host}", **where)))
            own = Path(sshd.command[-1]).read_text().replace("Host *\n", "")
            settings.append(own.replace("node-*", f"node-{host}"))
        (tmp_path / "ssh_config").write_text("".join(settings))
        yield {"RIPSTOP_SSH": f"ssh -F {tmp_path / 'ssh_config'}"}


@pytest.mark.parametrize("by_file", [False, True])
def test_ssh_starts_an_agent_on_each_host(network, ssh, start, undisturbed, tmp_path, by_file):
    (tmp_path / "hosts").write_text("node-2 slots=1\nnode-3 slots=2\n")
    flags = ["--hostfile", tmp_path / "hosts"] if by_file else ["-H", "node-2:1,node-3:2"]
    texts = ["a b", "$(touch x); *", "--", "-n"]
    where = {"prefix": network.prefix(1), "variables": ssh | TOKEN}
    run = start(workers=0, flags=flags, arguments=texts, faults=[hold(20)], **where)
    with run.held_at(run.faults[0]):
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            with suppress(OSError):
                assert TOKEN["RIPSTOP_TOKEN"].encode() not in path.read_bytes()
        os.kill(run.events("start")[0]["pid"], signal.SIGKILL)
    assert_whole(run.finish(), undisturbed)
    assert run.stdout.count(f"has arguments {texts}") == 3
    assert "host node-3 has taken over" in run.stderr
    assert run.events("step")[10]["workers"] == 3


def test_a_host_that_ssh_cannot_reach_is_named_before_anything_starts(network, ssh, start):
    flags = ["-H", f"node-2,{network.address(4)}"]
    run = start(workers=0, flags=flags, prefix=network.prefix(1), variables=ssh).finish(1)
    assert f"cannot start Ripstop on {network.address(4)}" in run.stderr
    assert not run.dir.exists()


def test_torchrun_on_two_machines(network, start, undisturbed):
    runs = []
    for rank in range(2):
        flags = ["--nnodes=2", f"--node-rank={rank}", f"--master-addr={network.address(1)}"]
        options = {"prefix": network.prefix(rank + 1), "variables": TOKEN}
        options |= {"beside": runs[0]} if runs else {}
        runs.append(start(through="torch.distributed.run", flags=flags, **options))
    runs[1].finish()
    assert_whole(runs[0].finish(), undisturbed)
    assert {event["workers"] for event in runs[0].events("step")} == {2}


HOROVOD = """
    import horovod.torch as hvd
    import torch

    hvd.init()
    total = hvd.allreduce(torch.tensor(hvd.rank() + 1), op=hvd.Sum).item()
    report(place=[hvd.rank(), hvd.local_rank(), hvd.cross_rank()], total=total)
"""


def test_a_horovod_script_runs_under_srun(network, slurm, launch):
    srun = [*slurm.prefix, "srun", "-N", 2, "-n", 3, sys.executable, "-m", "ripstop.compat"]
    # The nodes have this machine's name, which leads to none of them.
    variables = slurm.variables | {"MASTER_ADDR": network.address(1)}
    reports = launch.start(*srun, launch.script(HOROVOD), **variables).finish().reports()
    assert sorted(report["place"] for report in reports) == [[0, 0, 0], [1, 1, 0], [2, 0, 1]]
    assert [report["total"] for report in reports] == [6] * 3


def test_launch_reaches_hosts_by_ssh_and_they_reach_the_ranks_of_its_own(network, ssh, launch):
    line = [*network.prefix(1), RIPSTOP, "launch", "-H", "localhost:1,node-2:2"]
    script = launch.script(HOROVOD + "    report(master=os.environ['MASTER_ADDR'])")
    reports = launch.start(*line, script, **ssh).finish().reports()
    assert [report["place"] for report in reports[::2]] == [[0, 0, 0], [1, 0, 1], [2, 1, 0]]
    assert [report["total"] for report in reports[::2]] == [6] * 3
    assert reports[1::2] == [{"master": network.address(1)}] * 3


def test_an_elastic_script_goes_on_when_a_host_vanishes(network, ssh, launch):
    script = launch.script("""
        import horovod.torch as hvd
        import torch

        @hvd.elastic.run
        def train(state):
            while hvd.size() == 2:
                state.total += hvd.allreduce(torch.tensor(1), op=hvd.Sum).item()
                state.commit()
                tell("training")
                time.sleep(0.01)
            report(size=hvd.size(), has_trained=state.total > 0)

        hvd.init()
        train(hvd.elastic.TorchState(total=0))
    """)
    flags = ["-np", 2, "--min-np", 1, "--evict-after", 5, "-H", "localhost,node-2"]
    run = launch.start(*network.prefix(1), RIPSTOP, "launch", *flags, script, **ssh)
    run.wait_for("training")
    network.cut([1], [2])
    run.wait_until(lambda: run.process.poll() is not None)
    network.heal()  # Only now can that host hear that the job is gone.
    assert run.finish().reports() == [{"size": 1, "has_trained": True}]


def test_a_node_stops_its_ranks_when_the_first_node_vanishes(network, launch):
    script = launch.script('tell(f"up-{rank}"); time.sleep(300)')
    flags = ["--nnodes", 2, "--master-addr", network.address(1), "--evict-after", 2]
    nodes = [
        launch.start(
            *network.prefix(rank + 1), RIPSTOP, "launch", *flags, "--node-rank", rank, script
        )
        for rank in range(2)
    ]
    nodes[0].wait_for("up-0", "up-1")
    network.cut([1], [2])
    nodes[0].wait_until(lambda: nodes[0].process.poll() is not None)
    assert "has lost the launcher" in nodes[1].finish(1).stderr
    assert "fallen silent" in nodes[0].finish(1).stderr
