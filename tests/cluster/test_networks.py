"""Three hosts in network namespaces, which are killed, frozen and cut off."""

import signal

import pytest

from harness import Fault
from several_hosts import assert_whole, hold, pids, signal_host

NAMES = "abcd"


@pytest.fixture
def three(hosts, network):
    """Starts a job, and returns its agents once all train. It stops at each of `holds`."""

    def three(*holds, shared=False, workers=(1, 2, 1), **options):
        first = hosts.listen(
            at="0.0.0.0:7000",
            workers=workers[0],
            flags=["--evict-after", 2],
            faults=[hold(2), *holds],
            prefix=network.prefix(1),
            **options,
        )
        hosts.address = f"{network.address(1)}:7000"
        with first.held_at(first.faults[0]):
            runs = [first]
            for host, count in enumerate(workers[1:], 2):
                directory = first.dir if shared else None
                where = {"prefix": network.prefix(host), "directory": directory}
                runs.append(hosts.join(NAMES[host - 1], workers=count, **where))
                first.wait_for_workers(sum(workers[:host]))
        return runs

    return three


def assert_nobody_restarted(run, **workers):
    assert {name: len(pids(run, name)) for name in workers} == workers


def is_paused(run):
    return run.status()["state"] == "paused"


@pytest.mark.parametrize("point", ["backward", "computed", "update"])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_host_costs_no_step(three, undisturbed, victim, point):
    runs = three(strike := hold(20, point))
    with runs[2].held_at(strike):
        signal_host(runs.pop(victim), signal.SIGKILL)
    for run in runs:
        assert_whole(run.finish(), undisturbed)
        assert len(run.events("takeover")) == (victim == 0)
    assert_nobody_restarted(runs[1], a=1, b=2, c=1)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_frozen_host_is_left_behind_and_comes_back(three, undisturbed, victim, shared):
    strike, thaw = hold(15, "computed"), Fault("hold", "update", 30, "leader")
    runs = three(strike, thaw, shared=shared)
    with runs[2].held_at(strike):
        signal_host(runs[victim], signal.SIGSTOP)
    with runs[2].held_at(thaw):
        signal_host(runs[victim], signal.SIGCONT)
        runs[2].wait_for_workers(4)
    for run in runs:
        run.finish()
    for run in runs:
        assert_whole(run, undisturbed)
        assert run.events("step")[-1]["workers"] == 4
    assert_nobody_restarted(runs[2], a=1, b=2, c=1)


@pytest.mark.parametrize(("victim", "verdict"), [(1, "drop"), (2, "drop"), (1, "reject")])
def test_the_smaller_side_of_a_cut_pauses_and_rejoins(three, network, undisturbed, victim, verdict):
    cut, heal = hold(15, "computed"), hold(30)
    runs = three(cut, heal)
    alone = runs[victim - 1]
    with runs[2].held_at(cut):
        network.cut([victim], {1, 2, 3} - {victim}, verdict)
    with runs[2].held_at(heal):
        alone.wait_until(lambda: alone.events("pause"))
        assert is_paused(alone)
        assert alone.steps()[-1] <= 15
        network.heal()
        runs[2].wait_for_workers(4)
    for run in runs:
        assert_whole(run.finish(), undisturbed)
    assert "no majority" in alone.stderr
    assert f"c ({network.address(3)}:" in alone.stderr.partition("cannot reach")[2]
    assert alone.events("step")[-1]["workers"] == 4
    assert_nobody_restarted(alone, a=1, b=2, c=1)


def test_a_cut_between_two_followers_benches_the_newer(three, network, undisturbed):
    cut, heal = hold(15), hold(30)
    a, b, c = three(cut, heal)
    with a.held_at(cut):
        network.cut([2], [3])
    with a.held_at(heal):
        c.wait_until(lambda: "when it can reach every host" in c.stderr)
        network.heal()
        a.wait_for_workers(4)
    for run in (a, b, c):
        assert_whole(run.finish(), undisturbed)
    assert [event["host"] for event in a.events("host_leave")] == ["c"]
    assert_nobody_restarted(a, a=1, b=2, c=1)


