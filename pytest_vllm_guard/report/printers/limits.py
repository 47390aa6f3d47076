"""Makes a document fit a place: hides its secrets, and leaves out what there is no room for."""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from pytest_vllm_guard.core.text import fit_to_show
from pytest_vllm_guard.report import document as doc

_LONGEST_CODE = 12_000
_SAFE_LINK = re.compile(r"https://[\w./#?=%-]+")


@dataclass(frozen=True)
class LengthLimits:
    detail: doc.Detail
    items: int
    characters: int
    rows: int = sys.maxsize
    sample: int = 8
    line: int = 300
    names: int = 1200
    """A sample has `sample` lines of length `line`, or names of this length in all."""

    def of_report(self, report: doc.Report) -> doc.Report:
        facts, doubts = ([*map(self._paragraph, each)] for each in (report.facts, report.doubts))
        headline, blocks = self._cut(report.headline), self.of(report.blocks)
        return replace(report, headline=headline, facts=facts, doubts=doubts, blocks=blocks)

    def of(self, blocks: Iterable[doc.Block]) -> list[doc.Block]:
        return [each for b in blocks if b.detail <= self.detail for each in self._block(b)]

    def _block(self, block: doc.Block) -> Iterator[doc.Block]:
        if isinstance(block, doc.Paragraph):
            yield self._paragraph(block)
        elif isinstance(block, doc.Listing) and block.rows:
            yield from self._listing(replace(block, title=self._cut(block.title)))
        elif isinstance(block, doc.Deferred):
            yield from self.of(block.make())
        elif isinstance(block, doc.Section) and (inner := self.of(block.blocks)):
            if block.title or self.detail >= doc.Detail.PAGE:
                title, note = self._cut(block.title), self._cut(block.note)
                yield replace(block, title=title, note=note, blocks=inner)
            else:
                yield from inner

    def _paragraph(self, block: doc.Paragraph) -> doc.Paragraph:
        if not isinstance(block, doc.Code | doc.Trace):
            text = self._cut(block.text)
        elif len(text := fit_to_show(block.text)) > _LONGEST_CODE:
            text = f"{text[: _LONGEST_CODE // 2]}\n[...]\n{text[-_LONGEST_CODE // 2 :]}"
        if isinstance(block, doc.Link) and not _SAFE_LINK.fullmatch(text):
            block = doc.Paragraph(**vars(block))
        label, name = self._cut(block.label), self._cut(block.name)
        return replace(block, text=text, label=label, name=name, body=self.of(block.body))

    def _listing(self, block: doc.Listing) -> Iterator[doc.Block]:
        is_sample = self.detail < block.whole_from
        most = self
        if is_sample:
            most = replace(self, items=self.sample, rows=self.sample, characters=self.line)
        rows: list[object] = []
        if isinstance(block, doc.Items):
            if is_sample and block.is_sampled_by_name:
                names = [each.name for each in block.rows]
                yield from self._listing(doc.Names(names, block.title, block.whole_from))
                return
            for item in block.rows[: most.items]:
                rows.append(most._paragraph(replace(item, body=()) if is_sample else item))
        elif isinstance(block, doc.Names) and is_sample:
            names = [self._cut(each, self.line // 2) for each in block.rows]
            ends = itertools.accumulate(len(each) + 2 for each in names)
            rows += names[: sum(end <= self.names for end in ends)]
        elif isinstance(block, doc.Names):
            rows += map(most._cut, block.rows[: most.rows])
        elif isinstance(block, doc.Table):
            rows += ([*map(most._cell, row)] for row in block.rows[: most.rows])
        yield replace(block, rows=rows, left_out=len(block.rows) - len(rows))

    def _cell(self, cell: str | doc.Badge) -> object:
        if isinstance(cell, str):
            return self._cut(cell)
        return replace(cell, text=self._cut(cell.text), hint=self._cut(cell.hint))

    def _cut(self, text: str, longest: int | None = None) -> str:
        # Secrets go first: one that is cut from its name would no longer be recognised.
        text, longest = text and fit_to_show(text), longest or self.characters
        return text if len(text) <= longest else f"{text[: longest - 3].rstrip()}..."
