"""Known bugs as data, and how their matches are reported."""

import re

import pytest

from ci.maintain.running import CHECKOUT, suite_of
from pytest_vllm_guard import known_bugs
from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.engine.setups import EngineSetup
from pytest_vllm_guard.hardware.gpus import CPU_PLATFORM
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.kernels.attention.case import AttentionCase
from pytest_vllm_guard.kernels.registry import facts_of, families
from pytest_vllm_guard.triage.families import FAMILIES

CASCADE = facts_of(AttentionCase("vllm", "native", (64,) * 8, (320,) * 8, shared_prefix=256))
SCENARIO_FACTS = dict.fromkeys(
    re.findall(r'"(\w+)":', (CHECKOUT / "pytest_vllm_guard/engine/scenario.py").read_text())
)
SIGFPE = Finding("crash", "Crashed with SIGFPE", "flashinfer/prefill.py in paged_run")


@pytest.mark.parametrize("bug", known_bugs.catalogue().values(), ids=lambda bug: bug.id)
def test_each_bug_is_well_formed_and_has_a_test(bug):
    for symptom in bug.symptoms:
        assert symptom["kind"] in ("crash", "hang", "check", "exception")
        assert not re.search(symptom["pattern"], "")
    assert suite_of(bug).startswith("kernel_tests" if bug.kernel_family else "engine_tests")
    assert bug.kernel_family in (None, *(family.name for family in families()))
    known_facts = {"attention": CASCADE, None: {**EngineSetup().facts(), **SCENARIO_FACTS}}
    assert bug.scenario.keys() <= known_facts[bug.kernel_family].keys()
    assert not bug.log or bug.log["family"] in FAMILIES


@pytest.mark.parametrize(
    ("facts", "gpu_class", "finding", "matches"),
    [
        (CASCADE, "b200", SIGFPE, True),
        ({**CASCADE, "requests": 7}, "b200", SIGFPE, False),
        (CASCADE, "h100", SIGFPE, False),
        (CASCADE, "b200", Finding("crash", "Crashed with SIGSEGV", SIGFPE.where), False),
        (CASCADE, "b200", Finding("harness", SIGFPE.summary, SIGFPE.where), False),
    ],
)
def test_a_match_needs_scenario_hardware_and_symptom(facts, gpu_class, finding, matches):
    found = known_bugs.identify(facts, PROFILES[gpu_class].simulated(), finding, {})
    assert found == (known_bugs.catalogue()["vllm_27194"] if matches else None)


@pytest.mark.parametrize(
    ("release", "expected", "found"),
    [
        ("0.35.0", None, "vllm_update_structured_output"),
        ("0.17.1", None, "vllm_wrong_tokens_after_update"),
        ("0.17.1", "vllm_update_structured_output", "vllm_update_structured_output"),
    ],
)
def test_of_two_matches_the_likelier_is_named(release, expected, found):
    facts = {**EngineSetup().facts(), "chunks": 2, "changed_options": ["max_tokens", "regex"]}
    finding = Finding("check", "tokens: token 1 of answer 2 to 'a' is 5; the reference has 6")
    assert (
        known_bugs.identify(facts, CPU_PLATFORM, finding, {"vllm": release}, expected).id == found
    )


def test_advice_depends_on_the_installed_release():
    bug = known_bugs.catalogue()["vllm_27194"]
    assert bug.advice({"vllm": "0.10.2"}) == "move to vllm 0.11.0 or later"
    assert "has come back" in bug.advice({"vllm": "0.36.0.dev4+g12ab"})
