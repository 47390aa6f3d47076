"""Faults that only the server tests see, soak tests, and the stand-alone reproducers."""

import subprocess
import textwrap

import pytest

from ci.maintain.prove_reports import REPORTS, prove
from ci.maintain.suite_runs import CHECKOUT, python_of
from pytest_vllm_guard.datatypes.engines import EngineSetup
from pytest_vllm_guard.known_bugs import catalogue
from tests.support.helpers import MIDDLE, NEWEST

OUTPUT = "v1/engine/output_processor.py"
WHOLE = "token_ids = self.detokenizer.output_token_ids"
LENGTH = "self.prompt_len = length_from"
RAMP = "ramp and not graphs"
# A server's smoke check sends 33 tokens, and an engine's 5, so these faults spare them.
PLANTED_ELSEWHERE = {
    "a reply lacks a token": (
        (OUTPUT, WHOLE, f"{WHOLE}[self.prompt_len > 33 :]"),
        (RAMP, "got 3 tokens, not 4"),
    ),
    "a reply has other tokens": (
        (OUTPUT, WHOLE, f"{WHOLE}[:: -1 if self.prompt_len > 33 else 1]"),
        (RAMP, "; the reference has"),
    ),
    "a valid request is refused": (
        (OUTPUT, LENGTH, f"assert len(prompt_token_ids) != 15; {LENGTH}"),
        ("49377 and not async_llm", "harm: "),
    ),
    "a refusal does not say why": (
        ("config/model.py", "does not match the quantization", "is"),
        ("other_quantisation", "does not match"),
    ),
}


@pytest.mark.parametrize("fault", PLANTED_ELSEWHERE)
def test_a_fault_planted_elsewhere_is_caught(run_suite, altered_vllm, fault):
    change, (chosen, summary) = PLANTED_ELSEWHERE[fault]
    run = run_suite(NEWEST, "-k", chosen, suite="engine_tests", env=altered_vllm(*change))
    (result,) = run.results.values()
    assert result["outcome"] == "failed"
    assert summary in result["finding"]["summary"]


PLANTED_IN_MINIATURES = {
    "a chunk forgets the state of the one before": (
        ("v1/attention/backends/gdn_attn.py", "context_lens_tensor > 0", "context_lens_tensor < 0"),
        "hybrid",
    ),
    "graphs capture a copy of the block tables": (
        (
            "v1/worker/gpu/block_table.py",
            "tuple(block_table[:num_reqs] for",
            "tuple(block_table[:num_reqs].clone() for",
        ),
        "dense",
    ),
}


@pytest.mark.parametrize("fault", PLANTED_IN_MINIATURES)
def test_a_fault_that_the_tiny_model_cannot_have_is_caught(run_suite, altered_vllm, fault):
    change, model = PLANTED_IN_MINIATURES[fault]
    chosen = f"a_conversation and ({model} or ownids)"
    run = run_suite(NEWEST, "-k", chosen, suite="engine_tests", env=altered_vllm(*change))
    tiny, miniature = run.results.values()
    assert (tiny["outcome"], miniature["outcome"]) == ("passed", "failed")
    assert miniature["finding"]["summary"].startswith(("logprobs: ", "tokens: ", "kernel: "))


def test_a_users_own_server_is_soaked_and_a_harmless_signal_is_no_fault(run_pytest, write):
    write("""
        import signal
        def test_it(server, inject_fault):
            with inject_fault("EngineCore", signal.SIGCONT): pass
    """)
    setup = EngineSetup(driver="server", token_budget=512, max_requests=64)
    source = f"""
import shlex
from pytest_vllm_guard.engine.drivers.settings import serve_arguments
from pytest_vllm_guard.datatypes.engines import EngineSetup
from pytest_vllm_guard.hardware.gpus import CPU_PLATFORM
print(shlex.join(serve_arguments({setup!r}, CPU_PLATFORM)))
"""
    flags = subprocess.check_output([python_of(NEWEST), "-c", source], text=True).splitlines()[-1]
    options = [f"--guard-serve=vllm serve {flags}", "--guard-soak=30", "--guard-gpu=sim"]
    options.append("--guard-emulate=0")
    files = [CHECKOUT / "engine_tests", "test_it.py", "-k", f"({RAMP}) or test_it"]
    soaked, injected = run_pytest(*files, *options, python=python_of(NEWEST)).results.values()
    assert (soaked["outcome"], soaked["evidence"]) == ("passed", "host-only")
    assert "had no effect" in injected["finding"]["summary"]


def test_async_engine_gives_the_real_object(run_pytest, write):
    write("""
        def test_it(async_engine):
            async_engine.add("a", 5, max_tokens=3)
            async_engine.wait()
            assert len(async_engine.tokens("a")) == 3
            assert type(async_engine.llm).__name__ == "AsyncLLM"
            assert async_engine.run(async_engine.llm.is_sleeping()) is False
    """)
    (result,) = run_pytest("--guard-gpu=sim", python=python_of(NEWEST)).results.values()
    assert (result["outcome"], result["case"]["driver"]) == ("passed", "async_llm")


def test_a_search_that_shows_nothing_does_not_pass(run_pytest, write):
    write("""
        import os, pytest
        from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
        def test_declined(engine, search_scenarios):
            def play(actions): raise NotChecked("declined")
            engine.play = play
            search_scenarios()
        def test_flaky(engine, search_scenarios, pid=os.getpid):
            ours = pid()
            def play(actions):
                if pid() != ours: raise CheckFailed("tokens", "only in a fork")
            engine.play = play
            search_scenarios()
        @pytest.mark.guard_engine(driver="async_llm", scheduling="sync")
        def test_on_one_engine_as_on_a_gpu(search_scenarios): search_scenarios()
    """)
    run = run_pytest("--guard-gpu=sim", "--guard-examples=3", python=python_of(NEWEST))
    declined, flaky, unforked = run.results.values()
    assert declined["reason"].startswith("every generated scenario was declined")
    assert "this failed, and not again" in flaky["finding"]["summary"]
    assert (unforked["outcome"], unforked["properties"]["guard_scenarios"]) == (
        "passed",
        {"passed": 3},
    )


@pytest.mark.parametrize("bug", sorted(e.parent.name for e in REPORTS.glob("*/report.md")))
def test_a_reproducer_shows_its_bug(bug, tmp_path):
    assert dict(prove(catalogue()[bug], NEWEST, ["shows"], tmp_path)) == {"shows": True}


def test_a_generated_failure_is_shrunk_to_a_test_that_can_be_pasted(run_pytest, write):
    write("""
        import pytest
        @pytest.mark.guard_engine(scheduling="sync")
        def test_it(search_scenarios): search_scenarios()
    """)
    (found,) = run_pytest("--guard-examples=12", python=python_of(MIDDLE)).results.values()
    lines = found["detail"].rpartition("As a test:\n")[2].partition("\n\n")[0].splitlines()
    assert 3 <= len(lines) <= 8
    write("import pytest\n" + textwrap.dedent("\n".join(line[1:] for line in lines)))
    (pasted,) = run_pytest(python=python_of(MIDDLE)).results.values()
    assert pasted["finding"]["summary"][:20] == found["finding"]["summary"][:20]
