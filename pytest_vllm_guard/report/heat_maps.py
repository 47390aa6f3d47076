"""Counts a run's attention cases by length and page size."""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from dataclasses import dataclass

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
    "hardware": ("\N{CHECK MARK}", "passed on hardware"),
    "emulated": ("\N{CHECK MARK}", "passed, emulated"),
    "host-only": ("\N{WHITE CIRCLE}", "passed, host-only: no numbers checked"),
    "unchecked": ("?", "not checked"),
}

_USUAL_PAGES = (1, 16, 32, 64, 128, 256)
_MOST_MAPS = 24


@dataclass(frozen=True)
class Cell:
    state: str
    count: int
    """Of the cases in that state."""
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
    for result in record.results:
        case = result.case or {}
        head_size, length, page = map(case.get, ("head_size", "longest_kv", "page_size"))
        if isinstance(head_size, int) and isinstance(length, int):
            row = str(page) if page in _USUAL_PAGES else "other"
            place = (
                "none" if case.get("api") in UNPAGED_APIS else row,
                bisect.bisect_left(limits, length),
            )
            counts[result.gpu or "", head_size][place][_state(result)] += 1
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
    return result.evidence if result.is_checked and result.evidence in STATES else "unchecked"


def _cell(counts: Counter[str] | None) -> Cell | None:
    if not counts:
        return None
    present = [state for state in STATES if counts[state]]
    title = "; ".join(f"{counts[state]} {STATES[state][1]}" for state in present)
    return Cell(present[0], counts[present[0]], title)
