"""`ripstop launch` with a fixed number of ranks."""

import re
import signal
import sys

import pytest

from harness import RIPSTOP, ripstop_command
from launching import FAKE_SSH, free_port

SHOW_VARIABLES = "report(**os.environ)"
SLEEP = 'tell(f"up-{rank}"); time.sleep(300)'


def column(reports, name):
    return [int(report[name]) for report in reports]


def test_ranks_fill_the_hosts_in_order_and_get_both_launchers_variables(launch):
    (hostfile := launch.folder / "hosts").write_text(
        "localhost slots=2\r\nnode-b slots=4\r\nnode-c\r\n", "utf-16"
    )
    flags = ["-np", 3, "--hostfile", hostfile, "-p", 2222, "--network-interface", "lo"]
    flags += ["--fusion-threshold-mb", 2, "--timeline-filename", "trace.json", "--no-stall-check"]
    run = launch(*flags, "python", launch.script(SHOW_VARIABLES), RIPSTOP_SSH=FAKE_SSH).finish()
    ranks = run.reports()
    for horovods, torchs, values in [
        ("RANK", "RANK", [0, 1, 2]),
        ("SIZE", "WORLD_SIZE", [3, 3, 3]),
        ("LOCAL_RANK", "LOCAL_RANK", [0, 1, 0]),
        ("LOCAL_SIZE", "LOCAL_WORLD_SIZE", [2, 2, 1]),
    ]:
        assert column(ranks, f"HOROVOD_{horovods}") == column(ranks, torchs) == values
    assert column(ranks, "HOROVOD_CROSS_RANK") == column(ranks, "GROUP_RANK") == [0, 0, 1]
    assert column(ranks, "HOROVOD_CROSS_SIZE") == [2, 1, 2]
    assert [rank["HOROVOD_HOSTNAME"] for rank in ranks] == ["localhost", "localhost", "node-b"]
    assert len({(rank["MASTER_ADDR"], rank["MASTER_PORT"]) for rank in ranks}) == 1
    assert column(ranks, "HOROVOD_FUSION_THRESHOLD") == [2 * 2**20] * 3
    assert column(ranks, "HOROVOD_STALL_CHECK_DISABLE") == [1] * 3
    assert ranks[2]["HOROVOD_TIMELINE"] == str(run.scratch / "trace.json")
    assert "-p 2222 " in (launch.folder / "ssh-arguments").read_text()
    assert run.stderr == ""


def test_torchruns_variables_give_way_to_what_is_typed(launch):
    script = launch.script(SHOW_VARIABLES)
    pod = {"PET_NPROC_PER_NODE": "3", "PET_NNODES": "2", "PET_NODE_RANK": "1"}
    assert column(launch("-np", 2, script, **pod).finish().reports(), "RANK") == [0, 1]
    assert column(launch("--standalone", script, **pod).finish().reports(), "RANK") == [0, 1, 2]
    run = launch("--rdzv-endpoint", "localhost:29511", "--verbose", script).finish()
    assert column(run.reports(), "MASTER_PORT") == [29511]
    assert "starting rank 0 of 1" in run.stderr


@pytest.mark.parametrize("form", ["python", "script", "module", "program"])
def test_each_form_of_command_gets_its_arguments_as_they_are(launch, form):
    script = launch.script("report(arguments=sys.argv[1:])")
    command = {
        "python": ["python", "-B", script],
        "script": [script],
        "module": ["-m", "script"],
        "program": ["--no_python", "env", sys.executable, script],
    }[form]
    arguments = ["-np", "--", "a b", "$(touch x)", "", "é\udcff", "--verbose"]
    run = launch("--nproc_per_node=2", *command, *arguments, PYTHONPATH=str(launch.folder))
    assert run.finish().reports() == [{"arguments": arguments}] * 2


def test_lines_are_whole_and_tagged_and_logs_keep_them_as_written(launch):
    script = launch.script(r"""
        for _ in range(200):
            os.write(1, b"first half, ")
            os.write(1, b"second half of %d\n" % rank)
        os.write(2, b"\r10%\r100%\nunfinished")
    """)
    run = launch("-np", 2, "--log-dir", "logs", script).finish()
    lines = [f"[{rank}] first half, second half of {rank}" for rank in (0, 1) for _ in range(200)]
    assert sorted(run.stdout.splitlines()) == lines
    assert (run.scratch / "stderr").read_bytes().count(b"\r[1] 10%\r[1] 100%\n") == 1
    assert "[1] unfinished\n" in run.stderr
    assert (run.scratch / "logs/rank.1/stderr").read_bytes() == b"\r10%\r100%\nunfinished"
    assert launch("--no-tags", "echo", "plain").finish().stdout == "plain\n"


def test_the_cause_is_shown_even_if_an_echo_comes_before_it(launch):
    script = launch.script("""
        import atexit
        if rank == 0:
            atexit.register(tell, "echoed")
            raise RuntimeError("Connection closed by peer")
        if rank == 1:
            wait_for("echoed")
            raise ValueError("the cause")
        time.sleep(300)
    """)
    run = launch("-np", 3, script).finish(1)
    assert run.stderr.startswith("ripstop: rank 1 failed:\nTraceback")
    assert run.stderr.endswith("ValueError: the cause\n")
    assert "by peer" not in run.stderr


