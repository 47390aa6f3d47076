"""Prints a document as a comment for a pull request."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from pytest_vllm_guard.report import document as doc
from pytest_vllm_guard.report.printers.limits import LengthLimits

_LONGEST = 65_000  # GitHub takes a comment of 65,536 characters
_MOST_UNFOLDED = 15
# Every part must be there, so the first of these that fits shortens them all.
_TRIES = [
    LengthLimits(doc.Detail.COMMENT, min(rows, 20), characters, rows)
    for rows, characters in ((600, 3000), (300, 600), (100, 600), (15, 600), (6, 240), (2, 240))
]
_PLAIN_WORD = re.compile(r"[(']?[A-Za-z0-9]+([-'][a-z]+|[.,]\d+)*%?[)']?")
_WORD = re.compile(r"(\S+?)([.,:;]?)(?!\S)")


def render(report: doc.Report) -> str:
    for limits in _TRIES:
        shown = limits.of_report(report)
        blocks = _blocks([*shown.doubts, *shown.facts, *shown.blocks], "###")
        text = "\n".join([f"## vllm-guard: {_prose(shown.headline)}\n", *blocks, ""])
        if len(text) <= _LONGEST:
            return re.sub("\n{3,}", "\n\n", text)
    return text[:_LONGEST].rpartition("\n")[0] + "\n\nThe HTML report has the rest.\n"


def _blocks(blocks: Iterable[doc.Block], heading: str) -> Iterator[str]:
    for block in blocks:
        if isinstance(block, doc.Section):
            title = f"{block.title}: {block.note}" if block.note else block.title
            yield f"\n{heading} {_prose(title)}\n"
            inner = _blocks(block.blocks, f"{heading}#")
            yield from _folded(inner) if block.is_folded else inner
        elif isinstance(block, doc.Listing):
            yield f"\n**{_prose(block.title)}**\n" if block.title else ""
            rows = [*_rows(block), *([f"- and {block.left_out:,} more"] if block.left_out else [])]
            is_long = block.title and len(block.rows) > _MOST_UNFOLDED
            yield from _folded(rows) if is_long else [*rows, ""]
        elif isinstance(block, doc.Paragraph) and block.label:
            yield from _item(block, "", "**")
        elif isinstance(block, doc.Paragraph):
            yield f"\n{_prose(block.text)}\n"


def _folded(lines: Iterable[str]) -> list[str]:
    return ["\n<details><summary>Show them</summary>\n", *lines, "\n</details>\n"]


def _rows(block: doc.Listing) -> Iterator[str]:
    if isinstance(block, doc.Items):
        yield from (line for each in block.rows for line in _item(each, ""))
    elif isinstance(block, doc.Names):
        yield from (f"- {_code(each)}" for each in block.rows)
    elif isinstance(block, doc.Table):
        for name, *cells in block.rows:
            yield f"- {_cell(name)}: {' '.join(map(_cell, filter(None, cells)))}"


def _cell(cell: object) -> str:
    if isinstance(cell, doc.Badge):
        return f"**{_prose(cell.text)}**"
    return doc.ARROW if cell == doc.ARROW else _words(str(cell))


def _item(item: doc.Paragraph, indent: str, stress: str = "") -> Iterator[str]:
    label = item.label and f"{stress}{_prose(item.label)}{stress}"
    as_it_is = isinstance(item, doc.Code | doc.Trace) or item.body
    text = _code(item.text) if as_it_is else _words(item.text)
    text = f"<{item.text}>" if isinstance(item, doc.Link) else text
    yield f"{indent}- " + " ".join(filter(None, (label, item.name and _code(item.name), text)))
    for each in item.body:
        yield from _item(each, f"{indent}  ") if isinstance(each, doc.Paragraph) else ()


def _words(text: str) -> str:
    """Text that has markup of its own reads best in one piece."""
    return _code(text) if "`" in text or "<" in text else _prose(text)


def _prose(text: str) -> str:
    words = _WORD.findall(text)
    return " ".join((it if _PLAIN_WORD.fullmatch(it) else _code(it)) + end for it, end in words)


def _code(text: str) -> str:
    """Puts text in a code span, where nothing becomes markup, a mention or a link."""
    text = " ".join(text.split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " if "`" in text or not text else ""
    return f"{fence}{space}{text}{space}{fence}"
