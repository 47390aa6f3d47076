"""A known bug explains its own real failures, and nothing else."""

import json
import platform
import re
import runpy
import signal
from dataclasses import replace

import pytest

from ci.maintain.sightings import sightings_of
from ci.maintain.suite_runs import CHECKOUT, suite_of
from pytest_vllm_guard import known_bugs
from pytest_vllm_guard.core.evidence import KINDS
from pytest_vllm_guard.core.findings import Finding, message_of
from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.hardware.gpus import CPU_PLATFORM
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.isolation.deaths import explain_signal
from pytest_vllm_guard.isolation.records import Delivery
from pytest_vllm_guard.kernels.registry import families
from pytest_vllm_guard.known_bugs.bug import FACT_IN_A_PATTERN, REHEARSAL, RELEASES, is_rehearsal
from pytest_vllm_guard.triage.families import FAMILIES

BUGS = known_bugs.catalogue()
FUTURE = "99.0.0"
every_bug = pytest.mark.parametrize("bug", BUGS.values(), ids=BUGS)

SCHEDULER = "vllm/v1/core/sched/scheduler.py"
PREFILL = "flashinfer/prefill.py in paged_run"


def failed(check, code, **values):
    return Finding.of_check(CheckFailed(check, "any words", code, **values))


OTHER_FAULTS = [
    failed("output", "not_finite"),
    failed("output", "off", off_by="0.9000"),
    failed("log-sum-exp", "off", off_by="inf"),
    failed("plan audit", "tile_count"),
    failed("launch audit", "kv_heads", launched=3, planned=8),
    failed("launch audit", "refused", call="a block of 2048x1x1 threads"),
    failed("kernel", "fault", kernel="PrefillWithKVCacheKernel", fault="out-of-bounds access"),
    failed("kernel", "race", kernel="BatchPrefillWithPagedKVCacheKernel", fault="a race"),
    failed("engine died", "error", error=f"KeyError: 'talk' (at {SCHEDULER} in schedule)"),
    failed("engine died", "error", error=f"AssertionError: assert x (at {SCHEDULER} in schedule)"),
    failed("engine died", "error", error="AssertionError (at vllm/async_scheduler.py in _update)"),
    failed("progress", "no_token"),
    failed("tokens", "wrong", request="other", answer=2, position=1),
    failed("logprobs", "missing", request="talk", answer=1, position=1),
    failed("counters", "negative", counter="num_output_placeholders", request="other"),
    failed("placeholder", "embedded", token=999),
    failed("leak", "blocks"),
    Finding("exception", "AssertionError: assert q.dim() == 3", PREFILL),
    Finding("exception", "KeyError: 'batch_prefill_tmp_v'", PREFILL),
    Finding.of("crash", explain_signal(1, Delivery(signal.SIGSEGV), False), PREFILL),
    Finding("hang", "Timeout: no result after 60 s", PREFILL, code="timeout.result"),
]


def gpu_of(seen):
    return PROFILES[seen.gpu].simulated() if seen.gpu in PROFILES else CPU_PLATFORM


def identify(bug, seen, finding=None, *, release=None, facts=None, gpu=None, in_own_test=True):
    """The other package is as old as can be, so that all of its bugs compete."""
    versions = {"vllm": "0.17.1", "flashinfer-python": "0.3.1"}
    versions[bug.package] = release or seen.release
    arguments = (facts or seen.facts, gpu or gpu_of(seen), finding or seen.finding, versions)
    return known_bugs.identify(*arguments, bug.id if in_own_test else None)


def _matched_by(kind):
    """Only an exception's words are not ours."""
    return ["pattern"] if kind == "exception" else ["code", "clues", "values", "where"]


@every_bug
def test_each_bug_is_well_formed_and_has_a_test(bug):
    patterns = [str(each) for each in bug.symptoms + bug.consequences + bug.forerunners]
    named = {name for each in patterns for name in FACT_IN_A_PATTERN.findall(each)}
    facts = sightings_of(bug)[0].facts
    named.update(bug.conditions(facts), *(each.get("scenario", ()) for each in bug.symptoms))
    assert named <= facts.keys()
    assert bug.rehearsal is None or {"stage"} < bug.rehearsal.keys(), "say where it shows"
    for symptom in bug.symptoms:
        kind = symptom.get("kind", "check")
        assert symptom.keys() <= {"kind", "scenario", "is_vague", *_matched_by(kind)}
        assert kind in ("crash", "hang", "check", "exception")
        assert bug.fixed_in or not symptom.get("is_vague"), "a vague symptom must not be an xfail"
    assert bug.divides_by_zero == any("SIGFPE" in each for each in patterns)
    assert suite_of(bug).startswith("kernel_tests" if bug.kernel_family else "engine_tests")
    assert bug.kernel_family in (None, *(family.name for family in families()))
    assert not bug.log or bug.log["family"] in FAMILIES


