"""Loads the failure families from families.toml."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from pytest_vllm_guard.core.toml import read_toml
from pytest_vllm_guard.triage import stacks
from pytest_vllm_guard.triage.faults import Weight
from pytest_vllm_guard.triage.scanner import any_of
from pytest_vllm_guard.triage.tracebacks import Raised

Step = str | dict[str, str]


@dataclass(frozen=True)
class Family:
    name: str
    title: str
    steps: list[Step]
    messages: list[str] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    other_refusals: list[str] = field(default_factory=list)
    start_exceptions: list[str] = field(default_factory=list)
    start_frames: list[str] = field(default_factory=list)
    serving_frames: list[str] = field(default_factory=list)
    exceptions: list[str] = field(default_factory=list)
    kernel: list[str] = field(default_factory=list)
    kernel_hints: list[str] = field(default_factory=list)
    explains: list[str] = field(default_factory=list)
    is_symptom: bool = False
    may_follow: bool = False
    ends_it: bool = False
    is_rehearsed: bool = False
    may_be_of_a_request: bool = False

    def advice(self, version: str | None, line: str = "") -> list[str]:
        """Returns the next steps for that release of vLLM, or for the newest if it is None."""
        steps = [each for each in self.steps if isinstance(each, str) or _suits(each, line)]
        return _for_release(steps + _EXPERIMENTS * self.is_symptom, version)


class Match(NamedTuple):
    family: Family
    weight: Weight


_DATA = read_toml(Path(__file__).with_name("families.toml"))
_EXPERIMENTS: list[Step] = _DATA["experiments"]
FAMILIES = {name: Family(name, **fields) for name, fields in _DATA["families"].items()}


def advice_on_an_exception(is_starting: bool, version: str | None) -> list[str]:
    return _for_release(_DATA["exception"]["starting" if is_starting else "serving"], version)


def _suits(step: dict[str, str], line: str) -> bool:
    is_excepted = "unless" in step and re.search(step["unless"], line)
    return bool(re.search(step.get("only", ""), line)) and not is_excepted


def _for_release(steps: list[Step], version: str | None) -> list[str]:
    release = Version(version or "9999")
    tables = ({"text": each} if isinstance(each, str) else each for each in steps)
    return [
        step["text"]
        for step in tables
        if Version(step.get("since", "0")) <= release < Version(step.get("before", "99999"))
    ]


def patterns(*kinds: str) -> tuple[str, ...]:
    return tuple(
        each for family in FAMILIES.values() for kind in kinds for each in getattr(family, kind)
    )


@functools.cache
def _compiled(kind: str) -> list[tuple[Family, re.Pattern[str]]]:
    return [
        (each, re.compile("|".join(found)))
        for each in FAMILIES.values()
        if (found := getattr(each, kind))
    ]


def family_by(kind: str, text: str) -> Family | None:
    """Finds the failure family whose patterns in the field `kind` match the text."""
    return next((family for family, pattern in _compiled(kind) if pattern.search(text)), None)


IN_A_SERVERS_LOG = patterns("messages", "hints")


def match_of_line(text: str) -> Match | None:
    # Python would try each family in turn, on each line of each traceback.
    if not any_of(IN_A_SERVERS_LOG).search(text.encode(errors="replace")):
        return None
    if family := family_by("messages", text):
        weight = Weight.ABORT if family.name == "abort" else Weight.UNEXPLAINED
        return Match(family, weight if family.is_symptom else Weight.CAUSE)
    return Match(family, Weight.HINT) if (family := family_by("hints", text)) else None


def match_of_exception(raised: Raised, is_starting: bool | None) -> Match | None:
    """Goes by the error's words, then by where it was raised. The stage is None if unknown."""
    if found := match_of_line(raised.message):
        return found
    clues = []
    if is_starting is not False and stacks.is_a_refusal(raised):
        clues.append(("refusals", raised.where))
    clues.append(("exceptions", str(raised)))
    if is_starting is not False:
        clues += [("start_exceptions", str(raised)), ("start_frames", raised.stack)]
    if not is_starting:
        clues.append(("serving_frames", raised.stack))
    if is_starting is not False and stacks.is_a_refusal(raised):
        clues.append(("other_refusals", f"{raised.message}\n{raised.statement}\n{raised.where}"))
    family = next(filter(None, (family_by(*each) for each in clues)), None)
    return Match(family, Weight.HINT) if family else None


def family_of_failure(text: str) -> Family | None:
    """Classifies a test's finding, which words an exception as triage does."""
    exception = re.sub(r"^engine died: ", "", text)
    found = match_of_line(text)
    return found.family if found else family_by("exceptions", exception)
