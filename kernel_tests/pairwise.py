"""Chooses few combinations that still contain every pair of values."""

from __future__ import annotations

import itertools
import operator
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

_TRIES = 8


def cover_pairs(
    axes: Mapping[str, Sequence[Any]], allowed: Callable[[dict[str, Any]], bool] = lambda _: True
) -> Iterator[dict[str, Any]]:
    """Picks rows greedily, the same on every run. It skips a pair that no allowed row has.

    It uses only `random.random`, whose sequence Python keeps from release to release.
    """
    names = list(axes)
    sizes = [len(axes[name]) for name in names]
    if 0 in sizes:
        return
    couples = list(itertools.combinations(range(len(names)), 2))
    missing = {(a, i, b, j) for a, b in couples for i in range(sizes[a]) for j in range(sizes[b])}
    chance = random.Random(0)

    def values(row: list[int]) -> dict[str, Any]:
        return dict(zip(names, map(operator.getitem, axes.values(), row), strict=True))

    def pairs(row: list[int]) -> set[tuple[int, int, int, int]]:
        return {(a, row[a], b, row[b]) for a, b in couples}

    def rows_with(a: int, i: int, b: int, j: int) -> Iterator[list[int]]:
        for _ in range(40 * _TRIES):
            row = [int(chance.random() * size) for size in sizes]
            row[a], row[b] = i, j
            if allowed(values(row)):
                yield row

    for pair in sorted(missing, key=lambda pair: (-sizes[pair[0]] * sizes[pair[2]], pair)):
        if pair in missing and (rows := list(itertools.islice(rows_with(*pair), _TRIES))):
            best = max(rows, key=lambda row: len(pairs(row) & missing))
            missing -= pairs(best)
            yield values(best)