@pytest.mark.parametrize("bug", [e for e in BUGS.values() if e.fixed_in], ids=lambda bug: bug.id)
def test_a_fix_reads_as_the_first_only_if_the_release_before_it_was_seen_to_fail(bug):
    releases = json.loads(RELEASES.read_text())[bug.package]
    seen, last, fixed = map(releases.index, (bug.seen_in, bug.last_failing, bug.fixed_in))
    assert seen <= last < fixed
    is_bisected = last + 1 == fixed and not bug.unproven
    assert (bug.last_failing not in bug.advice({})) == is_bisected
    page = (CHECKOUT / "docs/known-bugs.md").read_text()
    (line,) = (each for each in page.splitlines() if f"`{bug.id}`" in each)
    assert (f"{bug.last_failing} to {bug.fixed_in})" not in line) == is_bisected


@every_bug
def test_a_bug_explains_its_real_failures(bug):
    for seen in sightings_of(bug):
        assert identify(bug, seen) == bug
        assert identify(bug, seen, in_own_test=False)
        reworded = [replace(e, text="other words") if e.code else e for e in seen.finding.symptoms]
        assert identify(bug, seen, seen.finding.having(reworded)) == bug


def test_a_bug_may_still_be_described_by_a_pattern_of_the_whole_text():
    symptom = {"kind": "check", "pattern": r"tokens: token 1 of answer 1 to '${reused_names}' .*"}
    bug = replace(BUGS["vllm_42492"], symptoms=[symptom], consequences=["agreement: .*"])
    seen = sightings_of(bug)[0]
    assert bug.explained(seen.finding, seen.facts) == seen.finding.parts[:2]


@every_bug
def test_another_fault_in_its_scenario_is_new_whether_alone_or_beside_the_bug(bug):
    for seen in sightings_of(bug):
        for fault in OTHER_FAULTS:
            assert identify(bug, seen, fault) is None, fault
            assert identify(bug, seen, fault.adding(seen.finding.parts)) is None, fault
            if fault.cause not in [each.cause for each in seen.finding.parts]:
                assert identify(bug, seen, seen.finding.adding([fault])) is None, fault


@every_bug
def test_its_symptom_is_new_in_another_family_scenario_or_kind(bug):
    for seen in sightings_of(bug):
        for name in (
            "driver" if is_rehearsal(seen.facts) else "kernel_family",
            *bug.conditions(seen.facts),
        ):
            assert identify(bug, seen, facts=seen.facts | {name: []}) != bug, name
        assert identify(bug, seen, replace(seen.finding, kind="harness")) is None
        if bug.hardware:
            assert identify(bug, seen, gpu=PROFILES["t4"].simulated()) != bug


@every_bug
def test_rehearsals_and_other_cases_each_have_their_own_conditions(bug):
    for seen in sightings_of(bug):
        driver, lacking = (
            ("stepped", "scenario") if is_rehearsal(seen.facts) else (REHEARSAL, "rehearsal")
        )
        assert not replace(bug, **{lacking: None}).can_show(
            seen.facts | {"driver": driver}, gpu_of(seen)
        )


@pytest.mark.parametrize("bug", [name for name, bug in BUGS.items() if not bug.fixed_in])
def test_a_near_miss_of_a_bug_with_no_fix_is_no_xfail(bug):
    bug = BUGS[bug]
    for seen in sightings_of(bug):
        found = seen.finding
        without_clue = found.having([replace(each, clues=()) for each in found.symptoms])
        elsewhere = replace(
            found.rewritten(lambda text: re.sub(r" in \w+\)", " in other)", text)),
            where=re.sub(r" in \w+", " in other", found.where),
        )
        other_shape = found.rewritten(lambda text: re.sub(r"x\d+x", "x2x", text))
        other_kernel = found.having(
            [
                replace(each, values={**each.values, "kernel": "other"})
                if each.code == "kernel.race"
                else each
                for each in found.symptoms
            ]
        )
        near_misses = {without_clue, elsewhere, other_shape, other_kernel} - {seen.finding}
        assert near_misses
        assert [identify(bug, seen, each) for each in near_misses] == [None] * len(near_misses)


@every_bug
def test_a_bug_is_named_only_on_releases_that_can_have_it(bug):
    for seen in sightings_of(bug):
        if bug.fixed_in:
            assert identify(bug, seen, release=bug.fixed_in, in_own_test=False) != bug
        if bug.absent_in:
            assert identify(bug, seen, release=bug.absent_in) != bug


