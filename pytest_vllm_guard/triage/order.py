"""Tells whether a log has its newest line first, and turns such a log round."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from pytest_vllm_guard.triage import lines, tracebacks
from pytest_vllm_guard.triage.formats import Unclear

LEADING_TIME = re.compile(
    r"(?:\[pod/\S+\] )?\[?(\d{4}-\d\d-\d\d[T ][\d:.,]+|[A-Z][a-z]{2} [ \d]\d [\d:.]+|\d{10,19}\t)"
)
NUMBER = re.compile(r"\d{1,20}(?:\.\d{1,9})?")
_STAMP = re.compile(rf" ({lines.STAMP})[\d.,]* \[?[^\s\]]{{1,200}}:\d+\]")
_PID = re.compile(r" pid=\d+")
_HEADING = re.compile(tracebacks.START)
_FRAME = re.compile(tracebacks.FRAME)


def moment(time: str) -> list[float]:
    return [float(each) if "." in each else int(each) for each in NUMBER.findall(time[:60])]


def is_earlier(stamp: str, other: str) -> bool:
    """Compares two of vLLM's time stamps. They have no year, and January follows December."""
    if stamp == other or not (stamp and other):
        return False
    is_across_a_year = abs(int(stamp[:2]) - int(other[:2])) > 6
    return stamp > other if is_across_a_year else stamp < other


def leading_times(rows: Sequence[str]) -> list[str]:
    """Returns the times that an exporter added. Those of a library's few lines do not count."""
    times = [found[1] for row in rows if (found := LEADING_TIME.match(row))]
    is_exported = bool(rows and LEADING_TIME.match(rows[0])) or 2 * len(times) > len(rows)
    return times if is_exported else []


def is_newest_first(times: Iterable[str], rows: Sequence[str], order: str) -> bool:
    """The given order decides, or else the exporter's times. Other signs only raise a doubt."""
    if order:
        return order == "newest-first"
    pairs = list(itertools.pairwise(map(moment, filter(None, times))))
    back, on = sum(a > b for a, b in pairs), sum(a < b for a, b in pairs)
    if back or on:
        return back > 3 * on
    stamps = list(itertools.pairwise(found[1] for row in rows if (found := _STAMP.search(row))))
    back, on = sum(is_earlier(b, a) for a, b in stamps), sum(is_earlier(a, b) for a, b in stamps)
    if back + on < 2:  # one step back may be where two pastes meet
        for number, row in enumerate(rows):
            if _HEADING.search(row):
                is_upright = _is_a_frame(rows, number + 1)
                on += is_upright
                is_its_own = _PID.findall(rows[number - 1]) == _PID.findall(row)
                back += not is_upright and is_its_own and _is_a_frame(rows, number - 1)
    if back > 3 * on:
        raise Unclear("its newest line first", "newest-first", "oldest-first")
    return False


def _is_a_frame(rows: Sequence[str], number: int) -> bool:
    return 0 <= number < len(rows) and bool(_FRAME.search(rows[number]))


def turned_round(text: str) -> str:
    rows = text.removesuffix("\n").split("\n")
    return "".join(f"{row}\n" for entry in [*_entries(rows)][::-1] for row in entry)


def _entries(rows: list[str]) -> Iterator[list[str]]:
    """An entry of several lines is upright, though the entries are not."""
    has_times = bool(leading_times(rows[:100]))
    entry: list[str] = []
    is_in_a_traceback = False
    for number, row in enumerate(rows):
        if not (is_in_a_traceback or (has_times and not LEADING_TIME.match(row))):
            yield entry
            entry = []
        entry.append(row)
        if is_in_a_traceback:
            is_in_a_traceback = all(each.message[:1] == " " for each in lines.parse(row, "", 0))
        elif not has_times and _HEADING.search(row):
            is_in_a_traceback = _is_a_frame(rows, number + 1) and not _is_a_frame(rows, number - 1)
    yield entry
