"""Describes the search for a change with which a broken deployment passes, and shows it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from pytest_vllm_guard.report import document as doc
from pytest_vllm_guard.report.document import Block, Detail, Paragraph

TITLE = "A way round"
PASSES = "passes"
OFF, OF_TIMING, INTERRUPTED = "off", "timing", "interrupted"
OUT_OF_TRIES, OUT_OF_TIME = "tries", "time"

_LIMITS = {
    OFF: "None was sought, as --ways-round is 0.",
    OF_TIMING: "None was sought: timing decides this failure, so one pass would prove nothing.",
    INTERRUPTED: "The search was interrupted, and the same command goes on with it.",
    OUT_OF_TRIES: "More changes could be tried, with a larger --ways-round.",
    OUT_OF_TIME: "Its time ran out; --ways-round-minutes gives it more.",
}


@dataclass
class Tried:
    """One changed command that was rehearsed on the new stack."""

    removed: list[str]
    """These are the names of flags and variables."""
    added: list[str]
    """Each is a flag with its value, or a variable's assignment, and replaces one of that name."""
    outcome: str = ""
    """It `passes`, `fails` in the same way or `fails otherwise`, or we `could not tell`."""
    why: str = ""
    drops: str = ""
    """The user gives this up."""
    kv_tokens: int | None = None
    settings: dict[str, str] = field(default_factory=dict)
    """vLLM resolved these other values, against the command as it was given."""
    compared: int = 0
    """Its miniature had so many log-probabilities compared."""
    gaps: list[str] = field(default_factory=list)
    """It passed with these, which the command had before the change."""

    def __str__(self) -> str:
        parts = {"remove": ", ".join(self.removed), "set": " ".join(self.added)}
        return ", and ".join(f"{verb} {names}" for verb, names in parts.items() if names)


@dataclass
class WayRound:
    changes: list[Tried] = field(default_factory=list)
    """They were tried in this order, up to the first that passed."""
    removals: list[Tried] = field(default_factory=list)
    """These sought the smallest command that fails, and went only as far as the failure."""
    old_kv_tokens: int | None = None
    limit: str = ""
    """This code says why some change was not tried."""
    bug_report: str = ""
    """This names the file, which is beside the record."""

    @property
    def found(self) -> Tried | None:
        return next((each for each in self.changes if each.outcome == PASSES), None)


def section_of(search: WayRound, place: str) -> Block:
    """`place` is such as `on a SIMULATED NVIDIA B200`."""
    blocks = [*findings_of(search, place)]
    if search.bug_report:
        text = f"{search.bug_report}, beside the run record. Read it before you file it."
        blocks.append(Paragraph(text, "Bug report:"))
    return doc.Section(TITLE, blocks)


def findings_of(search: WayRound, place: str) -> Iterator[Block]:
    if found := search.found:
        yield doc.Code(str(found), "Change:")
        if found.drops:
            yield Paragraph(f"{found.drops}.", "You lose:")
        if settings := ", ".join(f"{name} {value}" for name, value in found.settings.items()):
            yield Paragraph(f"{settings}.", "It then has:")
        yield Paragraph(_cost(found.kv_tokens, search.old_kv_tokens), "KV cache:")
        yield Paragraph(_seen(found, place), "Seen:")
        yield doc.Items([*map(Paragraph, found.gaps)], "Not checked, as before", Detail.TERMINAL)
    elif search.changes:
        more = _LIMITS.get(search.limit, "")
        yield Paragraph(f"None of the changes that were tried passed {place}. {more}".strip())
    else:
        yield Paragraph(_LIMITS.get(search.limit, "We know of no change that suits this failure."))
    rows = [
        Paragraph(f"{each}: {each.outcome}", body=[*_reason(each)])
        for each in search.changes
        if each is not found
    ]
    title = "Tried before it" if found else "Tried"
    yield doc.Items(rows, title, Detail.TERMINAL if found else Detail.SCREEN)


def _reason(tried: Tried) -> Iterator[Block]:
    if tried.why:
        yield doc.Aside(tried.why, detail=Detail.TERMINAL)


def _cost(now: int | None, before: int | None) -> str:
    if now is None:
        return "The cost is unknown, as vLLM named no size of its KV cache in tokens."
    if not before:
        return f"{now:,} tokens. The cost is unknown, as the old stack's rehearsal gave no figure."
    if now == before:
        return f"{now:,} tokens, as on the old stack."
    change = f"{abs(now - before):,} {'more' if now > before else 'fewer'}"
    return f"{now:,} tokens: {change} than the old stack's {before:,} ({now / before - 1:+.1%})."


def _seen(found: Tried, place: str) -> str:
    if found.compared:
        what = f"started and served at full size, and its miniature's numbers held, {place}"
    else:
        what = f"started and served at full size, {place}. No numbers were checked"
    return f"With it the new stack {what}. The suites were not rerun, and speed was not measured."
