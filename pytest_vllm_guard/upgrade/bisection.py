"""Chooses the releases to try between two that differ, and says what they show."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pytest_vllm_guard.core.errors import Status
from pytest_vllm_guard.upgrade.attempts import Attempt, Outcome
from pytest_vllm_guard.upgrade.installer import Release
from pytest_vllm_guard.upgrade.steps import say

_DECISIVE = (Outcome.SAME, Outcome.PASSES)


@dataclass
class Bisection:
    releases: list[Release]
    """The oldest is the first."""
    seen: dict[Release, Attempt]
    """From the start, it has both ends."""
    guess: str | None = None
    """This version is tried first, and then the one before it."""

    @property
    def ends(self) -> tuple[Attempt, Attempt]:
        return self.seen[self.releases[0]], self.seen[self.releases[-1]]

    @property
    def ends_differ(self) -> bool:
        return {each.outcome for each in self.ends} == {*_DECISIVE}

    @property
    def span(self) -> list[Release]:
        """The change lies after the first of these, and no later than the last."""
        before, after = (each.outcome for each in self.ends)
        outcomes = [each in self.seen and self.seen[each].outcome for each in self.releases]
        last = outcomes.index(after)
        first = max(index for index in range(last) if outcomes[index] == before)
        return self.releases[first : last + 1]

    @property
    def untried(self) -> list[Release]:
        return [each for each in self.span if each not in self.seen] if self.ends_differ else []

    def choose(self) -> Release:
        """One that is installed may be off the middle, since a run costs less than a download."""
        left = self.untried
        pairs = (e for e in itertools.pairwise(self.releases) if e[1].version == self.guess)
        if guessed := [each for each in next(pairs, ()) if each in left]:
            return guessed[-1]
        margin = len(left) // 4
        near = [each for each in left[margin : len(left) - margin] if each.folder.exists()]
        return min(near or left, key=lambda each: abs(2 * left.index(each) + 1 - len(left)))

    def run(self, attempt: Callable[[Release], Attempt]) -> None:
        while left := len(self.untried):
            say(f"Releases left: {left}; runs, if none is skipped: about {left.bit_length()}")
            release = self.choose()
            self.seen[release] = attempt(release)
            say(f"{release}: {self.seen[release]}")

    def lines(self) -> Iterator[str]:
        return (f"{each}: {self.seen[each]}" for each in self.releases if each in self.seen)

    def answer(self) -> tuple[Status, str]:
        if not self.ends_differ:
            return self._why_there_is_none()
        before, *skipped, after = self.span
        change = "goes away" if self.seen[before].outcome == Outcome.SAME else "appears"
        if not skipped:
            return Status.NOTHING_FOUND, f"The failure {change} in {after}."
        listed = ", ".join(each.version for each in skipped)
        return Status.NOT_CHECKED, (
            f"The failure {change} after {before}, and no later than {after.version}. "
            f"The releases between them were skipped: {listed}."
        )

    def _why_there_is_none(self) -> tuple[Status, str]:
        match sorted(each.outcome.name for each in self.ends):
            case ["PASSES", "PASSES"]:
                problem = "Both ends pass, so there is no failure to look for"
            case ["SAME", "SAME"]:
                problem = "Both ends have this failure; give a wider range"
            case ["OTHER", "SAME"]:
                problem = "The ends fail in two ways; move one of them to a release that passes"
            case _:
                problem = "An end says nothing of the failure; see to its reason, or move it"
                return Status.NOT_CHECKED, f"{problem}."
        return Status.BAD_INPUT, f"{problem}."