def test_of_two_halves_only_the_coordinators_goes_on(three, network, undisturbed):
    cut, heal = hold(15), hold(30)
    runs = three(cut, heal, workers=(1, 1, 1, 1))
    with runs[0].held_at(cut):
        network.cut([1, 2], [3, 4])
    with runs[0].held_at(heal):
        for run in runs[2:]:
            run.wait_until(lambda run=run: run.events("pause"))
            assert run.steps()[-1] == 15
        network.heal()
        runs[0].wait_for_workers(4)
    for run in runs:
        assert_whole(run.finish(), undisturbed)


def test_an_operator_can_overrule_when_the_others_are_gone_for_good(three, network, undisturbed):
    a, b, c = three(cut := hold(15))
    with c.held_at(cut):
        network.cut([3], [1, 2])
        signal_host(a, signal.SIGKILL), signal_host(b, signal.SIGKILL)
    c.wait_until(lambda: f"ripstop overrule {c.dir}" in c.stderr)
    c.command("overrule")
    assert_whole(c.finish(), undisturbed)
    assert_nobody_restarted(c, c=1)


def test_a_new_host_joins_through_any_other(three, hosts, network, undisturbed):
    a, b, c = three(strike := hold(15), grow := hold(30))
    with c.held_at(strike):
        signal_host(a, signal.SIGKILL)
    with c.held_at(grow):
        (follower,) = (host for host in c.status()["hosts"] if not host["coordinator"])
        flags = ["--interface", "eth0"]
        d = hosts.join("d", at=follower["address"], flags=flags, prefix=network.prefix(4))
        c.wait_for_workers(4)
    for run in (b, c, d):
        assert_whole(run.finish(), undisturbed)
    assert d.events("host_join")[-1]["address"].startswith(network.address(4))
    assert d.events("step")[-1]["workers"] == 4


def test_results_are_rescued_from_a_folder_that_a_frozen_host_holds(three, undisturbed):
    a, b, c = three(strike := hold(15), shared=True)
    with c.held_at(strike):
        signal_host(a, signal.SIGSTOP)
    assert f"the results go to {a.dir}/rescue" in b.finish().stderr + c.finish().stderr
    c.dir /= "rescue"
    c.assert_equals(undisturbed)


def test_a_host_behind_a_firewall_is_sent_away_with_the_reason(hosts, network, undisturbed):
    a = hosts.listen(at="0.0.0.0:7000", faults=[hold(2)], prefix=network.prefix(1))
    for host in (1, 2):
        network.filter(host, "tcp dport != 7000 tcp flags == syn reject")
    with a.held_at(a.faults[0]):
        at = f"{network.address(1)}:7000"
        b = hosts.join("b", at=at, flags=["--listen", ":7000"], prefix=network.prefix(2))
        a.wait_for_workers(2)
    assert "workers on a and b cannot exchange their sums" in b.finish(1).stderr
    assert_whole(a.finish(), undisturbed)


def test_a_name_that_resolves_to_loopback_still_takes_other_hosts(
    hosts, network, undisturbed, tmp_path
):
    (tmp_path / "hosts").write_text("127.0.0.1 localhost\n127.0.1.1 birch\n")
    own_names = ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', tmp_path / "hosts"]
    on_birch = [*network.prefix(1), *own_names]
    a = hosts.listen(at="birch:7000", flags=["--min-workers", 3], prefix=on_birch)
    b = hosts.join("b", at="birch:7000", prefix=on_birch)
    a.wait_for_workers(2)
    c = hosts.join("c", at=f"{network.address(1)}:7000", prefix=network.prefix(2))
    for run in (a, b, c):
        assert_whole(run.finish(), undisturbed)


def test_monitors_and_exported_models_follow_a_takeover(three, start):
    a, b, c = three(strike := hold(7), script="monitored.py")
    with c.held_at(strike):
        signal_host(a, signal.SIGKILL)
    alone = start("monitored.py").finish()
    for run in (b, c):
        run.finish()
    for run in (b, c):
        run.assert_equals(alone)
        assert (run.dir / "best.safetensors").read_bytes() == (
            alone.dir / "best.safetensors"
        ).read_bytes()
    assert c.outcome()["seen"] == list(range(20))
