"""`explore` on real releases."""

from ci.maintain.suite_runs import python_of
from tests.support.helpers import MIDDLE, NEWEST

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


def test_a_find_becomes_a_test_and_a_script(vllm_guard, run_pytest, tmp_path):
    run = vllm_guard(*EXPLORE, "-k", "ownids", "--minutes=1", "--out=out", stack=MIDDLE)
    assert run.status == 1
    folder = tmp_path / "out/run-1"
    test = folder / "test_vllm_update_max_tokens.py"
    assert str(test) in run.output
    (result,) = run_pytest("--guard-gpu=sim", test, python=python_of(MIDDLE)).results.values()
    assert result["known_bug"] == "vllm_update_max_tokens"
    words = [
        "simulate",
        "--gpu=h100",
        "--",
        python_of(MIDDLE),
        folder / "vllm_update_max_tokens.py",
    ]
    assert "BUG: " in vllm_guard(*words, stack=MIDDLE).output


def test_a_deployment_that_vllm_refuses_is_not_explored(vllm_guard, tmp_path):
    run = vllm_guard(*EXPLORE, "--", "vllm", "serve", "m", "--no-such-flag", stack=NEWEST)
    assert (run.status, "Nothing was explored" in run.output) == (1, True)
    assert not (tmp_path / "vllm-guard-explore").exists()
