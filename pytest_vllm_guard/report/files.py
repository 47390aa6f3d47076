"""Writes the HTML and Markdown reports that a run or a command is asked for."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.files import MIB
from pytest_vllm_guard.core.outputs import HTML, MARKDOWN, RECORD, Output, check_outputs, is_stream
from pytest_vllm_guard.report.document import Report

_LONGEST_HEAD = 16 * MIB


@dataclass(frozen=True)
class ReportFiles:
    html: Path | None
    markdown: Path | None

    @property
    def outputs(self) -> list[Output]:
        named = ((self.html, HTML), (self.markdown, MARKDOWN))
        return [Output(path, kind) for path, kind in named if path]

    def check(
        self,
        *records: Path | None,
        inputs: Iterable[Path | None] = (),
        others: Iterable[Output] = (),
    ) -> list[Output]:
        """Checks that writing these and `records` would lose nothing, and returns them all."""
        outputs = [*(Output(path, RECORD) for path in records if path), *self.outputs, *others]
        check_outputs(outputs, inputs)
        for path in filter(None, records):
            refuse_a_baseline(path)
        return outputs

    def clear(self, *records: Path | None, inputs: Iterable[Path | None] = ()) -> None:
        """Before the work, checks these paths and those of `records`, and removes old files."""
        for output in self.check(*records, inputs=inputs):
            output.remove_stale()

    def __bool__(self) -> bool:
        return bool(self.html or self.markdown)

    def write(self, report: Report) -> None:
        if not self:
            return
        from pytest_vllm_guard.report.printers import html, markdown  # jinja2 is slow to import

        if self.html:
            Output(self.html, HTML).write(html.render(report))
        if self.markdown:
            Output(self.markdown, MARKDOWN).write(markdown.render(report))


def refuse_a_baseline(path: Path) -> None:
    """The server that was measured may be gone, so no run could make its record again."""
    if is_stream(path) or not RECORD.is_of(path):
        return
    with path.open("rb") as file:  # as text, so that one which this release cannot read counts too
        text = file.read(_LONGEST_HEAD)
    if re.search(rb'"complete": ?true', text) and re.search(rb'"measurement": ?\{', text):
        raise SetupError(
            f"{path} has the measurement of a server, which may be your baseline, so it is not "
            "overwritten; choose another path, or remove it"
        )
