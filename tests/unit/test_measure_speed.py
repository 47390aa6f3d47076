"""Drift raises no alarm, and a real loss of speed does. No test here reads a real clock."""
# ruff: noqa: F811

from types import SimpleNamespace

import pytest

from ci.maintain.drift import MACHINES, verdicts
from pytest_vllm_guard.cli import main
from pytest_vllm_guard.live.measure import speed
from tests.support.scripted_server import Scripted, server  # noqa: F401


@pytest.mark.parametrize("in_turns", [True, False], ids=["in turns", "apart"])
@pytest.mark.parametrize("machine", MACHINES)
def test_a_server_beside_itself_raises_no_alarm(machine, in_turns):
    found = verdicts(machine, in_turns, slower=1, trials=100)
    assert found["failed"] == 0
    assert found["passed"] >= (90 if in_turns else 40)


@pytest.mark.parametrize(
    ("machine", "in_turns", "slower"),
    [("quiet", True, 1.2), ("noisy", True, 1.5), ("noisy", False, 3)],
)
def test_a_real_loss_is_caught(machine, in_turns, slower):
    assert verdicts(machine, in_turns, slower, trials=30) == {"failed": 30}


@pytest.fixture
def timed(monkeypatch):
    """Gives a server a speed, on a machine that gets 3% slower with each request."""
    clock = SimpleNamespace(now=0, tick=1, order=[])

    def read():
        clock.now += clock.tick
        return clock.now

    def give(it, name, slower):
        def serve(*_):
            clock.order.append(name)
            clock.tick = slower * 1.03 ** len(clock.order)

        it.trouble = serve
        return clock.order

    monkeypatch.setattr(speed, "time", SimpleNamespace(perf_counter=read))
    return give


@pytest.mark.parametrize(("slower", "status"), [(1, 0), (1.3, 1)])
def test_two_servers_take_turns(server, tmp_path, timed, slower, status):
    record = tmp_path / "old.json"
    with Scripted(tmp_path) as old:
        timed(old, "o", 1)
        order = timed(server, "n", slower)
        words = ["--only=speed", "--concurrency=1", "--old", old.url, "--old-json", record]
        server.measure(*words, status=status)
    assert "".join(order) == "no" + "onno" * 6
    assert main(["compare", str(record), str(server.path)]) == status


def test_a_server_may_take_turns_with_itself(server, tmp_path, timed):
    timed(server, "it", 1)
    words = ["--concurrency=1", "--old", server.url, "--old-json", tmp_path / "old.json"]
    assert server.measure(*words).measurement.other_requests == 0


def test_a_fault_that_both_servers_have_is_still_a_fault(server, tmp_path):
    server.change = lambda choice, *_: choice.update(text="")
    words = ["--only=answers", "--old", server.url, "--old-json", tmp_path / "old.json"]
    server.measure(*words, status=1)


def test_the_old_server_needs_a_record_of_its_own(server):
    server.measure("--old", server.url, status=2)
    server.measure("--old", server.url, "--old-json", server.path, status=2)
    assert server.posts == []