@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [
        ("sys.exit(3)", 3, "exited with status 3"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "was killed by SIGKILL"),
    ],
)
def test_a_rank_that_ends_badly_stops_the_rest_and_gives_the_status(launch, ending, status, words):
    script = launch.script(f"if rank == 1: wait_for('up-0'); {ending}\n{SLEEP}")
    run = launch("-H", "localhost,127.0.0.1", script).finish(status)
    assert run.stderr == f"ripstop: rank 1 on 127.0.0.1 {words}.\n"


def test_ranks_that_hang_or_ignore_sigterm_are_killed_with_their_daemons(launch):
    script = launch.script(f"""
        import threading
        subprocess.Popen(["sleep", "300"], start_new_session=True)
        if rank == 1:
            threading.Thread(target=time.sleep, args=(300,)).start()
            wait_for("up-0")
            raise KeyError("lost")
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        {SLEEP}
    """)
    assert launch("-np", 2, script).finish(1).stderr.endswith("KeyError: 'lost'\n")


def test_a_child_that_the_shell_has_left_to_the_launcher_is_spared(launch):
    line = ["bash", "-c", 'exec "$@" 2> >(cat >&2; echo spared)', "bash", RIPSTOP, "launch"]
    run = launch.start(*line, "false").finish(1)
    assert (run.stderr, run.stdout) == ("ripstop: rank 0 exited with status 1.\n", "spared\n")


def test_an_exception_that_is_not_fatal_to_the_rank_is_ordinary_output(launch):
    script = launch.script("""
        subprocess.run([sys.executable, "-c", "raise OSError('of a child')"])
        try:
            raise OSError("handled")
        except OSError:
            sys.excepthook(*sys.exc_info())
    """)
    run = launch(script).finish()
    assert "[0] OSError: of a child\n" in run.stderr
    assert "[0] OSError: handled\n" in run.stderr


@pytest.mark.parametrize(("allowed", "status"), [(1, 1), (2, 0)])
def test_all_ranks_are_restarted_as_often_as_is_allowed(launch, allowed, status):
    script = launch.script("""
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        report(attempt=attempt)
        tell(f"{attempt}-{rank}")
        if attempt < 2:
            wait_for(f"{attempt}-0")
            assert rank == 0, f"attempt {attempt}"
            time.sleep(300)
    """)
    run = launch("-np", 2, "--max-restarts", allowed, script).finish(status)
    assert column(run.reports(), "attempt") == [*range(allowed + 1)] * 2
    assert re.findall(r"AssertionError: attempt (\d)", run.stderr) == ["0", "1"]


@pytest.mark.parametrize("where", [["-np", 2], ["-H", "localhost,127.0.0.1"]])
def test_signals_reach_every_rank_and_sigterm_restarts_none(launch, where):
    script = launch.script(f"""
        signal.signal(signal.SIGUSR1, lambda *_: tell(f"told-{{rank}}"))
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(report(saved=rank)))
        {SLEEP}
    """)
    run = launch(*where, script, PET_MAX_RESTARTS="3")
    run.wait_for("up-0", "up-1")
    run.process.send_signal(signal.SIGUSR1)
    run.wait_for("told-0", "told-1")
    run.process.terminate()
    assert column(run.finish(143).reports(), "saved") == [0, 1]
    assert run.stderr == "ripstop: stopped by SIGTERM.\n"


def test_a_signal_handler_that_fails_is_shown_once(launch):
    script = launch.script(f"signal.signal(signal.SIGTERM, lambda *_: open('/no/such'))\n{SLEEP}")
    run = launch("-np", 2, script)
    run.wait_for("up-0", "up-1")
    run.process.terminate()
    assert run.finish(143).stderr.count("FileNotFoundError") == 1


def test_a_second_ctrl_c_kills_at_once(launch):
    script = launch.script(f"signal.signal(signal.SIGINT, lambda *_: tell('asked'))\n{SLEEP}")
    run = launch("--shutdown-timeout", 1000, script)
    run.wait_for("up-0")
    run.process.send_signal(signal.SIGINT)
    run.wait_for("asked")
    run.process.send_signal(signal.SIGINT)
    run.finish(130)


@pytest.mark.parametrize("where", [["-np", 2], ["-H", "localhost,127.0.0.1"]])
def test_no_rank_outlives_a_killed_launcher_and_it_listens_only_on_loopback(launch, where):
    run = launch(*where, launch.script(f"subprocess.Popen(['sleep', '300'])\n{SLEEP}"))
    run.wait_for("up-0", "up-1")
    assert set(run.tcp_sockets()) == {"0100007F"}
    run.process.kill()
    run.finish(-signal.SIGKILL)


