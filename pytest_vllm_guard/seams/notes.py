"""Lets any process say which substitutes it used, and which seams it found broken."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from pytest_vllm_guard.seams.rows import Seam, table

NOTES_VARIABLE = "GUARD_SEAM_NOTES"


class Notes(NamedTuple):
    substitutes: list[Seam]
    broken: list[Seam]


def note_use(seam_id: str) -> None:
    """A patch notes itself. Call this for a substitute that goes in by an extension point."""
    if table()[seam_id].kind == "substitute":
        note("used", seam_id)


def note(event: str, seam_id: str) -> None:
    if folder := os.environ.get(NOTES_VARIABLE):
        Path(folder, f"{event} {seam_id}").touch()


def read_notes(folder: Path) -> Notes:
    def noted(event: str) -> list[Seam]:
        return [seam for seam in table().values() if (folder / f"{event} {seam.id}").exists()]

    return Notes(noted("used"), noted("broken"))
