"""Builds the run record from pytest's reports, and shows it at the end."""

from __future__ import annotations

import functools
import time
from collections.abc import Generator
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import pytest

from pytest_vllm_guard import known_bugs
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.files import writable
from pytest_vllm_guard.core.findings import Leak
from pytest_vllm_guard.core.installed import versions
from pytest_vllm_guard.isolation.attachments import FINDING, LEAKS
from pytest_vllm_guard.plugin.observing import OBSERVATION
from pytest_vllm_guard.plugin.rerun import rerun_command
from pytest_vllm_guard.plugin.verdicts import VERDICT, CaseVerdict
from pytest_vllm_guard.report.files import ReportFiles
from pytest_vllm_guard.report.record import BugStatus, Outcome, Result, RunRecord
from pytest_vllm_guard.report.summary import group_by_cause, summarise
from pytest_vllm_guard.report.verdict import judge_run

# A killed run leaves its last checkpoint. A large run writes them less often, to bound the cost.
_CHECKPOINT_SECONDS = 2.0
_CHECKPOINT_SHARE = 0.02


def _path_of(config: pytest.Config, option: str) -> Path | None:
    path = config.getoption(option)
    return config.invocation_params.dir / path if path else None


def record_to_resume(config: pytest.Config) -> RunRecord | None:
    path = _path_of(config, "guard_json")
    if path is None:
        raise SetupError("--guard-resume needs the record's path; add --guard-json=PATH")
    earlier = RunRecord.read(path) if path.exists() else None
    if earlier and (earlier.stack, earlier.tier) != (versions(), config.getoption("guard_tier")):
        raise SetupError(f"--guard-resume: {path} is of another stack or tier; choose another path")
    return earlier


