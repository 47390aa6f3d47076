"""What the conftest files of the shipped suites share."""

from __future__ import annotations

from pathlib import Path

import pytest


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """With no deployment, its tests would only be noise among those not checked."""
    is_idle = collection_path.name == "test_deployment.py" and not config.getoption(
        "guard_deployment"
    )
    return is_idle or None
