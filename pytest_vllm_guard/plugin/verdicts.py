"""Attaches evidence, a finding and any known bug to the reports of GPU tests."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from pytest_vllm_guard import known_bugs
from pytest_vllm_guard.core.errors import CheckFailed, HarnessError, NotChecked
from pytest_vllm_guard.core.findings import Evidence, Finding, FindingKind, origin_of, shorten_paths
from pytest_vllm_guard.core.installed import versions
from pytest_vllm_guard.hardware.gpus import CPU_PLATFORM, GpuTarget
from pytest_vllm_guard.isolation import pytest_internals
from pytest_vllm_guard.isolation.attachments import FINDING
from pytest_vllm_guard.plugin.causes import cause_in_log, lead_with_cause
from pytest_vllm_guard.plugin.engine_fixtures import (
    METRICS,
    SCENARIO,
    SERVER,
    SETUP,
    compares_tokens,
)
from pytest_vllm_guard.plugin.fixtures import CASE, DEPLOYMENT, GPU, TARGET

_SUMMARY_LENGTH = 400


class Observer:
    """In the process that runs a GPU test: says why it ended as it did."""

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        if TARGET not in item.stash:
            return (yield)
        with _skipping_the_unchecked():
            if SCENARIO in item.stash:
                try:
                    yield
                except Exception:
                    item.stash[SCENARIO].raise_if_broken()  # the cause, likely, of the test's own
                    raise
                item.stash[SCENARIO].finish()
                return None
            if SETUP in item.stash:
                return (yield)
            from pytest_vllm_guard.kernels.checking import watching
            from pytest_vllm_guard.kernels.gpu import Gpu

            with watching(Gpu(item.stash[TARGET])):
                return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self) -> Generator[None]:
        __tracebackhide__ = True
        with _skipping_the_unchecked():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if TARGET in item.stash and report.failed and call.excinfo:
            FINDING.put(report, _finding(call.excinfo.value))
            if SERVER in item.stash:
                report.__dict__["guard_logged_cause"] = cause_in_log(item.stash[SERVER].log())
        if SCENARIO in item.stash:
            report.__dict__["guard_facts"] = item.stash[SCENARIO].facts()
        if METRICS in item.stash:
            report.__dict__["guard_metrics"] = item.stash[METRICS]
        if GPU in item.stash:
            report.__dict__["guard_emulated"] = set(item.stash[GPU].emulations) == {True}
        return report


@contextlib.contextmanager
def _skipping_the_unchecked() -> Iterator[None]:
    __tracebackhide__ = True
    try:
        yield
    except NotChecked as reason:
        raise pytest_internals.skip_at_the_test(str(reason)) from None


def _finding(error: BaseException) -> Finding:
    if isinstance(error, CheckFailed):
        return Finding.of_check(error)
    kind: FindingKind = "harness" if isinstance(error, HarnessError) else "exception"
    name = "Harness error" if kind == "harness" else type(error).__name__
    summary = " ".join(shorten_paths(f"{name}: {error}").partition("\n\nTraceback")[0].split())[
        :_SUMMARY_LENGTH
    ]
    return Finding(kind, summary, "" if kind == "harness" else origin_of(error))


def _evidence(item: pytest.Item, report: pytest.TestReport) -> Evidence:
    target = item.stash[TARGET]
    if target == CPU_PLATFORM and compares_tokens(item):
        return "cpu-engine"
    if getattr(report, "guard_emulated", False):
        return "emulated"
    return "host-only" if target.simulated else "hardware"


class Judge:
    """In the supervisor: completes each report before any other plugin sees it."""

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
            if report.when == "call" or not report.passed:
                report.__dict__["guard"] = self._judge(item, item.stash[TARGET], report)
            if report.when == "teardown":  # JUnit takes a test's properties from this one
                report.user_properties = [*report.user_properties, *self._properties.items()]
        return (yield)

    def _judge(
        self, item: pytest.Item, target: GpuTarget, report: pytest.TestReport
    ) -> dict[str, Any]:
        finding = FINDING.get(report)
        skipped = report.skipped and not hasattr(report, "wasxfail")
        checked = (
            report.when == "call" and not skipped and not (finding and finding.kind == "harness")
        )
        evidence = _evidence(item, report) if checked else None
        case = item.stash.get(CASE, None)
        subject = case or item.stash.get(SETUP, None)
        facts = getattr(report, "guard_facts", None) or (subject.facts() if subject else None)
        mark = item.get_closest_marker("known_bug")
        marked = mark.args[0] if mark else None
        verdict = {
            "gpu": vars(target),
            "stack": versions(),
            "evidence": evidence,
            "case": facts,
            "size": case.size if case else (facts or {}).get("requests", 0),
            "known_bug": None,
            "fixed_bug": None,
            "family": None,
            "of_deployment": DEPLOYMENT in item.stash,
        }
        if DEPLOYMENT in item.stash and target.gpu_class not in self._described:
            self._described.add(target.gpu_class)  # under xdist, only a worker has resolved it
            verdict["deployment"] = dataclasses.asdict(item.stash[DEPLOYMENT])
        self._properties.setdefault("guard_evidence", evidence or "not checked")
        self._properties["guard_gpu"] = str(target)
        if report.failed:
            report.sections.append(("vllm-guard", f"{target}: {evidence or 'not checked'}"))
            if finding and (family := lead_with_cause(report, finding, versions().get("vllm"))):
                verdict["family"] = self._properties["guard_cause"] = family
        if (
            facts
            and finding
            and (bug := known_bugs.identify(facts, target, finding, versions(), marked))
        ):
            verdict["known_bug"] = self._properties["guard_known_bug"] = bug.id
            self._apply(bug, finding, report)
        elif facts and report.passed and marked:
            bug = known_bugs.catalogue()[marked]
            is_hidden = bug.in_kernel and evidence == "host-only"
            verdict["fixed_bug"] = bug.id if bug.can_show(facts, target) and not is_hidden else None
        return verdict

    def _apply(self, bug: known_bugs.KnownBug, finding: Finding, report: pytest.TestReport) -> None:
        note = f"known bug {bug.id}: {bug.advice(versions())}"
        report.sections.append(("known bug", "\n".join([note, bug.title, *bug.links])))
        if bug.fixed_in is None and not self._known_bugs_fail:
            report.outcome = "skipped"
            report.wasxfail = f"{note}. {finding}"