class Recorder:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        path = _path_of(config, "guard_json")
        self._path = writable(path) if path else None
        self._files = ReportFiles(
            _path_of(config, "guard_html"), _path_of(config, "guard_markdown")
        )
        self._earlier = record_to_resume(config) if config.getoption("guard_resume") else None
        self._results = {each.id: each for each in self._earlier.results} if self._earlier else {}
        self._resumed = len(self._results)
        self._fixed_bugs = set(self._earlier.known_bugs) if self._earlier else set()
        self._earlier_leaks = self._earlier.leaks if self._earlier else []
        self._leaks: list[Leak] = []
        self._started = datetime.now(timezone.utc)
        self._next_checkpoint = 0.0
        self._is_finished = False
        self._records_all = bool(self._path or self._files or config.getoption("guard_min_checked"))

    @functools.cached_property
    def _record(self) -> RunRecord:
        record = self._earlier or RunRecord.begin(
            self._config.invocation_params.args, self._config.getoption("guard_tier"), self._started
        )
        record.complete, record.exit_status = False, None
        record.min_checked = self._config.getoption("guard_min_checked")
        return record

    def pytest_sessionstart(self) -> None:
        self._checkpoint()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._count(len(session.items))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._count(len(ids))

    def _count(self, selected: int) -> None:
        if self._records_all:
            self._record.selected = self._resumed + selected

    def pytest_runtest_logstart(self) -> None:
        self._checkpoint()

    def _checkpoint(self) -> None:
        if self._path and (started := time.monotonic()) >= self._next_checkpoint:
            self._gather().write(self._path)
            cost = time.monotonic() - started
            self._next_checkpoint = started + max(_CHECKPOINT_SECONDS, cost / _CHECKPOINT_SHARE)

    def _gather(self) -> RunRecord:
        """Updates the record, leaving out any test that has been set up and has no outcome yet."""
        record = self._record
        record.results = [
            r for r in self._results.values() if r.is_checked or r.finding or r.reason is not None
        ]
        record.known_bugs = self._bug_statuses(record.results)
        record.leaks = self._earlier_leaks + self._leaks
        return record

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._leaks += LEAKS.get(report) or []
        verdict = VERDICT.get(report)
        result = self._results.get(report.nodeid)
        if not (verdict or result or self._records_all):
            return
        if result is None:
            result = self._results[report.nodeid] = Result(report.nodeid, "not_checked")
        result.seconds = round(result.seconds + report.duration, 4)
        result.properties.update(report.user_properties)
        if (seen := OBSERVATION.get(report)) and seen.metrics:
            self._record.metrics = sorted({*self._record.metrics, *seen.metrics})
        decides = report.when == "call" or not report.passed
        if decides and result.outcome not in ("failed", "error") and str(report.outcome) != "rerun":
            self._decide(result, report, verdict)

    def _decide(
        self, result: Result, report: pytest.TestReport, verdict: CaseVerdict | None
    ) -> None:
        result.finding, result.outcome = FINDING.get(report), _outcome(report)
        if verdict:
            self._take_verdict(result, verdict)
        if result.outcome == "not_checked":
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else ""
            result.reason = reason.removeprefix("Skipped: ")
        elif result.outcome != "passed":
            result.detail = report.longreprtext
            result.rerun = rerun_command(self._config, result.id, verdict.gpu if verdict else None)

    def _take_verdict(self, result: Result, verdict: CaseVerdict) -> None:
        record = self._record
        record.stack = verdict.stack
        record.add_gpu(verdict.gpu)
        result.gpu = verdict.gpu.gpu_class
        if verdict.evidence:  # a failed teardown has no evidence, and keeps the call's
            result.evidence, result.ran_on = verdict.evidence, verdict.ran_on
            result.checks = list(verdict.checks)
        result.case, result.size = verdict.case, verdict.size
        result.known_bug, result.of_deployment = verdict.known_bug, verdict.of_deployment
        result.family = verdict.failure_family
        if verdict.fixed_bug:
            self._fixed_bugs.add(verdict.fixed_bug)
        if verdict.deployment:
            record.deployments[verdict.deployment.gpu_class] = verdict.deployment

    @pytest.hookimpl(wrapper=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> Generator[None, Any, Any]:
        status = yield
        verdict = VERDICT.get(report)
        if verdict and report.failed and _outcome(report) == "error":
            return "error", "E", "ERROR"
        if verdict and report.passed and status[0] == "passed":
            return "passed", status[1], f"PASSED ({verdict.evidence})"
        return status

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if not (self._results or self._records_all):
            return
        record = self._gather()
        record.complete = exitstatus in (0, 1, 5) and not (session.shouldfail or session.shouldstop)
        if self._resumed and record.complete:
            has_failed = any(each.outcome in ("failed", "error") for each in record.results)
            session.exitstatus = pytest.ExitCode(has_failed or exitstatus == 1)
        swept = [result for result in record.results if result.case]
        is_empty = swept and not any(result.evidence for result in swept)
        if session.exitstatus == pytest.ExitCode.OK and (is_empty or record.shortfall):
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
        record.exit_status = int(session.exitstatus)
        self._is_finished = True
        if self._path:
            record.write(self._path)
        if self._files:
            self._files.write(judge_run(record))

    def _bug_statuses(self, results: list[Result]) -> dict[str, BugStatus]:
        present = {result.known_bug for result in results}
        return {
            name: BugStatus("present", bug.title, bug.links, bug.advice(self._record.stack))
            if name in present
            else BugStatus("fixed", bug.title, bug.links, None)
            for name, bug in known_bugs.catalogue().items()
            if name in present or name in self._fixed_bugs
        }

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None]:
        if self._leaks:
            terminalreporter.write_sep("=", "processes that were left running, now ended")
            for leak in self._leaks:
                terminalreporter.write_line("{test}: process {pid} ({command})".format(**leak))
        if not (self._is_finished and (self._record.gpus or self._record.shortfall)):
            return (yield)
        record = self._record
        # pytest prints one traceback for each cause. Its counts, JUnit and JSON keep every case.
        groups = group_by_cause(result for result in record.results if result.case)
        repeats = {result.id for group in groups for result in group[1:]}
        stats = terminalreporter.stats
        complete = {key: stats[key] for key in ("failed", "error") if key in stats}
        for key, reports in complete.items():
            stats[key] = [report for report in reports if report.nodeid not in repeats]
        try:
            yield
        finally:
            stats.update(complete)
        terminalreporter.write_sep("=", "vllm-guard")
        for line in summarise(record):
            terminalreporter.write_line(line)
        return None


def _outcome(report: pytest.TestReport) -> Outcome:
    if report.skipped:
        return "xfailed" if hasattr(report, "wasxfail") else "not_checked"
    if report.passed:
        return "passed"
    ours = (finding := FINDING.get(report)) is not None and finding.kind == "harness"
    return "error" if ours or report.when != "call" else "failed"
