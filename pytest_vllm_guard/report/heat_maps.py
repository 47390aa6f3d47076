"""Counts a run's attention cases by backend, length, head size and page size."""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pytest_vllm_guard.core.evidence import KINDS
from pytest_vllm_guard.datatypes.cases import UNPAGED_APIS, VLLM_BACKENDS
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
_PAGES = [*map(str, _USUAL_PAGES), "other", "none"]
_THROUGH_VLLM = "vLLM's "
_MOST_MAPS = 48
_MOST_ROWS = 64


@dataclass(frozen=True)
class Cell:
    state: str
    count: int
    """This counts only the cases that are in `state`."""
    title: str


@dataclass(frozen=True)
class HeatMap:
    gpu: str
    backend: str
    rows: dict[tuple[int, str], list[Cell | None]]
    """Each key is a head size and a page size."""

    @property
    def cells(self) -> list[Cell]:
        return [cell for row in self.rows.values() for cell in row if cell]

    @property
    def has_run(self) -> bool:
        return any(cell.state != "unchecked" for cell in self.cells)


def heat_maps(record: RunRecord, left_out: Collection[str] = ()) -> list[HeatMap]:
    """A backend of the record's deployment has a map even if no case is of that backend."""
    maps = _maps(each for each in record.results if each.id not in left_out)
    return sorted(maps + list(_missing(record, maps)), key=_place)[:_MOST_MAPS]


def maps_of_only(record: RunRecord, names: Collection[str]) -> list[HeatMap]:
    maps = _maps(each for each in record.results if each.id in names)
    return sorted(maps, key=_place)[:_MOST_MAPS]


def _place(chart: HeatMap) -> tuple[str, bool, str]:
    return chart.gpu, not chart.backend.startswith(_THROUGH_VLLM), chart.backend


def _maps(results: Iterable[Result]) -> list[HeatMap]:
    limits = list(LENGTHS.values())
    counts: dict[tuple[str, str], dict[tuple[int, str], dict[int, Counter[str]]]]
    counts = defaultdict(lambda: defaultdict(lambda: defaultdict(Counter)))
    for result in filter(_is_mapped, results):
        case = result.case or {}
        page = str(case["page_size"]) if case.get("page_size") in _USUAL_PAGES else "other"
        row = case["head_size"], "none" if case.get("api") in UNPAGED_APIS else page
        column = bisect.bisect_left(limits, case["longest_kv"])
        counts[result.gpu or "", _backend(case)][row][column][_state(result)] += 1
    return [
        HeatMap(
            gpu,
            backend,
            {
                row: [_cell(rows[row].get(column)) for column in range(len(COLUMNS))]
                for row in sorted(rows, key=lambda row: (row[0], _PAGES.index(row[1])))[:_MOST_ROWS]
            },
        )
        for (gpu, backend), rows in counts.items()
    ]


def _backend(case: Mapping[str, Any]) -> str:
    name = str(case.get("backend") or "an unnamed backend")
    if case.get("api") != "vllm":
        return f"FlashInfer's {name}" if "backend" in case else name
    return (
        _THROUGH_VLLM + VLLM_BACKENDS.get(name, name) + " without trtllm-gen" * (name == "native")
    )


def _missing(record: RunRecord, maps: list[HeatMap]) -> Iterator[HeatMap]:
    if not any(map(_is_mapped, record.results)):  # as after `check` alone, which sweeps nothing
        return
    for gpu, deployment in record.deployments.items():
        drawn = {
            each.backend.removesuffix(" without trtllm-gen") for each in maps if each.gpu == gpu
        }
        for name in dict.fromkeys(_THROUGH_VLLM + kind.backend for kind in deployment.layers):
            if name not in drawn:
                yield HeatMap(gpu, name, {})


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
