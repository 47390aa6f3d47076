"""The known races are named whichever order the warps take."""

import pytest

from ci.maintain.suite_runs import CHECKOUT, python_of

SEEDS = 20


@pytest.mark.parametrize(
    ("bug", "stack", "cases"),
    [
        ("flashinfer_merge_race", "vllm-0.10.2", "more_rows_to_merge_than_blocks"),
        ("vllm_top_p_race", "vllm-0.17.1", "six_tokens_that_a_grammar_allows"),
        ("vllm_resample_race", "vllm-0.26.0", "drafts_on_the_second_runner"),
    ],
)
def test_a_race_is_named_on_every_seed(run_pytest, write, bug, stack, cases):
    write(f"""
        import pytest
        from kernel_tests.test_known_bugs import {cases}
        from pytest_vllm_guard.datatypes.errors import CheckFailed

        @pytest.mark.known_bug("{bug}")
        @pytest.mark.guard_cases(cases={cases})
        def test_it(case, check_kernel, gpu):
            for seed in range({SEEDS}):
                gpu.chance = gpu.chance._replace(seed=seed)
                with pytest.raises(CheckFailed) as raised:
                    check_kernel(case)
                assert [each.code for each in raised.value.symptoms] == ["kernel.race"], seed
    """)
    options = {"python": python_of(stack), "env": {"PYTHONPATH": CHECKOUT}}
    (result,) = run_pytest("--guard-gpu=sim", "-m", "b200", **options).results.values()
    assert result["outcome"] == "passed", result["finding"]
