"""Gives the report of each GPU test its verdict: evidence, checks, cause and any known bug."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any

import pytest

from pytest_vllm_guard import known_bugs
from pytest_vllm_guard.core.evidence import (
    CONTRACT,
    Check,
    Evidence,
    Outputs,
    evidence_for,
    evidence_of_a_miniature,
)
from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.core.installed import versions
from pytest_vllm_guard.engine.judgements import Deployment
from pytest_vllm_guard.engine.manifest import Miniature, Rehearsal
from pytest_vllm_guard.engine.start import settlement
from pytest_vllm_guard.hardware.gpus import CPU_PLATFORM, GpuTarget
from pytest_vllm_guard.isolation.attachments import FINDING, Attachment
from pytest_vllm_guard.kernels.registry import facts_of
from pytest_vllm_guard.known_bugs.bug import REHEARSAL
from pytest_vllm_guard.plugin import foreign_tests
from pytest_vllm_guard.plugin.causes import lead_with_cause
from pytest_vllm_guard.plugin.engine_fixtures import ASKED, SETUP, compares_tokens
from pytest_vllm_guard.plugin.fixtures import CASE, DEPLOYMENT, TARGET
from pytest_vllm_guard.plugin.observer import OBSERVATION, Observation
from pytest_vllm_guard.plugin.rehearse_fixture import rehearses


@dataclass
class CaseVerdict:
    """What the run record needs to know of a GPU test, beyond its outcome."""

    gpu: GpuTarget
    asked: GpuTarget
    """The test is for this GPU. An engine may have run on another, or on none."""
    stack: dict[str, str]
    """Under xdist this is the worker's stack, and the worker may be on another machine."""
    evidence: str | None
    checks: list[Check]
    case: dict[str, Any] | None
    size: int
    of_deployment: bool
    failure_family: str | None = None
    known_bug: str | None = None
    fixed_bug: str | None = None
    deployment: Deployment | None = None
    """Only the first verdict of each GPU class carries it, and that of its rehearsal."""
    rehearsal: Rehearsal | None = None
    miniature: Miniature | None = None
    """These two are of a command line of the test's own."""


VERDICT = Attachment("guard_verdict", CaseVerdict)

_MOST_FURTHER_SYMPTOMS = 3


def _evidence(item: pytest.Item, seen: Observation) -> Evidence:
    target = item.stash[TARGET]
    outputs: Outputs
    if seen.miniature and (seen.miniature.has_passed or seen.miniature.run.failure):
        return evidence_of_a_miniature(target.place)
    if SETUP in item.stash and seen.facts and not (seen.finding or "tokens" in seen.checks):
        return evidence_for(target.place, "not compared")  # no request got a token
    if SETUP in item.stash and item.stash[SETUP].is_miniature:
        return evidence_of_a_miniature(target.place)
    if seen.is_emulated and seen.is_by_contract:
        return CONTRACT
    if rehearses(item):
        outputs = "not compared" if seen.rehearsal else "not computed"
    elif SETUP in item.stash:
        outputs = "compared" if compares_tokens(item) else "not compared"
    else:
        outputs = "compared" if seen.is_emulated or not target.simulated else "not computed"
    return evidence_for(target.place, outputs)


def _facts(item: pytest.Item, seen: Observation) -> dict[str, Any] | None:
    if CASE in item.stash:
        return facts_of(item.stash[CASE])
    if rehearses(item):
        return seen.facts or {"driver": REHEARSAL}
    return seen.facts or (item.stash[SETUP].facts() if SETUP in item.stash else None)


def _explain(
    facts: dict[str, Any],
    target: GpuTarget,
    finding: Finding,
    raised: Finding | None,
    expected: str | None,
) -> tuple[known_bugs.KnownBug | None, Finding]:
    """Returns the known bug, and a finding that is short but shows what no known bug explains."""
    bug = known_bugs.identify(facts, target, finding, versions(), expected)
    if bug and raised and raised != finding:  # a descendant crashed, and the test failed too
        finding = finding.adding(raised.parts)
        bug = known_bugs.identify(facts, target, finding, versions(), expected)
    short = finding.abridged()
    shown = {symptom.cause for symptom in short.parts}
    new = known_bugs.unexplained(facts, target, finding, versions(), expected)
    further = {symptom.cause: symptom for symptom in new if symptom.cause not in shown}
    return bug, short.adding(list(further.values())[:_MOST_FURTHER_SYMPTOMS])


