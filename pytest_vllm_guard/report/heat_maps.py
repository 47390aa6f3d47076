"""Counts a run's attention cases by backend, length, head size and page size."""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from pytest_vllm_guard.core.evidence import KINDS
from pytest_vllm_guard.datatypes.cases import UNPAGED_APIS, VLLM_BACKENDS
from pytest_vllm_guard.report.document import Aside, Badge, Block, Figure
from pytest_vllm_guard.report.green import cases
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
_MOST_MAPS = 48
_MOST_ROWS = 64


class _Backend(NamedTuple):
    """Maps are drawn in this order."""

    gpu: str
    is_called_directly: bool
    name: str
    remark: str = ""


_Counts = dict[tuple[int, str], dict[int, Counter[str]]]
"""This counts the states, by head size and page size, and then by column."""


def heat_maps(results: Iterable[Result], label: str, wanted: RunRecord | None) -> list[Figure]:
    """A backend of the deployment of `wanted` has a map even if no case is of that backend."""
    counts: dict[_Backend, _Counts] = defaultdict(lambda: defaultdict(lambda: defaultdict(Counter)))
    limits = list(LENGTHS.values())
    for result in filter(_is_mapped, results):
        case = result.case or {}
        page = str(case["page_size"]) if case.get("page_size") in _USUAL_PAGES else "other"
        row = case["head_size"], "none" if case.get("api") in UNPAGED_APIS else page
        column = bisect.bisect_left(limits, case["longest_kv"])
        counts[_backend(result.gpu or "", case)][row][column][_state(result)] += 1
    if wanted and any(map(_is_mapped, wanted.results)):  # `check` alone sweeps nothing
        drawn = {each._replace(remark="") for each in counts}
        for gpu, deployment in wanted.deployments.items():
            # A layer that has a form is swept by another family, whose cases are not drawn.
            kinds = (kind for kind in deployment.layers if not kind.form)
            used = {_Backend(gpu, False, f"vLLM's {kind.backend}") for kind in kinds}
            counts.update({each: {} for each in used - drawn})
    return [
        Figure(
            _rows(counts[each]),
            f"{label}{each.name}{each.remark}, on {each.gpu}",
            look="map",
            header=["head", "page", *COLUMNS],
        )
        for each in sorted(counts)[:_MOST_MAPS]
    ]


def _rows(counts: _Counts) -> list[list[str | Badge]]:
    states = sum((cell for row in counts.values() for cell in row.values()), Counter[str]())
    if set(states) <= {"unchecked"}:
        why = f": {cases(states.total())} not checked" if states else ""
        return [[Badge(f"No case ran on this backend{why}.", "unchecked")]]
    rows = sorted(counts, key=lambda row: (row[0], _PAGES.index(row[1])))[:_MOST_ROWS]
    columns = range(len(COLUMNS))
    return [[*map(str, row), *(_cell(counts[row][each]) for each in columns)] for row in rows]


def _cell(counts: Counter[str]) -> Badge | str:
    if not (present := [state for state in STATES if counts[state]]):
        return ""
    hint = "; ".join(f"{counts[state]} {STATES[state][1]}" for state in present)
    return Badge(f"{STATES[present[0]][0]} {counts[present[0]]}", present[0], hint)


def _backend(gpu: str, case: Mapping[str, Any]) -> _Backend:
    name = str(case.get("backend") or "an unnamed backend")
    if case.get("api") != "vllm":
        return _Backend(gpu, True, f"FlashInfer's {name}" if "backend" in case else name)
    remark = " without trtllm-gen" if name == "native" else ""
    return _Backend(gpu, False, f"vLLM's {VLLM_BACKENDS.get(name, name)}", remark)


def _state(result: Result) -> str:
    if result.is_failing:
        return "known" if result.outcome == "xfailed" else "failed"
    if not (result.is_checked and result.evidence):
        return "unchecked"
    return result.evidence if result.evidence in KINDS else "other"


def legend(records: Iterable[RunRecord]) -> list[Block]:
    """Explains the states that occur in the heat maps of these runs."""
    mapped = (result for record in records for result in record.results if _is_mapped(result))
    present = set(map(_state, mapped))
    badges = [Badge(" ".join(look), state) for state, look in STATES.items() if state in present]
    how = (
        "The columns are the longest context. A cell has the first of these that it holds, and "
        "the number of such cases. Point at it for the rest."
    )
    return [Figure([badges], look="legend"), Aside(how)]


def _is_mapped(result: Result) -> bool:
    case = result.case or {}
    return isinstance(case.get("head_size"), int) and isinstance(case.get("longest_kv"), int)
