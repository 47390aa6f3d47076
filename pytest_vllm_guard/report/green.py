"""The one rule for green. Every verdict and exit status comes from `status_of`.

A run or a comparison is green only if nothing was found and there is no gap. Each gap is a
sentence, which reports show.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from pytest_vllm_guard.core.errors import Status
from pytest_vllm_guard.report.record import Result, RunRecord

NOTHING_CHECKED = "Nothing was checked."

_MOST_FILES = 5


def cases(count: int) -> str:
    return "1 case" if count == 1 else f"{count:,} cases"


def status_of(found: Collection[object], gaps: Collection[str]) -> Status:
    if found:
        return Status.FOUND
    return Status.NOT_CHECKED if gaps else Status.NOTHING_FOUND


def gaps_in_the_run(record: RunRecord) -> Iterator[str]:
    """Says why the run as a whole shows too little. These count on both sides of a comparison."""
    results = record.results
    for name, error in list(record.uncollected.items())[:_MOST_FILES]:
        yield f"The tests of {name} could not be collected: {error}"
    if len(record.uncollected) > _MOST_FILES:
        yield f"The tests of {len(record.uncollected) - _MOST_FILES:,} more files were lost so."
    if not record.complete or len(results) < (record.selected or 0):
        out_of = f" of {record.selected:,}" if (record.selected or 0) > len(results) else ""
        yield f"The run is incomplete: it stopped after {len(results):,}{out_of} tests."
    elif record.exit_status == 1 and not record.uncollected and not any(map(_is_red, results)):
        # Another plugin may fail a run, as pytest-cov does for too little coverage.
        yield "pytest failed for a reason that no result shows, such as an error in collection."
    if record.suites_selected == 0:
        what = "was rehearsed" if record.has_rehearsal else "was checked"
        yield f"No test of the suites was selected, so only the command line {what}."
    checked = sum(each.is_checked for each in results)
    if checked < (record.min_checked or 0):
        yield f"Too few cases were checked: {checked:,}, and {record.min_checked:,} are required."
    if not checked:
        yield NOTHING_CHECKED
    elif checked < len(results) and not any(each.is_checked for each in main_results(results)):
        yield "None of the run's GPU or engine tests was checked."


def gaps_in_results(results: Iterable[Result]) -> Iterator[str]:
    needed = [each for each in results if is_needed(each) and not each.is_checked]
    if ours := sum(each.is_harness_error for each in needed):
        yield f"A harness error kept {cases(ours)} from being checked."
    if len(needed) > ours:
        yield f"Of the deployment, {cases(len(needed) - ours)} went unchecked."


def is_needed(result: Result) -> bool:
    """An ordinary skip is listed and no more. The answer depends on these results."""
    return result.of_deployment or result.is_harness_error


def main_results(results: Collection[Result]) -> list[Result]:
    """Returns the results that a run is for. No number of other passes stands in for them."""
    tests = [each for each in results if not each.is_of_check]
    ours = [each for each in tests if each.gpu]
    of_kernels = [each for each in ours if not each.is_of_an_engine]
    return of_kernels or ours or tests or list(results)


def _is_red(result: Result) -> bool:
    return result.outcome in ("failed", "error")
