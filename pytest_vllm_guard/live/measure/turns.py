"""Takes one or two servers through a stage, a step of each at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked


def take_turns(runs: Sequence[Iterator[str]], say: Callable[[str], None]) -> list[Exception | None]:
    """Returns what ended each run. The lead changes with each round, so a trend favours neither."""
    endings: list[Exception | None] = [None] * len(runs)
    going, said = list(range(len(runs))), None
    while going:
        about_to = said
        for place in tuple(going):
            try:
                about_to = next(runs[place])
            except StopIteration:
                going.remove(place)
            except (CheckFailed, NotChecked) as ending:
                endings[place] = ending
                going.remove(place)
        if about_to and about_to != said:
            say(said := about_to)
            going.reverse()
    return endings
