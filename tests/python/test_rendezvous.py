"""Ranks find their places and each other under every launcher."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from launching import free_port

COMPAT = [sys.executable, "-m", "ripstop.compat"]

HOROVOD = """
    import horovod.torch as hvd
    import torch

    totals = []
    for round in range(2):
        hvd.init()
        totals.append(hvd.allreduce(torch.tensor(hvd.rank() + 1 + round), op=hvd.Sum).item())
        place = [hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size()]
        hvd.shutdown()
    report(place=place, totals=totals, random=torch.rand(1, dtype=torch.float64).item())
"""

MEET = """
    from ripstop.launch.rendezvous import meet

    for round in range(3):
        meeting = meet()
        notes = meeting.all_gather(f"{round} {meeting.rank}")
        assert notes == [f"{round} {rank}" for rank in range(meeting.size)]
    report(place=[meeting.rank, meeting.local_rank, meeting.local_size, meeting.cross_rank])
"""


def assert_one_job(reports, size):
    assert sorted(report["place"] for report in reports) == [[r, size] * 2 for r in range(size)]
    total = size * (size + 1) // 2
    assert [report["totals"] for report in reports] == [[total, total + size]] * size
    assert len({report["random"] for report in reports}) == size


def under_srun(launch, script, nodes, **variables):
    """Starts the tasks as srun would, the last first. `nodes` has the node of each."""
    step = {"JOB_ID": os.getpid(), "STEP_ID": 0, "STEP_NUM_TASKS": len(nodes)}
    step["STEP_NUM_NODES"] = len(set(nodes))
    tasks = [step | {"PROCID": task, "NODEID": node} for task, node in enumerate(nodes)]
    tasks = [{f"SLURM_{name}": str(value) for name, value in task.items()} for task in tasks]
    variables |= {"TMPDIR": str(launch.folder), "RIPSTOP_HOME": str(launch.folder)}
    return [launch.start(*COMPAT, script, **task, **variables) for task in tasks[::-1]][::-1]


def test_a_horovod_script_runs_alone_even_in_a_batch_job(launch):
    run = launch.start(*COMPAT, launch.script(HOROVOD), SLURM_PROCID="0", SLURM_NTASKS="4")
    assert_one_job(run.finish().reports(), 1)


def test_a_horovod_script_runs_under_mpirun(launch):
    assert shutil.which("mpirun"), "scripts/setup.sh mpi installs it"
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", 2]
    pod = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "localhost", "MASTER_PORT": "29500"}
    script = launch.script(HOROVOD)
    run = launch.start(*mpirun, *COMPAT, script, OMPI_MCA_oob_tcp_if_include="lo", **pod)
    assert_one_job(run.finish().reports(), 2)


def test_a_horovod_script_runs_with_sruns_variables(launch):
    runs = under_srun(launch, launch.script(HOROVOD), [0, 0])
    assert_one_job([run.finish().reports()[0] for run in runs], 2)
    assert not list(launch.folder.glob("ripstop-*"))


def test_a_horovod_script_runs_under_torchrun(launch):
    torchrun = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node", 2]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    run = launch.start(*torchrun, "-m", "ripstop.compat", launch.script(HOROVOD))
    assert_one_job(run.finish().reports(), 2)


@pytest.mark.parametrize("told", [False, True], ids=["through the home", "at a given address"])
def test_tasks_on_several_nodes_meet_again_and_again(launch, told):
    given = {"RIPSTOP_RENDEZVOUS": f"127.0.0.1:{free_port()}", "RIPSTOP_TOKEN": "secret"}
    variables = given if told else {"MASTER_ADDR": "127.0.0.1"}
    runs = under_srun(launch, launch.script(MEET), [0, 1, 0], **variables)
    places = [run.finish().reports()[0]["place"] for run in runs]
    assert places == [[0, 0, 2, 0], [1, 0, 1, 1], [2, 1, 2, 0]]


def test_ranks_that_have_only_horovods_variables_meet(launch):
    line, job = [*COMPAT, launch.script(MEET)], {"TMPDIR": str(launch.folder), "HOROVOD_SIZE": "2"}
    runs = [launch.start(*line, HOROVOD_RANK=rank, **job) for rank in "01"]
    assert [run.finish().reports()[0]["place"] for run in runs] == [[0, 0, 2, 0], [1, 1, 2, 0]]


def test_launched_ranks_meet_again_and_again_and_may_fork(launch):
    script = launch.script(MEET + "    sys.exit(os.fork() and os.wait()[1])")
    places = [report["place"] for report in launch("-np", 2, script).finish().reports()]
    assert places == [[0, 0, 2, 0], [1, 1, 2, 0]]


@pytest.mark.parametrize(
    ("rank_1", "timeout_s", "words"),
    [
        ("sys.exit()", 100, "rank 1 has exited"),
        ("meet(); sys.exit()", 100, "rank 1 died or left"),
        ("time.sleep(300)", 0.3, "rank 1 did not call init within 0.3 s"),
    ],
)
def test_a_rank_that_does_not_take_part_is_named(launch, rank_1, timeout_s, words):
    script = launch.script(f"""
        from ripstop.launch.rendezvous import meet
        if rank == 1:
            {rank_1}
        meet().all_gather("")
    """)
    run = launch("-np", 2, script, HOROVOD_START_TIMEOUT=str(timeout_s)).finish(1)
    assert words in run.stderr.splitlines()[-1]


def test_a_task_without_rank_0_gives_up(launch):
    script = launch.script(f"if os.environ['SLURM_PROCID'] == '1':{MEET}")
    runs = under_srun(launch, script, [0, 0], HOROVOD_START_TIMEOUT="0.2")
    assert "rank 1 has not found rank 0 within 0.2 s" in runs[1].finish(1).stderr
