"""Gives the failures of scenarios a key that is equal for those with one cause."""

from __future__ import annotations

import re
from collections.abc import Sequence

from pytest_vllm_guard.core.findings import Finding, without_numbers
from pytest_vllm_guard.datatypes.engines import Action

_TELLING_VALUES = ("error", "kernel", "counter", "holder")
_REQUESTS_NAME = re.compile(r"'\w{1,4}(-\w{8})?\+*'")
_ALWAYS_THERE = {"add", "step", "wait", "finish", "max_tokens"}


def cause_of(finding: Finding, unexplained: Sequence[Finding]) -> str:
    """It goes by the earliest symptom that no known bug explains."""
    first = next((e for e in finding.parts_in_order if e in unexplained), finding.parts[0])
    symptom = first.symptoms[0]
    values = [symptom.values.get(name, "") for name in _TELLING_VALUES]
    words = " ".join(filter(None, [symptom.code or symptom.text, *symptom.clues, *values]))
    return without_numbers(_REQUESTS_NAME.sub("a request", words))


def ingredients_of(actions: Sequence[Action]) -> set[str]:
    """A wrong token has many causes. What its smallest scenario needs tells them apart."""
    return {name for each in actions for name in (each.verb, *each.options)} - _ALWAYS_THERE
