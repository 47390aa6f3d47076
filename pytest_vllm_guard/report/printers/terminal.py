"""Prints a document on a terminal."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from pytest_vllm_guard.core.text import show_lines
from pytest_vllm_guard.report import document as doc
from pytest_vllm_guard.report.printers.limits import LengthLimits

_WIDTH = 110
_TRACE_LINES = 20
_UNBROKEN = "\N{NO-BREAK SPACE}"

ONE_SCREEN = LengthLimits(
    doc.Detail.SCREEN, 8, characters=1100, rows=14, sample=3, line=190, names=120
)
IN_FULL = LengthLimits(doc.Detail.TERMINAL, 50, characters=12_000, line=_WIDTH + 3)


def show(*blocks: doc.Block) -> None:
    show_lines(lines(blocks))


def lines(blocks: Iterable[doc.Block]) -> Iterator[str]:
    return _at_the_margin(IN_FULL.of(blocks), wraps=False)


def show_report(report: doc.Report, limits: LengthLimits = IN_FULL) -> None:
    report = limits.of_report(report)
    verdict = doc.Code(report.headline, "Verdict:")
    opening, closing = [*report.facts], [*report.doubts, verdict]
    if wraps := report.is_prose or limits is ONE_SCREEN:
        opening = [doc.Paragraph(**vars(verdict)), *report.doubts, *opening]
        closing = [verdict]  # the opening may have scrolled away
    if report.is_prose:
        opening = [replace(each, label=f"{each.label:<11}") for each in opening]
    show_lines(_at_the_margin([*opening, *report.blocks, *closing], wraps))


def _at_the_margin(blocks: Sequence[doc.Block], wraps: bool) -> Iterator[str]:
    """A blank line sets each section apart."""
    for block, following in itertools.zip_longest(blocks, blocks[1:]):
        yield from _block(block, "", wraps)
        ends_indented = following is None and isinstance(block, doc.Paragraph) and block.body
        if isinstance(block, doc.Section) or isinstance(following, doc.Section) or ends_indented:
            yield ""


def _block(block: doc.Block, indent: str, wraps: bool, bullet: str = "") -> Iterator[str]:
    inner: Sequence[doc.Block] = ()
    if isinstance(block, doc.Section):
        yield f"{indent}{block.title}: {block.note}".rstrip()
        inner = block.blocks
    elif isinstance(block, doc.Listing):
        yield from _listing(block, indent, wraps)
    elif isinstance(block, doc.Trace):
        frames = block.text.strip().split("\n")
        shown = frames[:_TRACE_LINES] if block.is_innermost_first else frames[-_TRACE_LINES:]
        yield from (f"{indent}| {line}" for line in shown)
    elif isinstance(block, doc.Paragraph):
        start = indent[: len(indent) - len(bullet)] + bullet
        start += f"{block.label} " if block.label else ""
        text = f"{block.name}: {block.text}" if block.name else block.text
        if wraps and not isinstance(block, doc.Code):
            yield from _wrapped(start, text, indent if bullet else " " * len(start) or "  ")
        else:
            yield start + text.replace("\n", f"\n{indent}  ")
        inner = block.body
    for each in inner:
        yield from _block(each, indent if bullet else f"{indent}  ", wraps)


def _listing(block: doc.Listing, indent: str, wraps: bool) -> Iterator[str]:
    title = f"{block.title} ({len(block.rows) + block.left_out:,}):" if block.title else ""
    more = [f"and {block.left_out:,} more"] if block.left_out else []
    if more and not wraps and block.whole_from > doc.Detail.TERMINAL:
        more[0] += ", which --html shows"
    if isinstance(block, doc.Names):
        names = ", ".join(each.replace(" ", _UNBROKEN) for each in (*block.rows, *more))
        yield from _wrapped(indent, f"{title} {names}", f"{indent}  ")
        return
    if title:
        yield indent + title
        indent += "  "
    if isinstance(block, doc.Items):
        for item in (*block.rows, *map(doc.Paragraph, more)):
            yield from _block(item, indent.ljust(4 * wraps), wraps, "- " if wraps else "")
    elif isinstance(block, doc.Table):
        for start, last in _columns(block):
            start = indent + start
            yield from _wrapped(start, last, " " * len(start)) if wraps else [start + last]
        yield from (indent + each for each in more)


def _columns(table: doc.Table) -> Iterator[tuple[str, str]]:
    """Yields each row's last cell, and the others as one text, in columns where they fit."""
    rows = [[*map(_cell, row)] for row in table.rows]
    widths = [
        max((len(cell) for cell in column if len(cell) < _WIDTH // 2.5), default=0)
        for column in zip(*rows, strict=True)
    ]
    for row in rows:
        name, *cells, _ = map(str.ljust, row, widths)
        yield " ".join([f"{name}  ", *cells, ""]), row[-1]


def _cell(cell: object) -> str:
    return cell.text if isinstance(cell, doc.Badge) else "->" if cell == doc.ARROW else str(cell)


def _wrapped(start: str, text: str, indent: str) -> Iterator[str]:
    wrapper = textwrap.TextWrapper(
        _WIDTH, start, indent[: _WIDTH // 2], break_on_hyphens=False, break_long_words=False
    )
    text = " ".join(filter(None, text.replace("\n", " ").split(" ")))
    return (line.replace(_UNBROKEN, " ") for line in wrapper.wrap(text) or [start.rstrip()])
