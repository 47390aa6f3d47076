"""The engine suite on more releases, with more planted faults, and its stand-alone reproducers."""

import os
import subprocess

import pytest
from conftest import CHECKOUT, NEWEST, python_of

from pytest_vllm_guard.adapters.stack import common_variables
from pytest_vllm_guard.oracles.tiny_models import folder_of
from pytest_vllm_guard.simulator import cpu_platform


@pytest.mark.parametrize("release", ["0.17.1", "0.20.2", "0.26.0", "0.31.0"])
def test_each_failure_is_a_known_bug(run_suite, release):
    run = run_suite(f"vllm-{release}", suite="engine_tests")
    failures = {name: r for name, r in run.results.items() if r["outcome"] in ("failed", "error")}
    assert failures
    assert [name for name, result in failures.items() if not result["known_bug"]] == []


PLANTED = {
    "rejected drafts are kept": ("request.num_computed_tokens -= num_rejected", "pass", "mixed"),
    "a preempted request skips its prompt": ("request.num_computed_tokens = 0", "pass", "sync"),
    "a turn keeps its last token": (
        "keep_end = session.num_tokens - 1",
        "keep_end = session.num_tokens",
        "sync",
    ),
    "a woken stream counts as resting": (
        "self.num_waiting_for_streaming_input -= 1",
        "pass",
        "sync",
    ),
    "a turn's stale output is kept": ("request.drop_stale_output = True", "pass", "ownids"),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_fault_planted_in_the_scheduler_is_caught(run_suite, altered_vllm, fault):
    old, new, engines = PLANTED[fault]
    chosen = f"{engines} and blocks10 and not (async_llm or generated)"
    variables = altered_vllm("v1/core/sched/scheduler.py", old, new)
    run = run_suite(NEWEST, "-x", "-k", chosen, suite="engine_tests", env=variables)
    (caught,) = (result for result in run.results.values() if result["outcome"] == "failed")
    assert caught["finding"]["kind"] == "check"


@pytest.mark.parametrize(
    "script", sorted(CHECKOUT.glob("docs/reproducers/*.py")), ids=lambda path: path.stem
)
def test_a_reproducer_shows_its_bug(script):
    variables = {**os.environ, **common_variables(), **cpu_platform.variables()}
    command = [python_of(NEWEST), script, folder_of("target")]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
    assert "BUG: " in done.stderr
