"""Runs both suites on a range of releases and the kernel suite on every class, and publishes it.

Exits with 1 if any failure is not a known bug.
"""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from pathlib import Path

from ci.maintain.pages import table, with_part
from ci.maintain.suite_runs import CHECKOUT, borrowed, options_with_results, run_suite
from pytest_vllm_guard.hardware.profiles import CLASSES
from pytest_vllm_guard.report.record import RunRecord

PAGE = CHECKOUT / "docs" / "support.md"
RELEASES = ("0.10.2", "0.17.1", "0.20.2", "0.23.0", "0.26.0", "0.31.0", "0.35.0")
NO_ENGINE_SUITE = ("0.10.2",)
NEWEST = "vllm"
Run = tuple[str, str, str]
"""A run is a stack, a suite and a GPU class."""

PARTS: dict[str, list[Run]] = {
    "releases": [
        (stack, suite, "b200")
        for stack in (*(f"vllm-{each}" for each in RELEASES), NEWEST)
        for suite in ("kernel", "engine")
        if suite == "kernel" or stack.removeprefix("vllm-") not in NO_ENGINE_SUITE
    ],
    "classes": [(NEWEST, "kernel", name) for name in CLASSES],
}
HEADING = (
    "vLLM",
    "FlashInfer",
    "Suite",
    "Passed",
    "Of those, with numbers",
    "Not checked",
    "Known bugs (cases)",
    "Other failures",
)


def path_of(run: Run, folder: Path) -> Path:
    return folder / f"{'-'.join(run)}.json"


def finished(run: Run, folder: Path) -> RunRecord | None:
    return finished_record(path_of(run, folder))


def finished_record(path: Path) -> RunRecord | None:
    record = RunRecord.read(path) if path.exists() else None
    return record if record and record.complete else None


def unexplained(record: RunRecord) -> list[str]:
    failures = (each for each in record.results if each.outcome in ("failed", "error"))
    return [f"{each.id}: {each.finding}" for each in failures if not each.known_bug]


def row(run: Run, record: RunRecord) -> list[object]:
    passed = Counter(each.evidence for each in record.results if each.outcome == "passed")
    bugs = [each.known_bug for each in record.results if each.known_bug]
    return [
        *map(record.stack.get, ("vllm", "flashinfer-python")),
        f"kernel, {run[2]}" if run[1] == "kernel" else "engine",
        f"{passed.total():,}",
        f"{passed.total() - passed['host-only']:,}",
        sum(each.outcome == "not_checked" for each in record.results),
        f"{len(set(bugs))} ({len(bugs)})",
        len(unexplained(record)),
    ]


def publish(folder: Path) -> None:
    page = PAGE.read_text()
    for name, runs in PARTS.items():
        rows = []
        for run in runs:
            if (record := finished(run, folder)) is None:
                sys.exit(f"{'-'.join(run)} has not finished, so {PAGE.name} is left as it was")
            rows.append(row(run, record))
        page = with_part(page, name, table(HEADING, rows))
    PAGE.write_text(page)


def main(options: argparse.Namespace) -> bool:
    runs = [run for runs in PARTS.values() for run in runs if options.words in "-".join(run)]
    if not runs:
        sys.exit(f"no run has {options.words!r}; they are named as vllm-0.26.0-engine-b200")
    is_clean = True
    for stack in dict.fromkeys(run[0] for run in runs):
        with borrowed(stack):
            for run in dict.fromkeys(run for run in runs if run[0] == stack):
                record = finished(run, options.out) or run_suite(
                    stack, path_of(run, options.out), f"{run[1]}_tests", "-m", run[2]
                )
                print(*row(run, record), *unexplained(record), sep="  ", flush=True)
                is_clean &= record.complete and not unexplained(record)
    if options.publish:
        publish(options.out)
    return is_clean


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "words", nargs="?", default="", help="only runs with these, as 0.26.0-engine"
    )
    parser.add_argument("--publish", action="store_true", help=f"write them to {PAGE.name}")
    with options_with_results(parser) as given:
        sys.exit(not main(given))
