"""Narrows the shipped suites to a deployment's own sweeps, and the known bugs that it can meet."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import pytest

from pytest_vllm_guard import known_bugs
from pytest_vllm_guard.kernels.registry import facts_of
from pytest_vllm_guard.plugin.engine_fixtures import SETUP
from pytest_vllm_guard.plugin.fixtures import CASE, DEPLOYMENT, TARGET
from pytest_vllm_guard.report.reach import Reach
from pytest_vllm_guard.report.record import Result, RunRecord

_FILES = ("test_deployment.py", "test_known_bugs.py")


def has_none(file_name: str) -> bool:
    return file_name.startswith("test_") and file_name not in _FILES


def deselect_others(
    config: pytest.Config, items: list[pytest.Item], records: Sequence[Path]
) -> None:
    """A test stays if the deployment of any of these records reaches it."""
    reaches = [Reach(RunRecord.read(path)) for path in records if path.exists()]
    others = {
        item: None
        for item in items
        if not ((result := _to_be(item)) and any(each.asks_for(result) for each in reaches))
    }
    config.hook.pytest_deselected(items=list(others))
    items[:] = [item for item in items if item not in others]


def _to_be(item: pytest.Item) -> Result | None:
    """Describes a test's result as far as it is known in advance, if any deployment can need it."""
    facts = facts_of(item.stash[CASE]) if CASE in item.stash else None
    facts = item.stash[SETUP].facts() if SETUP in item.stash else facts
    if DEPLOYMENT in item.stash:
        return Result(item.nodeid, "not_checked", case=facts, of_deployment=True)
    mark = item.get_closest_marker("known_bug")
    # An AsyncLLM only repeats what the stepped engine shows.
    if not (mark and facts) or facts.get("driver") == "async_llm":
        return None
    bug = known_bugs.catalogue()[mark.args[0]]
    if item.get_closest_marker("skip") or not bug.can_show(facts, item.stash[TARGET], True):
        return None
    return Result(item.nodeid, "not_checked", case=facts, known_bug=bug.id)
