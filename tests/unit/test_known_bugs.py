"""Known bugs as data, and how their matches are reported."""

import re
import subprocess
from xml.etree import ElementTree

import pytest

from ci.maintain.running import CHECKOUT
from pytest_vllm_guard import known_bugs
from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.engine.setups import EngineSetup
from pytest_vllm_guard.hardware.gpus import CPU_PLATFORM
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.kernels.attention.case import AttentionCase
from pytest_vllm_guard.triage.families import FAMILIES

CASCADE = AttentionCase("vllm", "native", (64,) * 8, (320,) * 8, shared_prefix=256).facts()
SCENARIO_FACTS = dict.fromkeys(
    re.findall(r'"(\w+)":', (CHECKOUT / "pytest_vllm_guard/engine/scenario.py").read_text())
)
SIGFPE = Finding("crash", "Crashed with SIGFPE", "flashinfer/prefill.py in paged_run")


@pytest.mark.parametrize("bug", known_bugs.catalogue().values(), ids=lambda bug: bug.id)
def test_each_bug_is_well_formed_and_has_a_test(bug):
    for symptom in bug.symptoms:
        assert symptom["kind"] in ("crash", "hang", "check", "exception")
        assert not re.search(symptom["pattern"], "")
    (suite,) = (
        path.parent.name
        for path in CHECKOUT.glob("*_tests/test_known_bugs.py")
        if f"def test_{bug.id}" in path.read_text()
    )
    facts = CASCADE if suite == "kernel_tests" else {**EngineSetup().facts(), **SCENARIO_FACTS}
    assert bug.scenario.keys() <= facts.keys()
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


def test_a_different_symptom_fails_and_one_cause_is_shown_once(run_pytest, write, tmp_path):
    write("""
        import pytest
        from pytest_vllm_guard.kernels.attention.case import AttentionCase
        CASES = [AttentionCase("single_decode", "cuda-core", (1,), (keys,), kv_heads=32)
                 for keys in (4096, 300, 1000)]
        @pytest.mark.known_bug("flashinfer_1027")
        @pytest.mark.guard_cases(cases=CASES)
        def test_it(case): raise RuntimeError(f"<b>no room</b> for {case.kv_lens[0]} keys")
    """)
    run = run_pytest("--guard-gpu=sim", "-m", "rtx3060", "--junitxml=junit.xml")
    assert list(run.outcomes.values()) == ["failed"] * 3
    assert run.record["known_bugs"] == {}
    assert run.output.count("def test_it(case)") == 1
    assert "3 cases: RuntimeError: <b>no room</b> for 300 keys" in run.output
    assert "3 failed" in run.output.splitlines()[-1]
    assert len(ElementTree.parse(tmp_path / "junit.xml").findall(".//failure")) == 3

    command = re.search(r"smallest: (.*)", run.output)[1]
    again = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert "for 300 keys" in again.stdout
    assert "1 failed" in again.stdout
