"""The engine suite on real releases, and its fixtures as a user meets them."""

import importlib.metadata
import re

import pytest

from ci.maintain.suite_runs import CHECKOUT, python_of
from tests.support.helpers import FLASHINFER_ALONE, MIDDLE, NEWEST

SCHEDULER = "v1/core/sched/scheduler.py"


def test_the_newest_vllm_passes_with_its_open_bugs_listed(run_suite):
    run = run_suite(NEWEST, suite="engine_tests")
    assert run.status == 0
    assert "GPU: NVIDIA B200, SIMULATED" in run.output
    assert "for engines in place of" not in run.output
    assert "GPU: none for some engines, which ran on the CPU platform" in run.output
    assert "Known bug vllm_padded_prompt_state: no release has a fix" in run.output
    assert "Known bug vllm_57790: no release has a fix" in run.output
    results = run.results
    rehearsed = results.pop("test_a_small_dense_model[b200]")
    assert (rehearsed["outcome"], rehearsed["evidence"]) == ("passed", "rehearsed")
    assert rehearsed["rehearsal"]["kv_tokens"]
    assert rehearsed["rehearsal"]["kernels"]
    assert all("tp2-graphs" in name for name, e in run.outcomes.items() if e == "not_checked")
    passed = [each for each in results.values() if each["outcome"] == "passed"]
    stepped = [each for each in passed if each["case"]["driver"] == "stepped"]
    assert {(e["case"]["model"], e["case"]["cuda_graphs"], e["evidence"]) for e in stepped} == {
        ("tiny", False, "emulated"),
        *((model, True, "computed") for model in ("dense", "moe", "mla", "hybrid")),
    }
    fixed = {name for name, bug in run.record["known_bugs"].items() if bug["status"] == "fixed"}
    assert fixed >= {"vllm_42655", "vllm_42489", "vllm_37159", "vllm_idle_stream_hang"}
    assert "the symptom and not the upstream cause" in run.output
    assert re.search(r"SIGFPE to VLLM::Worker_TP1 \(process \d+\): after [\d.]+ s", run.output)
    assert run.record["leaks"] == []


def test_with_no_ptx_the_engine_runs_on_the_cpu_platform(run_suite):
    chosen = "come_and_go and (mixed or hybrid)"
    run = run_suite(NEWEST, "-k", chosen, "--guard-emulate=0", suite="engine_tests")
    assert "no simulated GPU can compute an engine: --guard-emulate is 0" in run.output
    assert "GPU: none; the engine ran on the CPU platform" in run.output
    evidence = {each["case"]["model"]: each["evidence"] for each in run.results.values()}
    assert (run.status, evidence) == (0, {"tiny": "cpu-engine", "hybrid": None})


def test_with_no_source_of_vllm_it_does_so_too(run_suite, tmp_path):
    offline = {"UV_OFFLINE": "1", "VLLM_GUARD_CACHE": str(tmp_path / "empty")}
    run = run_suite(NEWEST, "--collect-only", "-k", "49377", suite="engine_tests", env=offline)
    assert "vllm-guard: CPU platform (no GPU)" in run.output
    assert "UV_OFFLINE turns downloads off" in run.output


def test_vllm_0_17_1_has_its_bugs_stepped_and_through_the_public_api(run_suite):
    bugs = [
        "vllm_42655",
        "vllm_42489",
        "vllm_37159",
        "vllm_wrong_tokens_after_update",
        "vllm_idle_stream_hang",
    ]
    run = run_suite(MIDDLE, "-k", " or ".join(bugs), suite="engine_tests")
    assert list(run.outcomes.values()) == ["failed"] * 10
    for name, result in run.results.items():
        assert name.startswith(f"test_{result['known_bug']}")
        if "42655" in name:
            assert re.match(r"engine died: KeyError.*_update_states", result["finding"]["summary"])
        if "hang" in name:
            assert result["finding"]["summary"].startswith("progress: the engine is silent")
    assert "step 1: runs 'talk' at 0-7" in run.output


