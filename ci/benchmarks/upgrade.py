"""Times `check` beside vLLM's own import and configuration, and reports as their records grow."""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from ci.benchmarks.browser import open_page
from ci.benchmarks.costs import measure, report
from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.datatypes.cases import AttentionCase
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.report.record import Result, RunRecord
from pytest_vllm_guard.simulator.environment import count_variables, simulated_variables

ROUNDS = 5
GUARD = [sys.executable, "-m", "pytest_vllm_guard"]
SERVE = [str(Path(__file__).parents[2] / "tests/support/models/moe"), "-tp", "8"]
# This script does what `vllm serve` does before it starts an engine.
VLLM_ALONE = """
import sys
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser = FlexibleArgumentParser()
ServeSubcommand().subparser_init(parser.add_subparsers())
options = parser.parse_args(["serve", *sys.argv[1:]])
options.model = options.model_tag
AsyncEngineArgs.from_cli_args(options).create_engine_config(UsageContext.OPENAI_API_SERVER)
"""


def check_is_quick() -> bool:
    variables = {
        **os.environ,
        **simulated_variables(PROFILES["b200"].simulated()),
        **count_variables(8),
    }
    ours = [*GUARD, "check", "--guard-gpu=sim", "--gpu=b200", "--", "vllm", "serve", *SERVE]
    alone = [sys.executable, "-c", VLLM_ALONE, *SERVE]
    measure(ours)  # fills vLLM's caches, for both
    rounds = [(measure(ours).seconds, measure(alone, env=variables).seconds) for _ in range(ROUNDS)]
    checking, configuring = map(statistics.median, zip(*rounds, strict=True))
    print(f"check: {checking:.1f} s; vLLM alone: {configuring:.1f} s")
    return report("check, as a multiple of vLLM alone", checking / configuring, high=1.3)


def write_record(path: Path, count: int, failing_every: int) -> None:
    """Gives each failure a cause of its own, which is the worst case for a report."""
    record = RunRecord.begin([], "full")
    record.complete = True
    for index in range(count):
        sizes = {"page_size": 16 << index % 5, "head_size": 64 << index % 3}
        case = AttentionCase("paged_prefill", "fa2", (1,), (1 + index * 7,), **sizes)  # type: ignore[arg-type]
        result = Result(
            f"test_it.py::test_it[{case.id}]", "passed", 0.1, "b200", "emulated", case.facts()
        )
        if index % failing_every == 0:
            cause = str(index).translate(str.maketrans("0123456789", "abcdefghij"))
            result.outcome, result.finding = "failed", Finding("check", f"output: {cause}")
            result.detail, result.rerun = "a frame of its stack\n" * 100, f"pytest {result.id}"
        record.results.append(result)
    record.write(path)


def report_seconds(folder: Path, count: int) -> tuple[float, float]:
    """Returns the time to compare and write both reports, and the time to open the page."""
    old, new, page = (folder / name for name in ("old.json", "new.json", "report.html"))
    write_record(old, count, 7)
    write_record(new, count, 10)
    command = [*GUARD, "compare", old, new, "--html", page, "--markdown", folder / "summary.md"]
    cost = min((measure(command, expected_status=1) for _ in range(3)), key=lambda c: c.seconds)
    openings = []
    for _ in range(3):
        started = time.perf_counter()
        open_page(page, f"--screenshot={folder / 'page.png'}")
        openings.append(time.perf_counter() - started)
    print(
        f"{count} results: {cost.seconds:.1f} s; "
        f"a page of {page.stat().st_size >> 10} KiB, opened in {min(openings):.1f} s"
    )
    return cost.seconds, min(openings)


def reports_are_linear() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        (idle, tiny_page), (small, _), (large, page) = (
            report_seconds(Path(folder), count) for count in (20, 10_000, 100_000)
        )
    met = [
        report(
            "a result's cost at 100,000, against 10,000",
            (large - idle) / (small - idle) / 10,
            high=1.5,
        ),
        report("opening the page of 100,000, against that of 20", page / tiny_page, high=2),
    ]
    return all(met)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("check", "reports"))
    only = parser.parse_args().only
    parts = {"check": check_is_quick, "reports": reports_are_linear}
    met = [part() for name, part in parts.items() if only in (None, name)]
    sys.exit(not all(met))
