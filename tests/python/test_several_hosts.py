"""One job on several agents over loopback. tests/cluster cuts and freezes real networks."""

import json
import signal
import socket

import pytest

from harness import Fault, assert_same_bits, ripstop_command
from several_hosts import TOKEN, assert_whole, hold, pids, signal_host


def test_hosts_come_and_go_and_the_bits_are_those_of_one_machine(hosts, undisturbed):
    holds = [hold(3), hold(20, "backward"), hold(30, "computed"), hold(34), hold(44)]
    a = hosts.listen("a", faults=holds)
    with a.held_at(holds[0]):
        b, c = hosts.join("b", workers=2), hosts.join("c")
        a.wait_for_workers(4)
        assert [h["host"] for h in c.status()["hosts"] if h["coordinator"]] == ["a"]
    with b.held_at(holds[1]):
        signal_host(a, signal.SIGKILL)
    with b.held_at(holds[2]):
        signal_host(c, signal.SIGKILL)
    with b.held_at(holds[3]):
        # The same command as at first. Its folder tells it where the job is now.
        a = hosts.listen("a", at=hosts.address, directory=a.dir, beside=a)
        b.wait_for_workers(3)
    with b.held_at(holds[4]):
        b.process.terminate()
        a.wait_until(lambda: b.status()["target_workers"] == 1)
    assert "the job, which goes on" in b.finish(128 + signal.SIGTERM).stderr

    assert_whole(a.finish(), undisturbed)
    assert len(pids(a, "b")) == 2, "a healthy worker was restarted"
    assert a.causes() == ["host", "host", "signal", "signal"]
    assert a.events("takeover")[-1]["host"] == "a"
    assert not a.events("resume")
    assert {event["workers"] for event in a.events("step")} == {1, 2, 3, 4}


def test_a_shared_folder_has_one_writer_and_any_host_can_resume(hosts, start, undisturbed):
    holds = [hold(3), hold(15), hold(30)]
    a = hosts.listen("a", faults=holds)
    with a.held_at(holds[0]):
        b, c = hosts.join("b", directory=a.dir), hosts.join("c")
        a.wait_for_workers(3)
    with b.held_at(holds[1]):
        signal_host(a, signal.SIGKILL)
    with b.held_at(holds[2]):
        stopping = c.start_command("stop")
        c.wait_until(lambda: c.events("stopping"))
    assert stopping.wait() == 0
    for run in (b.finish(3), c.finish(3)):
        assert run.steps() == list(range(31))
        assert run.events("checkpoint")[-1]["step"] == 31
    assert {event["seen_by"] for event in b.events("checkpoint")} == {"a", "b"}
    assert_whole(start(workers=2, directory=c.dir).finish(), undisturbed)


def test_too_few_workers_pause_the_job_and_a_lost_courier_costs_nothing(hosts, undisturbed):
    faults = [Fault("kill", "computed", 9, "follower"), Fault("kill", "backward", 19, "leader")]
    a = hosts.listen("a", flags=["--min-workers", 2], faults=faults)
    a.wait_until(lambda: a.events("pause"))
    assert a.status()["state"] == "paused"
    assert not a.steps()
    b = hosts.join("b", flags=["--evict-after", 9])
    for run in (a, b):
        assert_whole(run.finish(), undisturbed)
    assert "paused: the job has 1 of the 2 workers" in a.stderr
    assert "keeps the --min-workers" in b.stderr
    assert sum(event["workers"] < 2 for event in a.events("step")) <= len(faults)


def test_hosts_that_do_not_fit_are_refused_and_the_job_goes_on(hosts, undisturbed, finished_dir):
    a = hosts.listen("a", faults=[hold(3)])
    with a.held_at(a.faults[0]):
        other_build = hosts.join("b", variables={"ATEN_CPU_CAPABILITY": "default"})
        ip, _, port = hosts.address.rpartition(":")
        with socket.create_connection((ip, int(port))) as stranger:
            stranger.sendall(bytes(range(256)))
        refusals = {
            f"b cannot join a ({hosts.address}), which has another RIPSTOP_TOKEN": hosts.join(
                "b", variables={"RIPSTOP_TOKEN": "wrong"}
            ),
            "the job has --seed 0 and this host asks for 5": hosts.join("b", flags=["--seed", 5]),
            "checkpoints of another job": hosts.join("b", directory=finished_dir),
            f"cannot listen on {hosts.address}: Address already in use": hosts.listen(
                at=hosts.address, beside=a
            ),
            "and this worker has instruction set DEFAULT": other_build,
        }
        for text, run in refusals.items():
            assert text in run.finish(1).stderr
    assert_whole(a.finish(), undisturbed)
    assert "a has refused b (127.0.0.1), which has another RIPSTOP_TOKEN" in a.stderr
    assert "a has refused 127.0.0.1, which does not speak Ripstop's protocol" in a.stderr
    assert len(a.events("join")) == 1


