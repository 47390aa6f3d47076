"""For every known bug, other faults are planted in its own test, and must fail as new."""

import functools
from collections import defaultdict

import pytest

from ci.maintain.suite_runs import CHECKOUT, python_of, run_suite, suite_of
from pytest_vllm_guard.known_bugs import catalogue
from pytest_vllm_guard.upgrade.bisected import gpu_class_of
from pytest_vllm_guard.upgrade.installer import Release
from tests.support.helpers import FLASHINFER_ALONE, MIDDLE, NEWEST, OLD
from tests.support.planted_faults import faults_for


def place_of(bug):
    """A release that has the bug if the tests install one. On any other, it could "come back"."""
    stack = Release(bug.package, bug.seen_in).folder.name.replace("flashinfer-0.3.1", OLD)
    if stack == FLASHINFER_ALONE or bug.id == "vllm_42080":
        stack = MIDDLE  # it has these too
    is_at_hand = stack in (OLD, MIDDLE, "flashinfer-0.6.11")
    return stack if is_at_hand else NEWEST, suite_of(bug), gpu_class_of(bug)


@pytest.fixture(scope="module")
def results_at(tmp_path_factory):
    """One run serves all the bugs of a stack, a suite and a GPU class."""
    tests = defaultdict(list)
    for bug in catalogue().values():
        tests[place_of(bug)].append(f"test_{bug.id}")

    @functools.cache
    def run(stack, suite, gpu):
        chosen = f"({' or '.join(tests[stack, suite, gpu])}) and not async_llm"
        record = tmp_path_factory.mktemp("planted") / "record.json"
        options = ["-p", "tests.support.planted_faults", "-m", gpu, "-k", chosen]
        return run_suite(stack, record, suite, *options).results

    return run


@pytest.mark.parametrize(
    ("bug", "fault", "words"),
    [
        pytest.param(bug, fault.__name__, words, id=f"{bug.id}-{fault.__name__}")
        for bug in catalogue().values()
        for fault, words in faults_for(bug).items()
    ],
)
def test_another_fault_in_a_bugs_own_test_fails_as_new(results_at, bug, fault, words):
    results = results_at(*place_of(bug))
    own = [r for r in results if f"::test_{bug.id}" in r.id and r.id.endswith(f"-{fault}]")]
    assert own
    for result in own:
        assert (result.outcome, result.known_bug) == ("failed", None)
        assert words in result.finding.summary


def test_only_its_own_wrong_output_is_put_down_to_fa3s_ragged_bug(run_pytest, write):
    """With so few keys, the bug gives wrong numbers and no crash."""
    write("""
        import pytest
        from pytest_vllm_guard.datatypes.cases import AttentionCase
        from tests.support.planted_faults import a_wrong_head

        @pytest.mark.parametrize("is_planted", [False, True])
        @pytest.mark.guard_cases(
            cases=[AttentionCase("ragged_prefill", "fa3", keys, keys) for keys in ((4,), (2, 3))]
        )
        def test_it(case, check_attention, is_planted, request, monkeypatch):
            if is_planted:
                a_wrong_head(request, monkeypatch.setattr)
            check_attention(case)
    """)
    options = {"python": python_of(NEWEST), "env": {"PYTHONPATH": CHECKOUT}}
    results = run_pytest("--guard-gpu=sim", "-m", "h100", **options).results
    assert len(results) == 4
    for name, result in results.items():
        assert result["finding"]["summary"].startswith("output: ")
        assert result["known_bug"] == (None if "True" in name else "flashinfer_fa3_ragged_hnd")
