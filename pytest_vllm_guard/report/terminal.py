"""Renders a verdict, or a rehearsal, as lines for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator

from pytest_vllm_guard.core.text import fit_to_show
from pytest_vllm_guard.report import manifests, screen
from pytest_vllm_guard.report.changes import SETTINGS, VERSIONS
from pytest_vllm_guard.report.failures import what_happened
from pytest_vllm_guard.report.green import cases
from pytest_vllm_guard.report.measured.speed import figures_of
from pytest_vllm_guard.report.measured.verdicts import SPEED
from pytest_vllm_guard.report.record import REHEARSAL_PREFIX, RunRecord
from pytest_vllm_guard.report.verdict import (
    ABSENT,
    PRESENT,
    Changes,
    Section,
    Verdict,
    bug_name,
    describe_evidence,
    describe_gpus,
    describe_stack,
)

_WIDTH = 110
_MOST_CAUSES = 50
_MOST_BRIEF_CAUSES = 4
_MOST_BRIEF_NAMES = 2
_MOST_KERNELS = 20
_MOST_LINES = 5
_MOST_DETAIL = 20
_MOST_ROWS = 40
_IN_FULL = (manifests.GAPS, manifests.LEFT_OUT)


def show(lines: Iterable[str]) -> None:
    """Text from a log or a record must not steer the terminal, or give a secret away."""
    print(fit_to_show("\n".join(lines)), flush=True)


def in_full(verdict: Verdict) -> Iterator[str]:
    if verdict.decision:
        yield from screen.lines(verdict, verdict.decision, screen.FULL)
        yield f"\nVerdict: {verdict.headline}"
        return
    for name, record in verdict.runs.items():
        yield f"{name}: {describe_stack(record)}"
        yield from (f"  GPU: {gpu}" for gpu in describe_gpus(record))
        yield f"  Evidence: {describe_evidence(record)}"
    if len(verdict.runs) == 1:
        yield from describe_rehearsals(*verdict.runs.values())
        yield from _describe_speed(*verdict.runs.values())
    for section in verdict.sections:
        yield f"\n{section.title}: {cases(section.count)}"
        for cause in section.causes[:_MOST_CAUSES]:
            first = cause.results[0]
            bug = f"{cause.bug}: " if cause.bug else ""
            yield f"  {cases(len(cause.results))}: {bug}{cause.text}"
            yield from (f"    {line}" for line in (cause.advice, *cause.links) if line)
            if section.tone == "bad":
                yield from [f"    {what_happened(first)}"] if cause.bug else []
                yield f"    rerun: {first.rerun}" if first.rerun else f"    test: {first.id}"
        if len(section.causes) > _MOST_CAUSES:
            yield f"  and {len(section.causes) - _MOST_CAUSES:,} more causes"
    for changes in verdict.changes:
        yield f"\n{changes.title}:"
        rows = _rows(changes)
        if changes.title.startswith("Rehearsal") and len(rows) > _MOST_ROWS:
            rows[_MOST_ROWS:] = [f"and {len(rows) - _MOST_ROWS:,} more, which --html shows"]
        yield from (f"  {row}" for row in rows)
    yield ""
    yield from closing(verdict)


def on_one_screen(verdict: Verdict) -> Iterator[str]:
    if verdict.decision:
        yield from screen.lines(verdict, verdict.decision, screen.BRIEF)
        return
    for name, record in verdict.runs.items():
        stack = (f"{each} {record.stack.get(each)}" for each in ("vllm", "flashinfer-python"))
        yield f"{name}: {', '.join(stack)}. Evidence: {describe_evidence(record)}"
    yield "GPU: " + "; ".join(describe_gpus(record))
    for section in verdict.sections:
        yield from _brief_section(section)
    for changes in (each for each in verdict.changes if each.title != VERSIONS):  # they are above
        rows = _rows(changes)
        if len(rows) > _MOST_BRIEF_NAMES and changes.title != SETTINGS:
            rows[_MOST_BRIEF_NAMES:] = [f"and {len(rows) - _MOST_BRIEF_NAMES} more"]
        yield from _wrapped(f"{changes.title}: {', '.join(rows)}")
    yield from closing(verdict)


def _brief_section(section: Section) -> Iterator[str]:
    bugs = [cause.bug.replace(" ", "\N{NO-BREAK SPACE}") for cause in section.causes if cause.bug]
    others = [cause for cause in section.causes if not cause.bug]
    more = f" (the first {_MOST_BRIEF_CAUSES} of {len(others)} causes)" * (
        len(others) > _MOST_BRIEF_CAUSES
    )
    for line in _wrapped(f"{section.title}, {cases(section.count)}{more}: {', '.join(bugs)}"):
        yield line.replace("\N{NO-BREAK SPACE}", " ")
    for cause in others[:_MOST_BRIEF_CAUSES]:
        yield "  " + textwrap.shorten(
            f"{len(cause.results)}: {cause.text}", _WIDTH, placeholder=" ..."
        )


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def _rows(changes: Changes) -> list[str]:
    return [
        name if {old, new} == {PRESENT, ABSENT} else f"{name} {old} -> {new}"
        for name, old, new in changes.rows
    ]


def closing(verdict: Verdict) -> Iterator[str]:
    yield from (f"Note: {caveat}" for caveat in verdict.caveats)
    yield from (f"Gap: {gap}" for gap in verdict.gaps)
    yield f"Verdict: {verdict.headline}"


def _describe_speed(record: RunRecord) -> Iterator[str]:
    if record.measurement and (figures := figures_of(record.measurement)):
        yield f"\n{SPEED}:"
        yield from (f"  {', '.join(name):<36}{figure}" for name, figure in figures.items())


def describe_rehearsals(record: RunRecord) -> Iterator[str]:
    """Shows the manifest of the user's deployment. The reports have those of other tests."""
    for manifest in filter(lambda each: not each.test, manifests.manifests_of(record)):
        yield f"\n{manifest.title}:"
        yield from (f"  {name:<28}{text}" for name, text in manifest.rows)
        for title, items in manifest.lists.items():
            yield f"{title}:"
            shown = items if title in _IN_FULL else _briefly(items, title == manifests.ONLY_LISTED)
            yield from (f"  {line}" for line in shown)


def _briefly(items: list[str], are_names: bool) -> list[str]:
    most = _MOST_KERNELS if are_names else _MOST_LINES
    longest = _WIDTH // 2 if are_names else _WIDTH
    shown = [each if len(each) <= longest else f"{each[:longest]}..." for each in items[:most]]
    shown += [f"and {len(items) - most:,} more, which --html shows"] * (len(items) > most)
    return textwrap.wrap(", ".join(shown), _WIDTH, break_on_hyphens=False) if are_names else shown


def describe_failed_stage(record: RunRecord) -> Iterator[str]:
    for result in record.results:
        if result.id.startswith(REHEARSAL_PREFIX) and result.finding:
            yield f"\nFailed {what_happened(result)}"
            lines = (result.detail or "").strip().split("\n")
            # A traceback has its innermost frame last, and a stack has it first.
            is_stack = result.finding.kind in ("crash", "hang")
            shown = lines[:_MOST_DETAIL] if is_stack else lines[-_MOST_DETAIL:]
            yield from (f"  | {line}" for line in shown if result.detail)
            if bug := record.known_bugs.get(result.known_bug or ""):
                yield f"Known bug {bug_name(result.known_bug or '')}: {bug.advice}"
                yield from (f"  {line}" for line in (bug.title, *bug.links))
        elif result.id.startswith(REHEARSAL_PREFIX) and not list(manifests.manifests_of(record)):
            yield str(result.reason)
