"""Holds the hooks that the conftest files of the shipped suites share."""

from __future__ import annotations

from pathlib import Path

import pytest


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """Ignores test_deployment.py if no deployment is given, as its skips would only be noise."""
    is_idle = collection_path.name == "test_deployment.py" and not config.getoption(
        "guard_deployment"
    )
    return is_idle or None
