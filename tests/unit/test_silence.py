"""A silent server has stalled only if nothing of it works."""

import pytest

from pytest_vllm_guard.engine.server import silence


def stalls(monkeypatch, share=0.0, step_seconds=0.0, tokens_every=None):
    """Says whether a minute of silence counts, if the server works for this share of it."""
    now = [0.0]
    monkeypatch.setattr(silence.time, "monotonic", lambda: now[0])

    def seconds_of_work():
        now[0] += step_seconds
        return share * now[0]

    watch = silence.Silence(seconds_of_work)
    for second in range(60):
        now[0] += 1
        if tokens_every and second % tokens_every == 0:
            watch.end()
        if watch.is_a_stall():
            return True
    return False


def test_a_server_at_rest_has_stalled(monkeypatch):
    assert stalls(monkeypatch)


@pytest.mark.parametrize("slow", [{"share": 0.05}, {"step_seconds": 300}, {"tokens_every": 14}])
def test_a_slow_server_has_not(monkeypatch, slow):
    assert not stalls(monkeypatch, **slow)