@pytest.mark.parametrize(
    ("old", "new", "outcome", "summary"),
    [
        ("del session.block_hashes[", "session.block_hashes[", "failed", "block hashes: "),
        ("self.kv_cache_manager.free(request)", "pass", "failed", "leak: "),
        # So gross that it could as well be a fault of ours.
        ("num_computed_tokens += num_scheduled_token\n", "priority\n", "error", "smoke check"),
    ],
)
def test_a_fault_planted_in_the_scheduler_is_caught(
    run_suite, altered_vllm, old, new, outcome, summary
):
    variables = altered_vllm(SCHEDULER, old, new)
    run = run_suite(NEWEST, "-k", "49377 and not async_llm", suite="engine_tests", env=variables)
    (result,) = run.results.values()
    assert result["outcome"] == outcome
    assert summary in result["finding"]["summary"]


def test_what_a_simulated_kernel_meets_decides_a_scenario(run_pytest, write):
    write("""
        import pytest
        from pytest_vllm_guard.simulator.cuda import execution
        @pytest.mark.parametrize("ending", ["unknown", "fault"])
        def test_it(engine, ending):
            execution.stop(ending, "a planted kernel", "this")
            engine.add("a", 3)
    """)
    unknown, fault = run_pytest("--guard-gpu=sim", python=python_of(NEWEST)).results.values()
    assert unknown["reason"] == "the PTX executor does not know this, in a planted kernel"
    assert fault["finding"]["summary"] == "kernel: a planted kernel: this"


def test_a_scenario_claims_only_what_it_compared(run_pytest, write):
    write("""
        import pytest
        def test_too_long(engine): engine.add("a", 500)
        def test_two_answers(engine): engine.add("a", 5, n=2, temperature=1.0)
        @pytest.mark.guard_engine(model="deployment")
        def test_left_out(engine): pass
    """)
    run = run_pytest("--guard-gpu=sim", "-k", "not left_out", python=python_of(NEWEST))
    too_long, two_answers = run.results.values()
    assert (too_long["evidence"], "tokens" in too_long["checks"]) == ("rehearsed", False)
    assert (two_answers["outcome"], "tokens" in two_answers["checks"]) == ("passed", True)


def test_installing_us_gives_vllm_no_plugin():
    points = importlib.metadata.distribution("pytest-vllm-guard").entry_points
    assert points.groups == {"console_scripts", "pytest11"}


def test_without_vllm_one_line_says_so(run_suite):
    run = run_suite(FLASHINFER_ALONE, suite="engine_tests")
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert "vllm is not installed" in run.output


@pytest.mark.parametrize(
    ("marker", "options", "text"),
    [
        ("budget=3", [], "'budget' is no setting"),
        ("speculation='medusa'", [], "speculation is 'medusa'; use one of"),
        ("drafts=0", [], "use a whole number above 0"),
        ("adapters=True", [], "need a miniature"),
        ("model='llama'", [], "model is 'llama'; use one of"),
        ("model='moe', speculation='mixed'", [], "a miniature has no draft model"),
        ("model='deployment'", [], "needs --guard-deployment"),
        ("setups=[3]", [], "give it EngineSetup objects"),
        ("16", [], "name each setting"),
        ("", ["--guard-serve=vllm serve"], "give what follows `vllm serve`"),
        ("", ["--guard-serve=m 'x"], "quote it as for a shell"),
        ("", ["--guard-examples=none"], "no whole number"),
        ("", ["--guard-stall=0"], "seconds above 0"),
    ],
)
def test_a_mistake_gets_one_clear_line(run_pytest, write, marker, options, text):
    write(f"import pytest\n@pytest.mark.guard_engine({marker})\ndef test_it(engine): pass")
    run = run_pytest(*options)
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert text in run.output
    assert "Traceback" not in run.output


def test_others_fixtures_of_the_same_names_are_left_alone(run_pytest, write):
    write("import pytest\n@pytest.fixture\ndef engine(): return 1", "their_plugin.py")
    write("""
        import sys, pytest
        @pytest.fixture
        def server(): return 2
        def test_it(engine, server): assert (engine, server, sys.orig_argv[1]) == (1, 2, "-m")
    """)
    assert run_pytest("-p", "their_plugin").outcomes == {"test_it": "passed"}


def test_the_manuals_examples_run(run_pytest, write):
    page = (CHECKOUT / "docs/writing-tests.md").read_text()
    kernel, _, engine = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    write(engine, "test_engine.py")
    write(kernel, "test_kernel.py")
    run = run_pytest("--guard-gpu=sim", python=python_of(NEWEST))
    assert list(run.outcomes.values()) == ["passed"] * 5
