"""Shows a run record, and writes it as HTML or Markdown."""

from __future__ import annotations

import gc
from pathlib import Path

from pytest_vllm_guard.cli import arguments
from pytest_vllm_guard.cli.parser import Parser
from pytest_vllm_guard.report.layout import report_of
from pytest_vllm_guard.report.printers import terminal
from pytest_vllm_guard.report.record import RunRecord
from pytest_vllm_guard.report.verdict import judge_run


def main(words: list[str]) -> int:
    parser = Parser("vllm-guard report", description=__doc__)
    parser.add_argument("record", type=Path, metavar="RECORD.json")
    arguments.add_report_options(parser)
    options = parser.parse_args(words)
    gc.disable()  # a record has no reference cycles, and searching a large one is slow
    files = arguments.cleared_report_files(options, options.record)
    verdict = judge_run(RunRecord.read(options.record))
    files.write(report := report_of(verdict))
    terminal.show_report(report)
    return verdict.status
