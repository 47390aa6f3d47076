"""Gathers what the simulated GPU met in all of a command's processes, and says it in words."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

from pytest_vllm_guard.core.errors import Status
from pytest_vllm_guard.simulator.cuda import execution, log

_MOST_SHOWN = 10
_WORST_FIRST = (Status.FOUND, Status.NOT_CHECKED, Status.NOTHING_FOUND)


class Problem(NamedTuple):
    status: Status
    code: str
    text: str


@contextlib.contextmanager
def collecting(variables: dict[str, str]) -> Iterator[list[Problem]]:
    """Adds to the command's variables. Once this has ended, the list has the worst problems."""
    met: list[Problem] = []
    with tempfile.NamedTemporaryFile("r", errors="replace") as file:
        variables[log.CHILDREN_VARIABLE] = f"{os.getpid()}:{file.name}"
        yield met
        every = map(_parse, dict.fromkeys(file.read().splitlines()))
        met += sorted(every, key=lambda each: _WORST_FIRST.index(each.status))[:_MOST_SHOWN]


def _parse(line: str) -> Problem:
    kind, _, text = line.partition("\t")
    if kind == "refused":
        return Problem(Status.FOUND, kind, f"a real GPU would refuse {text}")
    if kind == "unmeasured":
        note = f"the simulated GPU does not measure {text}, so it gave NaN"
        return Problem(Status.NOTHING_FOUND, kind, note)
    if kind == "ending":
        ending = execution.parse_ending(text)
        text, code = str(ending.error()), ending.kind
        if ending.is_the_kernels_fault:
            return Problem(Status.FOUND, code, f"a fault in a {text}")
    else:
        text, code = log.parse_gap(kind, text)
    return Problem(Status.NOT_CHECKED, code, f"not checked: {text}")
