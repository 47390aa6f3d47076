"""Builds the run record from pytest's reports, and gives the run its verdict."""

from __future__ import annotations

import functools
from collections.abc import Generator, Iterable
from datetime import datetime, timezone
from typing import Any

import pytest

from pytest_vllm_guard import known_bugs
from pytest_vllm_guard.core.errors import SetupError, Status
from pytest_vllm_guard.core.findings import Leak
from pytest_vllm_guard.core.secrets import remember_secrets
from pytest_vllm_guard.core.text import fit_to_show
from pytest_vllm_guard.isolation import pytest_internals
from pytest_vllm_guard.isolation.attachments import FINDING, LEAKS
from pytest_vllm_guard.plugin import resume
from pytest_vllm_guard.plugin.checkpoints import Checkpoints
from pytest_vllm_guard.plugin.fixtures import TARGET
from pytest_vllm_guard.plugin.observer import OBSERVATION
from pytest_vllm_guard.plugin.outputs import Outputs
from pytest_vllm_guard.plugin.tally import Tally, outcome_of
from pytest_vllm_guard.plugin.verdicts import VERDICT, CaseVerdict
from pytest_vllm_guard.report.failures import errors_in
from pytest_vllm_guard.report.printers import terminal
from pytest_vllm_guard.report.record import BugStatus, Result, RunRecord, as_json
from pytest_vllm_guard.report.summary import closing, group_by_cause, summarise
from pytest_vllm_guard.report.verdict import Verdict, judge_run

_EXIT_CODES = {
    Status.NOTHING_FOUND: pytest.ExitCode.OK,
    Status.FOUND: pytest.ExitCode.TESTS_FAILED,
    Status.NOT_CHECKED: pytest.ExitCode.NO_TESTS_COLLECTED,
}
_ONLY_LISTS = ("collectonly", "setupplan", "showfixtures", "show_fixtures_per_test")


