"""A pytest plugin for survey.py, which keeps the smallest case of each file's first functions."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Generator
from typing import Any

import pytest

_FUNCTIONS_A_FILE = 3


def size_of(value: Any) -> float:
    """Takes the logarithm of the product of all numbers among a case's parameters."""
    if isinstance(value, list | tuple):
        return sum(map(size_of, value))
    is_size = isinstance(value, int) and not isinstance(value, bool)
    return math.log1p(abs(value)) if is_size else 0


@pytest.hookimpl(wrapper=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> Generator[None]:
    """Cases are dropped here, since some functions have tens of thousands."""
    yield
    if any(f"::{metafunc.definition.name}[" in each for each in metafunc.config.args):
        return  # the command line names its case
    calls = metafunc._calls
    calls[:] = sorted(calls, key=lambda call: size_of(list(call.params.values())))[:1]


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    seen: Counter[object] = Counter()

    def is_kept(item: pytest.Item) -> bool:
        seen[item.path] += 1
        return seen[item.path] <= _FUNCTIONS_A_FILE

    items[:] = filter(is_kept, items)
