"""Describes the roles of an input that starts several servers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.deployment.description import ServeCommand


class NoServerChosen(SetupError):
    """The input has servers, and the user must say which is meant."""


@dataclass(frozen=True)
class Role:
    number: int
    """As `--server`, this chooses it."""
    name: str
    """No other role has this name, and it is fit to be part of a file's name."""
    place: str
    command: Callable[[], ServeCommand]
    """This raises a SetupError if its command cannot be known."""


class SeveralRoles(NoServerChosen):
    """A command that can judge each of them need not ask the user."""

    def __init__(self, message: str, roles: list[Role]) -> None:
        super().__init__(message)
        self.roles = roles