class Recorder:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._outputs = Outputs.of(config.option, config.invocation_params.dir)
        is_resumed = config.getoption("guard_resume")
        if not config.getoption("help", False):
            self._outputs.clear(keeps_record=is_resumed)
        self._earlier = earlier = resume.record_to_resume(config) if is_resumed else None
        self._inputs = resume.inputs_of(config) if self._outputs.record else {}
        if earlier:
            resume.refuse_other_options(earlier, config)
            resume.refuse_other_inputs(earlier, self._inputs, config)
            self._inputs |= (earlier.inputs or {}) if earlier.results else {}
        self._files = {each.id.partition("::")[0] for each in earlier.results} if earlier else set()
        self._results = {each.id: each for each in earlier.results} if earlier else {}
        self._encoded = {name: as_json(each) for name, each in self._results.items()}
        self._tallies: dict[str, Tally] = {}
        self._selected = earlier.selected if earlier else None
        self._uncollected = {
            name: error
            for name, error in (earlier.uncollected if earlier else {}).items()
            if (config.rootpath / name.partition("::")[0]).exists()
        }
        self._fixed_bugs = set(earlier.known_bugs) if earlier else set()
        self._earlier_leaks = earlier.leaks if earlier else []
        self._leaks: list[Leak] = []
        self._started = datetime.now(timezone.utc)
        self._checkpoints = Checkpoints(self._write_record)
        self._verdict: Verdict | None = None
        self._unwritten: SetupError | None = None
        self._gives_a_verdict = bool(self._outputs or config.getoption("guard_min_checked"))
        """A run with none of those options and no GPU test is left as pytest has it."""
        remember_secrets(config.invocation_params.args)

    @functools.cached_property
    def _record(self) -> RunRecord:
        config, arguments = self._config, self._config.invocation_params.args
        tier = config.getoption("guard_tier")
        record = self._earlier or RunRecord.begin(arguments, tier, self._started)
        record.complete, record.exit_status = False, None
        record.min_checked = config.getoption("guard_min_checked") or record.min_checked
        record.options = resume.deciding_options(config, arguments)
        record.inputs, record.keywords = self._inputs, config.getoption("keyword") or None
        record.ran_only_the_reached = bool(config.getoption("guard_reached"))
        return record

    def pytest_sessionstart(self) -> None:
        self._note_change()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        with self._checkpoints.lock:
            if report.failed:
                errors = errors_in(fit_to_show(report.longreprtext))
                self._uncollected[report.nodeid or "."] = "".join(errors[-1:])
            else:
                self._uncollected.pop(report.nodeid or ".", None)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._gives_a_verdict |= any(TARGET in item.stash for item in session.items)
        self._count(item.nodeid for item in session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        with self._checkpoints.lock:
            for name in list(self._uncollected):  # xdist tells only of the files that fail
                if any(test.startswith((f"{name}::", f"{name}/")) for test in ids):
                    del self._uncollected[name]
        self._count(ids)

    def _count(self, tests: Iterable[str]) -> None:
        # A resumed run that selects fewer tests does not settle those that it leaves out.
        self._selected = max(self._selected or 0, len({*tests, *self._results}))
        self._note_change()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        verdict, name = VERDICT.get(report), report.nodeid
        if verdict or FINDING.get(report):
            _redact(report)
        with self._checkpoints.lock:
            self._leaks += LEAKS.get(report) or []
            if (seen := OBSERVATION.get(report)) and seen.metrics:
                self._record.metrics = sorted({*self._record.metrics, *seen.metrics})
            if verdict:
                self._take_verdict(verdict)
            if self._outputs.record and (file := name.partition("::")[0]) not in self._files:
                self._files.add(file)
                self._inputs |= resume.inputs_of_test(self._config, file)
            if name not in self._tallies:
                self._tallies[name] = Tally(name, self._config)
            tally = self._tallies[name]
            tally.take(report, verdict)
            if tally.is_settled:
                self._results[name] = tally.result
                self._encoded.pop(name, None)
                self._note_change()

    def _take_verdict(self, verdict: CaseVerdict) -> None:
        self._gives_a_verdict = True
        self._record.stack = verdict.stack
        self._record.add_gpu(verdict.gpu)
        if verdict.fixed_bug:
            self._fixed_bugs.add(verdict.fixed_bug)
        if deployment := verdict.deployment:
            earlier = self._record.deployments.get(deployment.gpu_class)
            if deployment.is_rehearsed or not (earlier and earlier.is_rehearsed):
                self._record.deployments[deployment.gpu_class] = deployment

    def _note_change(self) -> None:
        if self._outputs.record:
            self._checkpoints.note_change()

    def _gather(self) -> RunRecord:
        record = self._record
        record.results = list(self._results.values())
        record.selected, record.uncollected = self._selected, self._uncollected
        record.known_bugs = self._bug_statuses(record.results)
        record.leaks = self._earlier_leaks + self._leaks
        return record

    def _bug_statuses(self, results: list[Result]) -> dict[str, BugStatus]:
        present = {result.known_bug for result in results}
        return {
            name: BugStatus.present(bug, self._record.stack)
            if name in present
            else BugStatus("fixed", bug.title, bug.links, None)
            for name, bug in known_bugs.catalogue().items()
            if name in present or name in self._fixed_bugs
        }

    def _write_record(self) -> None:
        if self._outputs.record:
            for name in self._results.keys() - self._encoded.keys():
                self._encoded[name] = as_json(self._results[name])
            encoded = (self._encoded[name] for name in self._results)
            self._gather().write(self._outputs.record, encoded)

    @pytest.hookimpl(wrapper=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> Generator[None, Any, Any]:
        status = yield
        verdict = VERDICT.get(report)
        if verdict and report.failed and outcome_of(report) == "error":
            return "error", "E", "ERROR"
        if verdict and report.passed and status[0] == "passed":
            return "passed", status[1], f"PASSED ({verdict.evidence})"
        return status

    @pytest.hookimpl(trylast=True)  # another plugin may change the exit status
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        exitstatus = session.exitstatus
        self._checkpoints.close()
        if not self._gives_a_verdict:
            return
        record = self._gather()
        has_stopped = exitstatus not in (0, 1, 5) or session.shouldfail or session.shouldstop
        record.complete = not has_stopped and len(record.results) >= (record.selected or 0)
        record.exit_status = int(exitstatus)
        verdict = judge_run(record)
        if not any(self._config.getoption(name, False) for name in _ONLY_LISTS):
            self._verdict = verdict
            if exitstatus in (0, 5):
                # A resumed run's errors count as if they had happened now.
                has_errors = any(each.outcome == "error" for each in record.results)
                session.exitstatus = _EXIT_CODES[Status.FOUND if has_errors else verdict.status]
                record.exit_status = int(session.exitstatus)
        for write in (self._write_record, lambda: self._outputs.write_reports(verdict)):
            try:
                write()
            except SetupError as error:
                self._unwritten = error
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None]:
        def section(title: str, lines: Iterable[str]) -> None:
            terminalreporter.write_sep("=", title)
            for line in lines:
                terminalreporter.write_line(fit_to_show(line))

        if self._leaks:
            leaks = ("{test}: process {pid} ({command})".format(**leak) for leak in self._leaks)
            section("processes that were left running, now ended", leaks)
        # pytest prints one traceback for each cause. Its counts, JUnit and JSON keep every case.
        groups = group_by_cause(result for result in self._results.values() if result.case)
        repeats = {result.id for group in groups for result in group[1:]}
        stats = terminalreporter.stats
        complete = {key: stats[key] for key in ("failed", "error") if key in stats}
        for key, reports in complete.items():
            stats[key] = [report for report in reports if report.nodeid not in repeats]
        try:
            yield
        finally:
            stats.update(complete)
        if self._verdict and (self._record.gpus or self._verdict.status == Status.NOT_CHECKED):
            summary = summarise(self._record) if self._record.gpus else ()
            section("vllm-guard", terminal.lines([*summary, *closing(self._verdict)]))
        if self._unwritten:
            terminalreporter.write_line(f"ERROR: {self._unwritten}", red=True)


def _redact(report: pytest.TestReport) -> None:
    """Keeps secrets and control characters out of what pytest prints of a test that we explain."""
    report.sections = [(title, fit_to_show(text)) for title, text in report.sections]
    if report.passed:
        return
    if finding := FINDING.get(report):
        FINDING.put(report, finding.rewritten(fit_to_show))
    if hasattr(report, "wasxfail"):
        report.wasxfail = fit_to_show(report.wasxfail)
    if isinstance(report.longrepr, tuple):
        path, line, reason = report.longrepr
        report.longrepr = path, line, fit_to_show(reason)
    elif (text := report.longreprtext) != fit_to_show(text):
        pytest_internals.rewrite_failure(report, fit_to_show)
