"""The kinds of request, on vLLM's real front end."""

import shlex
from dataclasses import replace

from ci.maintain.plant_miniature_faults import MODELS
from pytest_vllm_guard.report.record import RunRecord
from tests.support.helpers import NEWEST


def rehearsed(vllm_guard, folder, model, flags):
    """Returns the status, and the results of requests by their case."""
    served = shlex.split(replace(MODELS[model], flags=flags).command(folder))
    ours = ["--only=miniature", "--guard-gpu=sim", "--gpu=h100", "--json=r.json"]
    run = vllm_guard("rehearse", *ours, "--", *served, stack=NEWEST)
    results = RunRecord.read(folder / "r.json").results
    return run.status, {e.id.partition("[")[2][:-1]: e for e in results if e.is_of_a_request}


def test_sound_parsers_pass_and_a_chosen_backend_may_refuse_a_schema(vllm_guard, tmp_path):
    flags = f"{MODELS['parsers'].flags} --structured-outputs-config.backend=xgrammar"
    status, results = rehearsed(vllm_guard, tmp_path, "parsers", flags)
    assert status == 0
    for case in ("two calls", "an answer after reasoning", "a required call", "disconnects"):
        assert results[case].outcome == "passed"


def test_a_template_that_fails_on_a_later_turn_fails_the_deployment(vllm_guard, tmp_path):
    template = "{% for m in messages %}{{ m.content }}{{ m.tool_calls[0] if loop.index > 1 }}"
    flags = f"--enforce-eager --chat-template '{template}{{% endfor %}}'"
    status, results = rehearsed(vllm_guard, tmp_path, "dense", flags)
    assert status == 1
    assert results["a chat"].outcome == "passed"
    assert results["a chat of several turns"].outcome == "failed"
