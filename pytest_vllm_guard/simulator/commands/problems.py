"""Gathers what the simulated GPU met in all of a command's processes, and says it in words."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator

from pytest_vllm_guard.simulator.cuda import execution
from pytest_vllm_guard.simulator.cuda.log import CHILDREN_VARIABLE

_MOST_SHOWN = 10


@contextlib.contextmanager
def collecting(variables: dict[str, str]) -> Iterator[list[str]]:
    """Adds to the command's variables. The list has its sentences once this has ended."""
    sentences: list[str] = []
    with tempfile.NamedTemporaryFile("r", errors="replace") as file:
        variables[CHILDREN_VARIABLE] = f"{os.getpid()}:{file.name}"
        yield sentences
        sentences += map(_describe, list(dict.fromkeys(file.read().splitlines()))[:_MOST_SHOWN])


def _describe(line: str) -> str:
    kind, _, text = line.partition("\t")
    if kind == "refused":
        return f"a real GPU would refuse {text}"
    if kind == "ending":
        ending = execution.parse_ending(text)
        return f"{'a fault in a' if ending.kind == 'fault' else 'not checked:'} {ending.error()}"
    reasons = {
        "unmeasured": f"the simulated GPU does not measure {text}, so it gave NaN",
        "unmodelled": f"the simulated GPU does not model {text}",
        "escaped": f"torch launched its own {execution.short_name(text)}, which did not run",
    }
    return f"not checked: {reasons.get(kind, text)}"
