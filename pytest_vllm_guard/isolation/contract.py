"""The interface through which the plugin configures isolation, which knows nothing of GPUs."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import pytest

RETIRES_ITS_PROCESS = pytest.StashKey[bool]()
"""A test that has this by its teardown is the last of its process, though it has not failed."""


@dataclass(frozen=True)
class Placement:
    """How one test is to be isolated."""

    reuse: bool
    environment: Hashable = None
    """Tests with equal values share a fork server."""
    default_timeout: float | None = None
    """This limit applies when pytest-timeout has none."""
    branch: Hashable = None
    """Tests with equal values are forked from one branch of their fork server.

    See `prepare_branch`. Of the tests that share a fork server, all have a value or none has.
    """


class Environments(Protocol):
    """Prepares the processes that a test runs in."""

    def variables(self, item: pytest.Item | None) -> dict[str, str]:
        """In the supervisor: returns all environment variables for this test's fork server.

        With no item, it returns those for tests that need no environment of their own.
        """

    def compile_cache(self, item: pytest.Item) -> Path | None:
        """In the supervisor: returns the folder where another worker may compile for this test."""

    def occupy(self, item: pytest.Item, say: Callable[[str], None]) -> AbstractContextManager[None]:
        """In the supervisor: reserves what the test's process needs, for as long as it lives."""

    def is_awaited(self, item: pytest.Item) -> bool:
        """In the supervisor: says whether another worker waits for what `occupy` reserved."""

    def prepare_fork_server(self, item: pytest.Item) -> None:
        """In the fork server, once: does the slow imports that test processes would repeat."""

    def prepare_branch(self, item: pytest.Item) -> None:
        """In a branch of the fork server: builds what each of its test processes will inherit."""

    def fork_hazard(self) -> str | None:
        """In a trial fork of the fork server: says why a fork cannot run tests, if it cannot."""

    def prepare_process(self, item: pytest.Item) -> None:
        """In a test process: prepares it for its first test. A SetupError stops the run."""
