"""The tree of which every report is made. Its texts are raw and whole, and printers show them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto

ARROW = "\N{RIGHTWARDS ARROW}"


class Detail(IntEnum):
    """Each place shows its own level, and those before it."""

    SCREEN = auto()
    TERMINAL = auto()
    COMMENT = auto()
    PAGE = auto()
    RECORD = auto()


@dataclass
class Block:
    detail: Detail = field(default=Detail.SCREEN, kw_only=True)


@dataclass
class Paragraph(Block):
    text: str
    label: str = ""
    body: Sequence[Block] = ()
    name: str = ""


class Aside(Paragraph):
    """This matters less than what is around it."""


class Link(Paragraph):
    """The text is an address."""


class Code(Paragraph):
    """This is never wrapped, so that it can be copied."""


@dataclass
class Trace(Paragraph):
    is_innermost_first: bool = False


@dataclass
class Listing(Block):
    rows: Sequence[object]
    title: str = ""
    whole_from: Detail = Detail.SCREEN
    """A place of less detail shows a sample."""
    left_out: int = 0


@dataclass
class Items(Listing):
    rows: Sequence[Paragraph]
    is_sampled_by_name: bool = False


@dataclass
class Names(Listing):
    rows: Sequence[str]


@dataclass
class Badge:
    text: str
    look: str
    hint: str = ""


@dataclass
class Meter(Badge):
    """A bar, and any interval around its end. Each number is a share of the full width."""

    share: float = 0
    interval: tuple[float, ...] = ()


@dataclass
class Table(Listing):
    """The first cell names its row."""

    rows: Sequence[Sequence[str | Badge]]


@dataclass
class Figure(Table):
    """Only a page draws this. The last cell of a short row fills that row."""

    look: str = ""
    header: Sequence[str] = ()
    detail: Detail = field(default=Detail.PAGE, kw_only=True)


@dataclass
class Section(Block):
    """It is left out if it has no blocks to show. With no title, it only groups them."""

    title: str
    blocks: Sequence[Block]
    note: str = ""
    tone: str = ""
    is_folded: bool = False
    is_side_by_side: bool = False


@dataclass
class Deferred(Block):
    """These blocks are slow to make, so only a place that shows them makes them."""

    make: Callable[[], Iterable[Block]]


@dataclass
class Report:
    headline: str
    tone: str
    facts: Sequence[Paragraph]
    doubts: Sequence[Paragraph]
    blocks: Sequence[Block]
    is_prose: bool = False
    """A terminal wraps it and leads with the headline. Others keep their lines, as logs do."""
