"""Loads the failure families from families.toml."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, field
from pathlib import Path

from packaging.version import Version

from pytest_vllm_guard.core.toml import read_toml

Step = str | dict[str, str]


@dataclass(frozen=True)
class Family:
    name: str
    title: str
    steps: list[Step]
    messages: list[str] = field(default_factory=list)
    exceptions: list[str] = field(default_factory=list)
    kernel: list[str] = field(default_factory=list)
    kernel_hints: list[str] = field(default_factory=list)
    explains: list[str] = field(default_factory=list)
    is_symptom: bool = False

    def advice(self, version: str | None) -> list[str]:
        """Returns the next steps for that release of vLLM, or for the newest if it is None."""
        release = Version(version or "9999")
        tables = (
            {"text": each} if isinstance(each, str) else each
            for each in self.steps + _EXPERIMENTS * self.is_symptom
        )
        return [
            step["text"]
            for step in tables
            if Version(step.get("since", "0")) <= release < Version(step.get("before", "99999"))
        ]


_DATA = read_toml(Path(__file__).with_name("families.toml"))
_EXPERIMENTS: list[Step] = _DATA["experiments"]
FAMILIES = {name: Family(name, **fields) for name, fields in _DATA["families"].items()}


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


def family_of_failure(text: str) -> Family | None:
    """Classifies a test's finding, which words an exception as triage does."""
    exception = re.sub(r"^engine died: ", "", text)
    return family_by("messages", text) or family_by("exceptions", exception)
