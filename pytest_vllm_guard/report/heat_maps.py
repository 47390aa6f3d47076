"""Counts a run's attention cases by length and page size."""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from pytest_vllm_guard.core.evidence import KINDS
from pytest_vllm_guard.kernels.attention.case import UNPAGED_APIS
from pytest_vllm_guard.report.record import Result, RunRecord

LENGTHS = {
    "16": 16,
    "64": 64,
    "256": 256,
    "1K": 1 << 10,
    "4K": 1 << 12,
    "16K": 1 << 14,
    "64K": 1 << 16,
    "256K": 1 << 18,
}
COLUMNS = [*(f"≤{name}" for name in LENGTHS), "more"]
STATES = {  # a cell shows the first of these that it has
    "failed": ("\N{BALLOT X}", "failed"),
    "known": ("!", "known bug with no fix"),
    **{
        name: ("\N{CHECK MARK}" if kind.has_numbers else "\N{WHITE CIRCLE}", kind.passed)
        for name, kind in KINDS.items()
    },
    "other": ("\N{WHITE CIRCLE}", "passed, with another kind of evidence"),
    "unchecked": ("?", "not checked"),
}

_USUAL_PAGES = (1, 16, 32, 64, 128, 256)
_MOST_MAPS = 24


@dataclass(frozen=True)
class Cell:
    state: str
    count: int
    """This counts only the cases that are in `state`."""
    title: str


@dataclass(frozen=True)
class HeatMap:
    gpu: str
    head_size: int
    rows: dict[str, list[Cell | None]]


def heat_maps(record: RunRecord) -> list[HeatMap]:
    limits = list(LENGTHS.values())
    counts: dict[tuple[str, int], dict[tuple[str, int], Counter[str]]]
    counts = defaultdict(lambda: defaultdict(Counter))
    for result in filter(_is_mapped, record.results):
        case = result.case or {}
        row = str(case["page_size"]) if case.get("page_size") in _USUAL_PAGES else "other"
        row = "none" if case.get("api") in UNPAGED_APIS else row
        column = bisect.bisect_left(limits, case["longest_kv"])
        counts[result.gpu or "", case["head_size"]][row, column][_state(result)] += 1
    order = [*map(str, _USUAL_PAGES), "other", "none"]
    return [
        HeatMap(
            gpu,
            head_size,
            {
                row: [_cell(cells.get((row, column))) for column in range(len(COLUMNS))]
                for row in order
                if any(row == name for name, _ in cells)
            },
        )
        for (gpu, head_size), cells in sorted(counts.items())[:_MOST_MAPS]
    ]


def _state(result: Result) -> str:
    if result.is_failing:
        return "known" if result.outcome == "xfailed" else "failed"
    if not (result.is_checked and result.evidence):
        return "unchecked"
    return result.evidence if result.evidence in KINDS else "other"


def legend(records: Iterable[RunRecord]) -> dict[str, tuple[str, str]]:
    """Returns the states that occur in the heat maps of these runs."""
    mapped = (result for record in records for result in record.results if _is_mapped(result))
    present = set(map(_state, mapped))
    return {state: look for state, look in STATES.items() if state in present}


def _is_mapped(result: Result) -> bool:
    case = result.case or {}
    return isinstance(case.get("head_size"), int) and isinstance(case.get("longest_kv"), int)


def _cell(counts: Counter[str] | None) -> Cell | None:
    if not counts:
        return None
    present = [state for state in STATES if counts[state]]
    title = "; ".join(f"{counts[state]} {STATES[state][1]}" for state in present)
    return Cell(present[0], counts[present[0]], title)
