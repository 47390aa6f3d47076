"""Names each test so that the supervisor and its fork server mean the same one."""

from __future__ import annotations

import pytest

_KEY = pytest.StashKey[str]()
_COLLECTED = pytest.StashKey[dict[str, pytest.Item]]()


def remember(item: pytest.Item) -> None:
    """Names a test at collection, before plugins such as xdist change its id in one process."""
    collected = item.config.stash.setdefault(_COLLECTED, {})
    key = item.nodeid
    while key in collected:
        key += " again"
    item.stash[_KEY], collected[key] = key, item


def key_of(item: pytest.Item) -> str:
    return item.stash.get(_KEY, item.nodeid)


def tests_by_key(session: pytest.Session) -> dict[str, pytest.Item]:
    """Includes deselected tests, because a plugin may select differently in each process."""
    collected = session.config.stash.get(_COLLECTED, {})
    return collected | {key_of(item): item for item in session.items}
