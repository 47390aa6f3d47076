"""Holds the hooks that the conftest files of the shipped suites share."""

from __future__ import annotations

from pathlib import Path

import pytest

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.kernels.protocol import KernelCase
from pytest_vllm_guard.plugin import reached


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """Ignores test_deployment.py if no deployment is given, as its skips would only be noise."""
    name = collection_path.name
    is_idle = name == "test_deployment.py" and not config.getoption("guard_deployment")
    is_unreached = config.getoption("guard_reached") and reached.has_none(name)
    return is_idle or is_unreached or None


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Drops the skip that pytest makes of a part that the deployment lacks, such as experts."""
    items[:] = [each for each in items if not _has_no_case(each)]
    if records := config.getoption("guard_reached"):
        reached.deselect_others(config, items, records)


def _has_no_case(item: pytest.Item) -> bool:
    given = getattr(getattr(item, "callspec", None), "params", {})
    is_a_sweep = item.path.parts[-2:] == ("kernel_tests", "test_deployment.py") and "case" in given
    return is_a_sweep and not isinstance(given["case"], KernelCase | NotChecked)