class Judge:
    """Runs in the supervisor, and completes each report before any other plugin sees it."""

    def __init__(self, config: pytest.Config) -> None:
        self._known_bugs_fail = config.getoption("guard_known") == "fail"
        self._item: pytest.Item | None = None
        self._properties: dict[str, str] = {}
        self._described: set[str] = set()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._item, self._properties = item, {}
        try:
            return (yield)
        finally:
            self._item = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None]:
        item = self._item
        if item is not None and TARGET in item.stash:
            if report.failed and foreign_tests.is_foreign(item):
                foreign_tests.excuse_if_cut_short(report)
            if report.when == "call" or not report.passed:
                VERDICT.put(report, self._judge(item, report))
            if report.when == "teardown":  # JUnit takes a test's properties from this one
                report.user_properties = [*report.user_properties, *self._properties.items()]
        return (yield)

    def _judge(self, item: pytest.Item, report: pytest.TestReport) -> CaseVerdict:
        target, finding = item.stash[TARGET], FINDING.get(report)
        seen = OBSERVATION.get(report) or Observation()  # a crash leaves none
        skipped = report.skipped and not hasattr(report, "wasxfail")
        is_our_error = finding is not None and finding.kind == "harness"
        is_checked = report.when == "call" and not skipped and not is_our_error
        evidence = _evidence(item, seen) if is_checked else None
        facts, asked = _facts(item, seen), item.stash.get(ASKED, target)
        if facts and target not in (asked, CPU_PLATFORM):
            facts = facts | {"in_place_of": asked.name}
        verdict = CaseVerdict(
            gpu=target,
            asked=asked,
            stack=versions(),
            evidence=evidence.name if evidence else None,
            checks=seen.checks if evidence else [],
            case=facts,
            size=item.stash[CASE].size if CASE in item.stash else (facts or {}).get("requests", 0),
            of_deployment=DEPLOYMENT in item.stash,
        )
        if DEPLOYMENT in item.stash and asked.gpu_class not in self._described:
            self._described.add(asked.gpu_class)  # under xdist, only a worker has resolved it
            verdict.deployment = item.stash[DEPLOYMENT]
        if (seen.rehearsal or seen.miniature) and DEPLOYMENT in item.stash:
            found = replace(item.stash[DEPLOYMENT], miniature=seen.miniature)
            verdict.deployment = (
                settlement.settle(found, seen.rehearsal) if seen.rehearsal else found
            )
        else:
            verdict.rehearsal, verdict.miniature = seen.rehearsal, seen.miniature
        if report.failed:
            report.sections.append(("vllm-guard", f"{target}: {verdict.evidence or 'not checked'}"))

        mark = item.get_closest_marker("known_bug")
        expected = mark.args[0] if mark else None
        if finding:
            bug = None
            if facts and is_checked:  # no known bug shows in a test's set-up or teardown
                bug, finding = _explain(facts, target, finding, seen.finding, expected)
                FINDING.put(report, finding)
            if report.failed:
                release, logged = versions().get("vllm"), seen.logged_cause
                verdict.failure_family = lead_with_cause(
                    report, finding.abridged(), logged, release
                )
            if bug:
                verdict.known_bug = bug.id
                self._apply(bug, finding, report)
        elif facts and evidence and report.passed and expected:
            bug = known_bugs.catalogue()[expected]
            if bug.is_shown_fixed(facts, target, evidence, versions()):
                verdict.fixed_bug = bug.id
        self._note_properties(verdict)
        return verdict

    def _note_properties(self, verdict: CaseVerdict) -> None:
        self._properties.setdefault("guard_evidence", verdict.evidence or "not checked")
        given = {
            "guard_gpu": str(verdict.gpu),
            "guard_checks": " ".join(verdict.checks),
            "guard_cause": verdict.failure_family,
            "guard_known_bug": verdict.known_bug,
        }
        self._properties.update({name: value for name, value in given.items() if value})

    def _apply(self, bug: known_bugs.KnownBug, finding: Finding, report: pytest.TestReport) -> None:
        note = f"known bug {bug.id}: {bug.advice(versions())}"
        report.sections.append(("known bug", "\n".join([note, bug.title, *bug.links])))
        if bug.fixed_in is None and not self._known_bugs_fail:
            report.outcome = "skipped"
            report.wasxfail = f"{note}. {finding}"
