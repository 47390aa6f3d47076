"""Finds the files that a run is asked to write, and clears the way for them."""

from __future__ import annotations

import argparse
import os
from dataclasses import dataclass
from pathlib import Path

from pytest_vllm_guard.core.outputs import JUNIT, Output
from pytest_vllm_guard.report.files import ReportFiles
from pytest_vllm_guard.report.verdict import Verdict


@dataclass(frozen=True)
class Outputs:
    record: Path | None
    reports: ReportFiles
    junit: Path | None
    """This is None unless the run uses one of our options."""
    deployment: Path | None
    """This is an input, which no output may overwrite."""

    @classmethod
    def of(cls, options: argparse.Namespace, folder: Path) -> Outputs:
        def path(name: str) -> Path | None:
            value = getattr(options, name, None)
            # A shell leaves the ~ of --option=~/file as it is.
            return folder / os.path.expanduser(value) if value else None  # noqa: PTH111

        record = path("guard_json")
        reports = ReportFiles(path("guard_html"), path("guard_markdown"))
        junit = path("xmlpath") if record or reports or getattr(options, "guard", False) else None
        is_file = junit and "$" not in str(junit) and os.path.isfile(junit)  # noqa: PTH113
        return cls(record, reports, junit if is_file else None, path("guard_deployment"))

    def __bool__(self) -> bool:
        return bool(self.record or self.reports)

    def clear(self, keeps_record: bool) -> None:
        junit = [Output(self.junit, JUNIT)] if self.junit else []
        for output in self.reports.check(self.record, inputs=[self.deployment], others=junit):
            if not (keeps_record and output.path == self.record):
                output.remove_stale()

    def write_reports(self, verdict: Verdict) -> None:
        if self.reports:  # every run of pytest imports this module, and few write a report
            from pytest_vllm_guard.report.layout import report_of

            self.reports.write(report_of(verdict))
