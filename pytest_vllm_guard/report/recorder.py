"""Builds the run record from pytest's reports, and shows it at the end."""

from __future__ import annotations

import importlib.metadata
import os
import shlex
import sys
from collections.abc import Generator
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import pytest

from pytest_vllm_guard import known_bugs
from pytest_vllm_guard.adapters.stack import versions
from pytest_vllm_guard.datatypes.engines import CPU_PLATFORM
from pytest_vllm_guard.datatypes.results import Finding
from pytest_vllm_guard.report.record import BugStatus, Outcome, Result, RunRecord
from pytest_vllm_guard.report.summary import group_by_cause, summarise


class Recorder:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._started = datetime.now(timezone.utc)
        self._results: dict[str, Result] = {}
        self._gpus: dict[str, dict[str, Any]] = {}
        self._fixed_bugs: set[str] = set()
        self._leaks: list[dict[str, Any]] = []
        self._stack: dict[str, str] | None = None
        self._record: RunRecord | None = None
        path = config.getoption("guard_json")
        self._path = _writable(config.invocation_params.dir / path) if path else None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._leaks += getattr(report, "guard_leaks", [])
        verdict = getattr(report, "guard", {})
        result = self._results.get(report.nodeid)
        if not (verdict or result or self._path):
            return
        if result is None:
            result = self._results[report.nodeid] = Result(report.nodeid, "not_checked")
        result.seconds = round(result.seconds + report.duration, 4)
        result.properties.update(report.user_properties)
        decides = report.when == "call" or not report.passed
        if decides and result.outcome not in ("failed", "error") and str(report.outcome) != "rerun":
            self._decide(result, report, verdict)

    def _decide(self, result: Result, report: pytest.TestReport, verdict: dict[str, Any]) -> None:
        fields = getattr(report, "guard_finding", None)
        result.finding = Finding(**fields) if fields else None
        result.outcome = _outcome(report)
        if result.outcome == "not_checked":
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else ""
            result.reason = reason.removeprefix("Skipped: ")
        elif result.outcome != "passed":
            result.detail = report.longreprtext
        if verdict:
            self._stack = verdict["stack"]  # a worker's, which may be on another machine
            result.gpu = verdict["gpu"]["gpu_class"]
            self._gpus[verdict["gpu"]["gpu_class"]] = verdict["gpu"]
            result.evidence = verdict["evidence"] or result.evidence
            result.case, result.size = verdict["case"], verdict["size"]
            result.known_bug = verdict["known_bug"]
            if verdict["fixed_bug"]:
                self._fixed_bugs.add(verdict["fixed_bug"])

    @pytest.hookimpl(wrapper=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> Generator[None, Any, Any]:
        status = yield
        verdict = getattr(report, "guard", None)
        if verdict and report.failed and _outcome(report) == "error":
            return "error", "E", "ERROR"
        if verdict and report.passed and status[0] == "passed":
            return "passed", status[1], f"PASSED ({verdict['evidence']})"
        return status

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if not self._gpus and not self._path:
            return
        results = list(self._results.values())
        swept = [result for result in results if result.case]
        if swept and exitstatus == pytest.ExitCode.OK and not any(r.evidence for r in swept):
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
        ran_to_its_end = exitstatus in (0, 1, 5) and not (session.shouldfail or session.shouldstop)
        self._record = RunRecord(
            tool_version=importlib.metadata.version("pytest-vllm-guard"),
            started=self._started.isoformat(timespec="seconds"),
            arguments=list(self._config.invocation_params.args),
            tier=self._config.getoption("guard_tier"),
            stack=self._stack or versions(),
            complete=ran_to_its_end,
            exit_status=int(session.exitstatus),
            gpus=self._gpus,
            known_bugs=self._bug_statuses(results),
            results=results,
            leaks=self._leaks,
        )
        if self._path:
            self._record.write(self._path)

    def _bug_statuses(self, results: list[Result]) -> dict[str, BugStatus]:
        present = {result.known_bug for result in results}
        return {
            name: BugStatus("present", bug.title, bug.links, bug.advice(self._stack or {}))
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
        record = self._record
        if record is None or not record.gpus:
            return (yield)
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
        for line in summarise(record, self._rerun_command):
            terminalreporter.write_line(line)
        return None

    def _rerun_command(self, result: Result) -> str:
        assert self._record is not None
        gpu = self._record.gpus[result.gpu or ""]
        file, separator, name = result.id.partition("::")
        path, here = self._config.rootpath / file, self._config.invocation_params.dir
        path = path.relative_to(here) if path.is_relative_to(here) else path
        words = [sys.executable, "-m", "pytest", f"{path}{separator}{name}"]
        if gpu["simulated"]:
            words += ["--guard-gpu=sim"]
            words += [] if result.gpu == CPU_PLATFORM.gpu_class else ["-m", gpu["gpu_class"]]
        words += ["--guard-tier=full"] if self._record.tier == "full" else []
        return shlex.join(words)


def _outcome(report: pytest.TestReport) -> Outcome:
    if report.skipped:
        return "xfailed" if hasattr(report, "wasxfail") else "not_checked"
    if report.passed:
        return "passed"
    ours = getattr(report, "guard_finding", {}).get("kind") == "harness"
    return "error" if ours or report.when != "call" else "failed"


def _writable(path: Path) -> Path:
    """Found out now, rather than after the run."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise pytest.UsageError(f"--guard-json: {error}; choose another path") from error
    if (path.exists() and not path.is_file()) or not os.access(path.parent, os.W_OK):
        raise pytest.UsageError(f"--guard-json: cannot write a file at {path}; choose another path")
    return path
