"""`explore` on real releases."""

from ci.maintain.suite_runs import python_of
from pytest_vllm_guard.core.cache import cache_root
from tests.support.helpers import NEWEST

EXPLORE = ("explore", "--guard-gpu=sim", "--gpu=h100", "--tx=popen")


def test_a_seed_decides_every_step_and_token(run_pytest, write):
    write("""
        import pytest
        @pytest.mark.guard_engine(speculation="mixed", prefix_caching=True, kv_blocks=10)
        def test_it(search_scenarios): search_scenarios()
    """)

    def searched(seed):
        options = ("--guard-gpu=sim", "--guard-examples=30", f"--guard-seed={seed}")
        (result,) = run_pytest(*options, python=python_of(NEWEST)).results.values()
        found = result["properties"]["guard_search"]
        return found["digest"], found["reached"]

    first = searched(1)
    assert first[1]["late work"]
    assert searched(1) == first
    assert searched(2)[0] != first[0]


def test_a_script_for_plain_vllm_fails_only_if_its_scenario_did(
    vllm_guard, run_pytest, write, tmp_path
):
    write("""
        import pytest
        pytestmark = pytest.mark.guard_engine(scheduling="sync", prefix_caching=True, kv_blocks=10)
        def test_bad(engine):
            engine.update("talk", 3, max_tokens=2)
            engine.wait()
            engine.update("talk", 3, max_tokens=2, regex="(t1[0-9]*)+")
        def test_good(engine):
            engine.add("a", 20, max_tokens=9)
            engine.update("talk", 3, max_tokens=2)
            engine.step(4)
            engine.abort("a")
            engine.follow("b", "talk", 2)
            engine.preempt()
    """)
    python = python_of(NEWEST)
    run = run_pytest("--guard-gpu=sim", f"--guard-scripts={tmp_path / 'out'}", python=python)
    source = cache_root() / "sources" / f"vllm-{run.record['stack']['vllm']}"
    words = ["simulate", "--gpu=h100", f"--source={source}", "--", python]
    assert "BUG: request 0 got" in vllm_guard(*words, "out/test_bad.py", 2, stack=NEWEST).output
    assert "BUG: " not in vllm_guard(*words, "out/test_good.py", 2, stack=NEWEST).output


def test_a_deployment_that_vllm_refuses_is_not_explored(vllm_guard, tmp_path):
    run = vllm_guard(*EXPLORE, "--", "vllm", "serve", "m", "--no-such-flag", stack=NEWEST)
    assert (run.status, "Nothing was explored" in run.output) == (1, True)
    assert not (tmp_path / "vllm-guard-explore").exists()


def test_adapters_that_share_a_cached_prefix_are_caught(run_pytest, write, altered_vllm):
    write("""
        import pytest
        @pytest.mark.guard_engine(model="dense", adapters=True, prefix_caching=True)
        def test_it(engine):
            engine.add("a", 2, shared=64, adapter=1)
            engine.wait()
            engine.add("b", 2, shared=64, adapter=2)
    """)
    key = 'return [("lora", lora_request.lora_name, lora_request.lora_path)]'
    planted = altered_vllm("v1/core/kv_cache_utils.py", key, "return []")
    for variables, outcome in (({}, "passed"), (planted, "failed")):
        run = run_pytest("test_it.py", "--guard-gpu=sim", python=python_of(NEWEST), env=variables)
        assert [*run.outcomes.values()] == [outcome]


def test_a_search_on_two_ranks_goes_on_past_a_known_bug(run_pytest, write):
    write("""
        import pytest
        from pytest_vllm_guard.datatypes.engines import Action
        from pytest_vllm_guard.engine.search.trials import Trials
        @pytest.mark.guard_engine(tensor_parallel=2)
        def test_it(engine):
            plain = Action("update", ("talk", 3), {"max_tokens": 2})
            changed = Action("update", ("talk", 3), {"max_tokens": 2, "logprobs": 1})
            trials = Trials(engine)
            assert trials.play([[plain, changed]])[0].known_bug == "vllm_57790"
            assert [each.cause for each in trials.play([[plain], [plain]])] == ["", ""]
    """)
    (result,) = run_pytest("--guard-gpu=sim", python=python_of(NEWEST)).results.values()
    assert (result["outcome"], result["evidence"]) == ("passed", "emulated")
