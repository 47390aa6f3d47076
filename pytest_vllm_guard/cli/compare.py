"""Compares two run records: what regressed, was fixed, fails on both or is newly not checked."""

from __future__ import annotations

import gc
from pathlib import Path

from pytest_vllm_guard.cli import arguments
from pytest_vllm_guard.cli.parser import Parser
from pytest_vllm_guard.report.comparison import compare
from pytest_vllm_guard.report.layout import report_of
from pytest_vllm_guard.report.printers import terminal
from pytest_vllm_guard.report.record import RunRecord


def main(words: list[str]) -> int:
    parser = Parser("vllm-guard compare", description=__doc__)
    parser.add_argument("old", type=Path, metavar="OLD.json")
    parser.add_argument("new", type=Path, metavar="NEW.json")
    arguments.add_report_options(parser)
    arguments.add_limits(parser)
    options = parser.parse_args(words)
    gc.disable()  # a record has no reference cycles, and searching a large one is slow
    files = arguments.cleared_report_files(options, options.old, options.new)
    verdict = compare(
        RunRecord.read(options.old), RunRecord.read(options.new), arguments.limits_of(options)
    )
    files.write(report := report_of(verdict))
    terminal.show_report(report)
    return verdict.status