def test_a_fixed_bug_has_come_back_only_by_an_exact_symptom_in_its_own_test():
    bug = BUGS["vllm_update_max_tokens"]
    seen = sightings_of(bug)[0]
    vague = failed("tokens", "owed", request="talk")
    assert identify(bug, seen, release=FUTURE) == bug
    assert identify(bug, seen, vague) == bug
    assert identify(bug, seen, vague, release=FUTURE) is None


@pytest.mark.parametrize(("code", "off_by"), [("off", "1.5334"), ("zeros", "1.0000")])
def test_very_negative_logits_look_otherwise_in_fa3(code, off_by):
    """An H100 gave these failures."""
    bug, found = BUGS["flashinfer_4267"], failed("output", code, off_by=off_by)
    seen = sightings_of(bug)[0]
    in_fa3 = seen.facts | {"backend": "fa3"}
    assert identify(bug, seen, found, facts=in_fa3) == bug
    assert identify(bug, seen, found, facts=in_fa3, release=FUTURE) is None
    assert identify(bug, seen, found) is None


def test_a_consequence_is_explained_only_after_a_symptom():
    bug = BUGS["vllm_42492"]
    seen = sightings_of(bug)[0]
    wrong = failed("tokens", "wrong", request="a", answer=1, position=2)
    assert identify(bug, seen, seen.finding.adding([wrong])) == bug
    assert identify(bug, seen, wrong.adding(seen.finding.parts)) is None
    assert identify(bug, seen, wrong) is None


def test_a_bug_with_no_fix_does_not_excuse_one_that_has_a_fix():
    unfixed, fixed = BUGS["vllm_update_structured_output"], BUGS["vllm_57447"]
    seen = sightings_of(unfixed)[0]
    facts = seen.facts | {"changed_options": ["logprobs", "regex"]}
    both = seen.finding.adding([sightings_of(fixed)[0].finding])
    assert identify(unfixed, seen, both, facts=facts, release=fixed.seen_in) == fixed
    assert identify(unfixed, seen, both, facts=facts, release=fixed.fixed_in) is None


def is_shown_fixed(bug, evidence="emulated", release=FUTURE, simulated=True, **facts):
    seen = sightings_of(bug)[0]
    gpu = replace(gpu_of(seen), simulated=simulated)
    facts = seen.facts | {"driver": REHEARSAL if is_rehearsal(seen.facts) else "stepped", **facts}
    return bug.is_shown_fixed(facts, gpu, KINDS[evidence], {bug.package: release})


@every_bug
def test_fixed_is_said_only_on_evidence_that_could_have_shown_the_bug(bug, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    assert is_shown_fixed(bug)
    assert not is_shown_fixed(bug, release="0.1.0")
    assert is_shown_fixed(bug, "host-only") == (not bug.in_kernel)
    assert is_shown_fixed(bug, "hardware", simulated=False) == (not bug.id.endswith("_race"))
    assert is_shown_fixed(bug, driver="async_llm") == bool(bug.kernel_family)
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    sigfpes = ("vllm_27194", "flashinfer_1027", "flashinfer_fa3_ragged_hnd")
    assert is_shown_fixed(bug) == (bug.id not in sigfpes)


def test_advice_depends_on_the_installed_release():
    bug = BUGS["vllm_27194"]
    assert bug.advice({"vllm": "0.10.2"}) == "move to vllm 0.11.0 or later"
    assert "has come back" in bug.advice({"vllm": "0.36.0.dev4+g12ab"})


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("request 0 is off by 0.5000", "request 12 is off by 3.2e+04", True),
        ("KeyError: 'talk-957538f0'", "KeyError: 'talk-ab12cd34'", True),
        ("a block of 16x72x1 at 0x7f00", "a block of 32x128x1 at 0x7fa0", True),
        ("CUDA error 700", "CUDA error 719", False),
        ("exited with status 1", "exited with status 137", False),
        ("fa2 has no kernel for int32", "fa3 has no kernel for int32", False),
        ("is off by 0.5000", "is off by inf", False),
    ],
)
def test_a_cause_masks_only_the_numbers_that_vary(one, other, is_same):
    assert (Finding("check", one).cause == Finding("check", other).cause) == is_same


def test_an_assertion_with_no_message_is_quoted_whole(write):
    source = write("assert not 1 or (\n    2\n    and 0\n)\n", "library.py")
    with pytest.raises(AssertionError) as failure:
        runpy.run_path(str(source))
    assert message_of(failure.value) == "AssertionError: assert not 1 or (2 and 0)"


def test_no_two_faults_here_have_the_same_cause():
    assert len({fault.cause for fault in OTHER_FAULTS}) == len(OTHER_FAULTS)
