"""Describes what a search on one engine did."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

PROPERTY = "guard_search"
PASSED = "passed"


@dataclass
class Find:
    cause: str
    text: str
    actions: list[str]
    """These are the lines of its smallest scenario."""
    ingredients: list[str]
    """That scenario needs these verbs and options."""
    seconds: float
    """The search had run so long when it first met this."""
    known_bug: str | None = None
    is_excused: bool = False
    count: int = 1
    is_ours: bool = False
    """It is a harness error, which says nothing of vLLM."""

    def stands_for(self, cause: str, ingredients: Iterable[str]) -> bool:
        """Whether a scenario with these ingredients has only met this find again."""
        has_all = set(self.ingredients).issubset(ingredients)
        return self.cause == cause and (bool(self.known_bug) or has_all)


@dataclass
class Searched:
    outcomes: dict[str, int] = field(default_factory=dict)
    reached: dict[str, int] = field(default_factory=dict)
    """The scenarios that passed used each mechanism so often."""
    states: int = 0
    seconds: float = 0
    digest: int = 0
    """This is a checksum of the steps and tokens of the scenarios that passed."""
    declined: str = ""
    """This is the reason for the first scenario that was not checked."""
    cut_short: str = ""
    """This failure left an engine that cannot be forked unfit for more scenarios."""
    finds: list[Find] = field(default_factory=list)
