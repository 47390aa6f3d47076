"""Tests a real `vllm serve` under load, with injected faults, and with impossible settings."""

import json
import signal
import time

import pytest

from pytest_vllm_guard.datatypes.errors import Stalled, StartFailed

from . import SUITE_MARKS, setups

pytestmark = SUITE_MARKS
first_server = pytest.mark.guard_engine(setups=lambda gpu, tier: setups.servers(gpu, tier)[:1])

IDLE_SECONDS = 3


@pytest.mark.guard_engine(setups=setups.servers)
def test_vllm_37729_vllm_41530_ramp_spike_and_idle(server, server_load, pytestconfig):
    """In these reports the server stalled with /health at 200: one under load, one near idle."""
    deadline = time.monotonic() + pytestconfig.getoption("guard_soak")
    while not server_load.answered or time.monotonic() < deadline:
        for requests in (8, 16, 32, 8, 64):
            server_load.send(requests)
            server_load.watch()
        time.sleep(IDLE_SECONDS)
        for requests in (1, 8):
            server_load.send(requests)
            server_load.watch()
    if not pytestconfig.getoption("guard_serve"):
        assert server.metrics().drafts
        assert server.metrics().cache_hits


@first_server
@pytest.mark.parametrize("title", ["EngineCore", "Worker"])
def test_an_injected_stop_is_seen_though_health_is_200(server, inject_fault, server_load, title):
    """It injects the symptom of vllm #37729 and #41530, and not their cause."""
    with inject_fault(title, signal.SIGSTOP) as detection:
        assert isinstance(detection.symptom, Stalled)
        assert (
            f"is stopped, as by SIGSTOP, process {detection.pid} (VLLM::{title}"
            in detection.diagnosis
        )
        assert "Python stack" in detection.diagnosis
    server_load.send(2)
    server_load.watch()


@first_server
def test_an_injected_sigfpe_in_a_worker_fails_requests_at_once(server, inject_fault):
    """It injects the symptom of vllm #27194, whose cause the kernel suite tests."""
    with inject_fault("Worker", signal.SIGFPE, stall_seconds=30) as detection:
        assert not isinstance(detection.symptom, Stalled)
        assert f"died, process {detection.pid} (VLLM::Worker" in detection.diagnosis
        assert "SIGFPE" in detection.diagnosis
        assert server.health() != 200


QUANTISED = {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128}}
BAD_STARTS = {
    "too_little_kv_cache": (["--kv-cache-memory-bytes", "40000"], "KV cache"),
    "too_long": (["--max-model-len", "1000000"], "max_model_len"),
    "other_quantisation": (
        ["--hf-overrides", json.dumps(QUANTISED), "--quantization", "fp8"],
        "does not match",
    ),
}


@pytest.mark.parametrize("mistake", BAD_STARTS)
def test_a_start_that_cannot_work_ends_and_says_why(start_server, record_property, mistake):
    flags, words = BAD_STARTS[mistake]
    with pytest.raises(StartFailed) as failed:
        start_server(*flags)
    record_property("guard_refused_after_seconds", round(failed.value.seconds, 1))
    assert failed.value.status != 0
    assert words in (failed.value.cause or "")
