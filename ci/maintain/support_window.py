"""Runs both suites on a range of releases and the kernel suite on every class, and publishes it.

Exits with 1 if any failure is not a known bug.
"""

from __future__ import annotations

import argparse
import hashlib
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from packaging.version import Version

from ci.maintain import pages
from ci.maintain.suite_runs import borrowed, options_with_results, run_suite
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.hardware.profiles import CLASSES
from pytest_vllm_guard.report.record import RunRecord

RELEASES = {
    "0.10.2": "0.3.1",
    "0.17.1": "0.6.4",
    "0.20.2": "0.6.8.post1",
    "0.23.0": "0.6.12",
    "0.26.0": "0.6.14",
    "0.31.0": "0.7.0.post1",
    "0.35.0": "0.7.6.post1",
    "0.36.0": "0.7.6.post1",
}
"""These are the supported releases of vLLM, oldest first, each with its FlashInfer."""
NO_ENGINE_SUITE = ("0.10.2",)
Run = tuple[str, str, str]
"""A run is a stack, a suite and a GPU class."""

RUNS: list[Run] = [
    *(
        (f"vllm-{release}", suite, "b200")
        for release in RELEASES
        for suite in ("kernel", "engine")
        if suite == "kernel" or release not in NO_ENGINE_SUITE
    ),
    *((f"vllm-{[*RELEASES][-1]}", "kernel", name) for name in CLASSES if name != "b200"),
]


def finished_record(path: Path) -> RunRecord | None:
    record = RunRecord.read(path) if path.exists() else None
    return record if record and record.complete else None


def unexplained(record: RunRecord) -> list[str]:
    failures = (each for each in record.results if each.outcome in ("failed", "error"))
    return [f"{each.id}: {each.finding}" for each in failures if not each.known_bug]


def row_of(record: RunRecord) -> list[str]:
    """The last cell is not shown. It identifies the tests that ran."""
    passed = Counter(each.evidence for each in record.results if each.outcome == "passed")
    bugs = [each.known_bug for each in record.results if each.known_bug]
    ids = sorted(each.id for each in record.results)
    is_of_kernels = any(each.startswith("kernel_tests/") for each in ids)
    return [
        record.stack["vllm"],
        record.stack["flashinfer-python"],
        f"kernel, {', '.join(record.gpus)}" if is_of_kernels else "engine",
        f"{passed.total():,}",
        f"{passed.total() - passed['host-only'] - passed['rehearsed']:,}",
        f"{sum(each.outcome == 'not_checked' for each in record.results):,}",
        f"{len(set(bugs))} ({len(bugs)})",
        str(len(unexplained(record))),
        hashlib.sha256("\n".join(ids).encode()).hexdigest()[:12],
    ]


def is_a_whole_quick_tier(record: RunRecord) -> bool:
    suites = {each.id.partition("/")[0] for each in record.results}
    return (
        record.complete
        and record.tier == "quick"
        and suites in ({"kernel_tests"}, {"engine_tests"})
        and not (record.keywords or record.deployments)
        and not any(".py" in argument for argument in record.arguments)
        and all(each.ran_on != "gpu" for each in record.results)
    )


def with_row(rows: list[list[str]], new: list[str]) -> list[list[str]]:
    """Rows of other tests cannot be compared, so a suite that has changed loses its old rows."""
    release, _, run, *_, tests = new
    if any(row[2] == run and row[-1] != tests for row in rows):
        rows = [row for row in rows if not row[2].startswith(run.partition(",")[0])]
    kept = [row for row in rows if (row[0], row[2]) != (release, run)]
    return sorted([*kept, new], key=lambda row: (Version(row[0]), row[2]))


def publish(paths: Iterable[Path]) -> None:
    rows = pages.rows_of("releases")
    for path in paths:
        if not is_a_whole_quick_tier(record := RunRecord.read(path)):
            raise SetupError(f"{path} is not the whole quick tier of one suite, run with no GPU")
        rows = with_row(rows, row_of(record))
    pages.store_rows("releases", rows)
    pages.write_pages()
    print(*("  ".join(row[:-1]) for row in rows), sep="\n")


def main(options: argparse.Namespace) -> bool:
    if options.add:
        publish(options.add)
        return not any(unexplained(RunRecord.read(path)) for path in options.add)
    runs = {run: options.out / f"{'-'.join(run)}.json" for run in RUNS}
    runs = {run: path for run, path in runs.items() if options.words in path.stem}
    if not runs:
        sys.exit(f"no run has {options.words!r}; they are named as vllm-0.26.0-engine-b200")
    is_clean = True
    for stack in dict.fromkeys(run[0] for run in runs):
        with borrowed(stack):
            for (_, suite, gpu), path in (each for each in runs.items() if each[0][0] == stack):
                record = finished_record(path) or run_suite(
                    stack, path, f"{suite}_tests", "-m", gpu
                )
                print(*row_of(record)[:-1], *unexplained(record), sep="  ", flush=True)
                is_clean &= record.complete and not unexplained(record)
    if options.publish:
        publish(runs.values())
    return is_clean


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "words", nargs="?", default="", help="only runs with these, as 0.26.0-engine"
    )
    parser.add_argument("--publish", action="store_true", help="write them to docs/trials.md")
    parser.add_argument(
        "--add", nargs="+", type=Path, metavar="RECORD", help="run nothing, and publish these"
    )
    with options_with_results(parser) as given:
        try:
            sys.exit(not main(given))
        except SetupError as error:
            sys.exit(str(error))
