"""Writes the generated parts of the manual. Run it to update the tables of known bugs."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ci.maintain.suite_runs import CHECKOUT, suite_of
from pytest_vllm_guard.known_bugs import KnownBug, catalogue

BUGS = CHECKOUT / "docs" / "known-bugs.md"
_NAMES = {"vllm": "vLLM", "flashinfer-python": "FlashInfer"}


def table(heading: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |\n" for row in (heading, *rows)]
    return "".join([lines[0], re.sub(r"[^|\n]+", "---", lines[0]), *lines[1:]])


def with_part(page: str, name: str, text: str) -> str:
    start, end = f"<!-- {name} -->\n", "<!-- end -->\n"
    before, _, rest = page.partition(start)
    return before + start + text + rest[rest.index(end) :]


def _row(bug: KnownBug) -> list[str]:
    name = f"[`{bug.id}`]({bug.links[0]})" if bug.links else f"`{bug.id}`"
    fix = (bug.fixed_in or "None") + (f", by {bug.unproven}" if bug.unproven else "")
    return [name, bug.trigger, bug.effect, f"{_NAMES[bug.package]} {bug.seen_in}", fix]


def page_of_bugs() -> str:
    page = BUGS.read_text()
    for suite in ("kernel_tests", "engine_tests"):
        rows = (_row(bug) for bug in catalogue().values() if suite_of(bug).startswith(suite))
        page = with_part(
            page, suite, table(("Id", "Trigger", "Symptom", "Seen in", "First fixed"), rows)
        )
    return page


if __name__ == "__main__":
    BUGS.write_text(page_of_bugs())
