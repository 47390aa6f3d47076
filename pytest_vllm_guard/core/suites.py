"""Says where the shipped suites are, and how our commands run them."""

from __future__ import annotations

from pathlib import Path

PACKAGE = Path(__file__).parents[1]
SUITES = {"kernel": "kernel_tests", "engine": "engine_tests"}
WITHOUT_THE_CHECK = "not test_the_command_line_starts"
"""This -k expression skips the test that repeats `check`, whose own results are finer."""
WITHOUT_REHEARSALS = "not guard_rehearsal"


def suites_root() -> Path:
    """A wheel has the suites inside the package; a checkout has them beside it."""
    return PACKAGE if (PACKAGE / SUITES["kernel"]).is_dir() else PACKAGE.parent


WITHOUT_ITS_MINIATURE = "not miniature"