def test_without_exact_other_builds_and_devices_may_join(hosts, undisturbed):
    a = hosts.listen("a", faults=[hold(3)], exact=False)
    with a.held_at(a.faults[0]):
        other = {"ATEN_CPU_CAPABILITY": "default"}
        b = hosts.join("b", variables=other, flags=["--devices", "cpu:0"])
        a.wait_for_workers(2)
    a.finish(), b.finish()
    assert a.events("step")[-1]["workers"] == 2
    losses = [[event["loss"] for event in run.events("step")[:8]] for run in (a, undisturbed)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-2)


def test_an_unreachable_job_is_named_with_this_host(start):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*closed.getsockname())
        flags = ["--join", address, "--host-name", "b", "--join-timeout", 0.2]
        run = start(workers=1, flags=flags, variables=TOKEN).finish(1)
    assert f"b cannot reach {address}: Connection refused" in run.stderr


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (["--listen", "127.0.0.1:0"], "--listen needs the job's secret in RIPSTOP_TOKEN"),
        (["--interface", "lo"], "--interface has no use without --listen or --join"),
        (["--min-workers", "2"], "would never begin"),
        (["--devices", "gpu"], "'gpu' is no device"),
        (["-H", "a:1", "-n", "2"], "--workers has no use with -H"),
    ],
)
def test_options_that_cannot_work_are_refused_before_anything_is_made(
    in_process, monkeypatch, tmp_path, flags, text
):
    monkeypatch.delenv("RIPSTOP_TOKEN", raising=False)
    result = ripstop_command("run", *flags, __file__)
    assert result.returncode != 0
    assert text in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_job_on_one_machine_opens_no_network_socket(start):
    run = start(workers=2, faults=[hold(3)], max_steps=5)
    with run.held_at(run.faults[0]):
        assert not run.tcp_sockets()
    run.finish()


def test_a_job_on_loopback_stays_there_and_hides_its_token(hosts):
    a = hosts.listen("a", flags=["--min-workers", 2], faults=[hold(3)], max_steps=5)
    b = hosts.join("b")
    with a.held_at(a.faults[0]):
        addresses = [address for run in (a, b) for address in run.tcp_sockets()]
    assert len(addresses) >= 6, "two ports, a link and Gloo's"
    assert set(addresses) == {"0100007F"}
    assert TOKEN["RIPSTOP_TOKEN"] not in json.dumps(a.finish().events()) + a.stderr


def test_a_slow_worker_takes_fewer_engines(start, run_once):
    options = {"engines": 8, "max_steps": 16}
    slow = [Fault("sleep", "loss", who=1, always=True, seconds=0.1), Fault("muster", "update", 0)]
    run = start(workers=2, faults=[*slow, hold(14)], **options)
    with run.held_at(run.faults[-1]):
        engines = {worker["worker"]: worker["engines"] for worker in run.status()["workers"]}
    assert engines[1] < 4 < engines[2]
    assert_same_bits(run.finish().weights(), run_once("eight-engines", **options).weights())


def under_torchrun(start, script):
    flags = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    flags.append("--local-addr=127.0.0.1")
    return start(script, through="torch.distributed.run", flags=flags).finish()


def test_torchrun_runs_the_script_as_it_is(start, undisturbed):
    run = under_torchrun(start, "loop.py")
    assert_whole(run, undisturbed)
    assert {event["workers"] for event in run.events("step")} == {2}
    assert sorted(note["leader"] for note in run.notes("result")) == [False, True]


def test_under_torchrun_monitors_and_side_effects_happen_once(start):
    run = under_torchrun(start, "monitored.py")
    assert run.outcome()["seen"] == list(range(20))
    assert len(run.notes("result")) == 2
    assert len(run.notes("first step")) == len(run.notes("once")) == 1
