"""Holds each place where we depend on the inside of another library, as a row of one table."""

from pytest_vllm_guard.seams.notes import NOTES_VARIABLE, note_use, read_notes
from pytest_vllm_guard.seams.patches import (
    ABSENT,
    around,
    assign,
    on_import,
    patch,
    replace,
    unfit_modules,
)
from pytest_vllm_guard.seams.rows import pattern, table
from pytest_vllm_guard.seams.targets import BrokenSeam, find, get

__all__ = [
    "ABSENT",
    "NOTES_VARIABLE",
    "BrokenSeam",
    "around",
    "assign",
    "find",
    "get",
    "note_use",
    "on_import",
    "patch",
    "pattern",
    "read_notes",
    "replace",
    "table",
    "unfit_modules",
]
