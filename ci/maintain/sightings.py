"""Keeps a real failure of each known bug, on which the unit tests try its description."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any

import msgspec

from ci.maintain.suite_runs import CHECKOUT
from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.known_bugs import KnownBug
from pytest_vllm_guard.report.record import RunRecord

_FOLDER = CHECKOUT / "tests" / "support" / "sightings"


@dataclass(frozen=True)
class Sighting:
    release: str
    gpu: str
    finding: Finding
    facts: dict[str, Any]


def save_sightings(bug: KnownBug, record: RunRecord) -> None:
    """Keeps one failure of the bug's own test for each cause, if the record has any."""
    found = {
        each.finding.cause: Sighting(record.stack[bug.package], each.gpu, each.finding, each.case)
        for each in reversed(record.results)
        if each.known_bug == bug.id and f"::test_{bug.id}" in each.id
        if each.finding and each.gpu and each.case
    }
    if found:
        lines = (json.dumps(asdict(found[cause])) + "\n" for cause in sorted(found))
        (_FOLDER / f"{bug.id}.jsonl").write_text("".join(lines))


def sightings_of(bug: KnownBug) -> list[Sighting]:
    saved = (_FOLDER / f"{bug.id}.jsonl").read_text().splitlines()
    return [msgspec.json.decode(each, type=Sighting) for each in saved]
