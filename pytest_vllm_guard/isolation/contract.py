"""What isolation needs to be told. It knows nothing about GPUs itself."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import pytest


@dataclass(frozen=True)
class Placement:
    """How one test is to be isolated."""

    reuse: bool
    environment: Hashable = None
    """Tests with equal values share a fork server."""
    default_timeout: float | None = None
    """The limit when pytest-timeout has none."""
    branch: Hashable = None
    """Tests with equal values are forked from one branch of their fork server.

    See `prepare_branch`. Of the tests that share a fork server, all have a value or none has.
    """


class Environments(Protocol):
    """Prepares the processes that a test runs in."""

    def variables(self, item: pytest.Item | None) -> dict[str, str]:
        """In the supervisor: all variables of the fork server of this test, or of plain tests."""

    def compile_cache(self, item: pytest.Item) -> Path | None:
        """In the supervisor: where another process may compile what this test waits for."""

    def occupy(self, item: pytest.Item, say: Callable[[str], None]) -> AbstractContextManager[None]:
        """In the supervisor: reserves what the test's process needs, for as long as it lives."""

    def is_awaited(self, item: pytest.Item) -> bool:
        """In the supervisor: whether another worker waits for what is held."""

    def prepare_fork_server(self, item: pytest.Item) -> None:
        """In the fork server, once: do the slow imports that every test process would repeat."""

    def prepare_branch(self, item: pytest.Item) -> None:
        """In a branch of the fork server: builds what each of its test processes will inherit."""

    def fork_hazard(self) -> str | None:
        """In a fork of the fork server: why such a process cannot run tests, if it cannot."""

    def prepare_process(self, item: pytest.Item) -> None:
        """In a test process, before its first test. A SetupError stops the run."""