def test_nodes_with_launchers_of_their_own_fail_and_restart_together(launch):
    script = launch.script(f"""
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            assert rank != 2, "on the second node"
            time.sleep(300)
        {SHOW_VARIABLES}
    """)
    flags = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    flags += ["--max-restarts", 1]
    second = launch(*flags, "--node-rank", 1, "--nproc-per-node", 1, script)
    first = launch(*flags, "--node_rank", 0, "--nproc-per-node", 2, script)
    ranks = first.finish().reports() + second.finish().reports()
    assert column(ranks, "RANK") == [0, 1, 2]
    assert column(ranks, "GROUP_RANK") == [0, 0, 1]
    assert first.stderr == second.stderr
    assert "AssertionError: on the second node" in first.stderr


def test_nodes_meet_at_an_endpoint_and_the_loss_of_one_stops_the_other(launch):
    flags = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=localhost:{free_port()}"]
    script = launch.script(f"report(rank=rank)\n{SLEEP}")
    nodes = [launch(*flags, "--rdzv-id=job", script) for _ in range(2)]
    nodes[0].wait_for("up-0", "up-1")
    stranger = launch(*flags, "--rdzv-id=another", script).finish(1)
    assert "or another --rdzv-id" in stranger.stderr
    assert "has all its 2 hosts" in launch(*flags, "--rdzv-id=job", script).finish(1).stderr
    nodes[0].process.kill()
    assert "lost" in nodes[1].finish(1).stderr


def test_hosts_that_do_not_come_are_an_error(launch):
    flags = ["--nnodes", 2, "--master-port", free_port(), "--start-timeout", 0.2, "true"]
    assert "of 2 hosts are there" in launch(*flags).finish(1).stderr
    assert "cannot reach the launcher" in launch("--node-rank", 1, *flags).finish(1).stderr
    run = launch("-H", "node-a", "--network-interface", "lo", "true", RIPSTOP_SSH="false")
    assert "the launcher on node-a has ended" in run.finish(1).stderr


def test_an_option_without_effect_says_so_once(launch):
    run = launch("-np", 2, "--mpi", "--gloo", "--mpi", "--monitor_interval", 5, "true").finish()
    flags = re.findall(r"ripstop: (\S+) has no effect", run.stderr)
    assert flags == ["--mpi", "--gloo", "--monitor-interval"]
    assert "--max-np has no effect" in launch("-np", 1, "--max-np", 2, "true").finish().stderr
    assert "[X] PyTorch" in launch("--check-build").finish().stdout


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("-np 2", 2, "name the command"),
        ("-np 0 true", 2, "'0' is no whole number"),
        ("missing.py", 2, "no script or program 'missing.py'"),
        ("--no-python missing", 127, "cannot start missing: No such file"),
        ("-np 3 -H localhost:2 true", 1, "needs 3 ranks, but its hosts have only 2 slots"),
        ("--hostfile hosts true", 1, "hosts, line 2: slots must be a whole number"),
        ("-np 2 --min-np 3 true", 2, "-np must be from --min-np to --max-np"),
        ("--nnodes 2 --node-rank 2 true", 2, "--node-rank 2 needs more --nnodes"),
        ("--reset-limit 0 true", 2, "--reset-limit has no use without --min-np"),
        ("--host-discovery-script false --network-interface lo true", 1, "failed with status 1"),
    ],
)
def test_bad_input_is_named(tmp_path, monkeypatch, arguments, status, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hosts").write_text("localhost\nlocalhost slots=many\n")
    result = ripstop_command("launch", *arguments.split())
    assert (result.returncode, words in result.stderr) == (status, True), result.stderr


def test_a_ddp_script_with_rpc_runs_and_its_failure_has_no_echo(launch):
    script = launch.script("""
        import torch
        import torch.distributed as dist
        from torch.distributed import rpc

        dist.init_process_group("gloo", init_method="env://")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        model(torch.tensor([rank + 1.0])).backward()
        rpc.init_rpc(f"rank{rank}", rank=rank, world_size=2)
        peer = rpc.rpc_sync(f"rank{1 - rank}", os.getenv, args=("RANK",))
        report(gradient=model.module.weight.grad.item(), peer=peer)
        rpc.shutdown()
        try:
            assert rank == 0, "the cause"
            dist.barrier()
        finally:
            dist.destroy_process_group()
    """)
    run = launch("-np", 2, "--network-interface", "lo", script).finish(1)
    assert run.reports() == [{"gradient": 1.5, "peer": "1"}, {"gradient": 1.5, "peer": "0"}]
    assert run.stderr.count("Traceback") == 1
    assert run.stderr.endswith("AssertionError: the cause\n")


def test_a_script_may_spawn_its_own_ranks(launch):
    script = launch.script("""
        import torch
        import torch.distributed as dist

        def work(index):
            dist.init_process_group("gloo", rank=index, world_size=2)
            dist.all_reduce(total := torch.tensor(index + 1))
            report(total=total.item())
            dist.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=2)
    """)
    run = launch("-np", 1, "--network-interface", "lo", "python", script)
    assert run.finish().reports() == [{"total": 3}] * 2
