"""Gathers what the simulated GPU met in all of a command's processes, and says it in words."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

from pytest_vllm_guard.core.errors import Status
from pytest_vllm_guard.simulator.cuda import execution
from pytest_vllm_guard.simulator.cuda.log import CHILDREN_VARIABLE

_MOST_SHOWN = 10
_WORST_FIRST = (Status.FOUND, Status.NOT_CHECKED, Status.NOTHING_FOUND)


@dataclass(frozen=True)
class Problem:
    status: Status
    text: str


@contextlib.contextmanager
def collecting(variables: dict[str, str]) -> Iterator[list[Problem]]:
    """Adds to the command's variables. Once this has ended, the list has the worst problems."""
    met: list[Problem] = []
    with tempfile.NamedTemporaryFile("r", errors="replace") as file:
        variables[CHILDREN_VARIABLE] = f"{os.getpid()}:{file.name}"
        yield met
        every = map(_parse, dict.fromkeys(file.read().splitlines()))
        met += sorted(every, key=lambda each: _WORST_FIRST.index(each.status))[:_MOST_SHOWN]


def _parse(line: str) -> Problem:
    kind, _, text = line.partition("\t")
    if kind == "refused":
        return Problem(Status.FOUND, f"a real GPU would refuse {text}")
    if kind == "unmeasured":
        note = f"the simulated GPU does not measure {text}, so it gave NaN"
        return Problem(Status.NOTHING_FOUND, note)
    if kind == "ending":
        ending = execution.parse_ending(text)
        if ending.kind == "fault":
            return Problem(Status.FOUND, f"a fault in a {ending.error()}")
        text = str(ending.error())
    elif kind == "unmodelled":
        text = f"the simulated GPU does not model {text}"
    elif kind == "escaped":
        text = f"torch launched its own {execution.short_name(text)}, which did not run"
    return Problem(Status.NOT_CHECKED, f"not checked: {text}")
