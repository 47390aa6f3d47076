"""Reads public bugs from one TOML file each, and matches them on scenario and symptom."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from packaging.version import Version

from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.core.toml import read_toml
from pytest_vllm_guard.hardware.gpus import GpuTarget


@dataclass(frozen=True)
class KnownBug:
    id: str
    title: str
    package: str
    trigger: str
    effect: str
    seen_in: str
    """The bug's test shows it on this release of the package."""
    symptoms: list[dict[str, str]]
    """One of these must match. Each has a finding's `kind`, and a `pattern` for its text."""
    scenario: dict[str, Any]
    """All must match. Each maps a fact of the case to a value, a list, or `min` and `max`."""
    kernel_family: str | None = None
    """Only this kernel family's cases can show the bug. It is None for a bug of the engine."""
    links: list[str] = field(default_factory=list)
    hardware: list[str] = field(default_factory=list)
    """These are GPU classes or generations. An empty list means all."""
    fixed_in: str | None = None
    unproven: str | None = None
    """If no run has shown that `fixed_in` is right, this says why."""
    in_kernel: bool = False
    """It shows only where kernels run, so a host-only pass says nothing about it."""
    is_vague: bool = False
    """Its symptom could have any cause, so after the fix only its own test names it."""
    log: dict[str, str] = field(default_factory=dict)
    """Triage matches on a failure `family`, and a `pattern` for the deciding line and its frame."""

    def can_show(self, facts: Mapping[str, Any], gpu: GpuTarget) -> bool:
        on_this_gpu = not self.hardware or not gpu.markers.isdisjoint(self.hardware)
        is_of_this_family = facts.get("kernel_family") == self.kernel_family
        return (
            on_this_gpu
            and is_of_this_family
            and all(
                name in facts and _satisfies(facts[name], condition)
                for name, condition in self.scenario.items()
            )
        )

    def has_symptom(self, finding: Finding) -> bool:
        return any(
            symptom["kind"] == finding.kind and re.search(symptom["pattern"], str(finding))
            for symptom in self.symptoms
        )

    def is_fixed_in(self, versions: Mapping[str, str]) -> bool:
        installed = versions.get(self.package)
        return bool(installed and self.fixed_in and Version(installed) >= Version(self.fixed_in))

    def advice(self, versions: Mapping[str, str]) -> str:
        if self.fixed_in is None:
            return "no release has a fix"
        if self.is_fixed_in(versions):
            return f"{self.package} {self.fixed_in} fixed it, so it has come back"
        return f"move to {self.package} {self.fixed_in} or later"


@functools.cache
def catalogue() -> dict[str, KnownBug]:
    files = sorted(Path(__file__).parent.glob("*.toml"))
    return {path.stem: KnownBug(path.stem, **read_toml(path)) for path in files}


def identify(
    facts: Mapping[str, Any],
    gpu: GpuTarget,
    finding: Finding,
    versions: Mapping[str, str],
    expected: str | None = None,
) -> KnownBug | None:
    """Finds the matching bug. It prefers `expected`, then an unfixed bug, then the narrowest."""

    def matches(bug: KnownBug) -> bool:
        if bug.is_vague and bug.id != expected and bug.is_fixed_in(versions):
            return False
        # A crash loses a scenario's facts, so the test's marker is trusted for the missing ones.
        scenario = {k: v for k, v in bug.scenario.items() if k in facts or bug.id != expected}
        return replace(bug, scenario=scenario).can_show(facts, gpu) and bug.has_symptom(finding)

    def likelihood(bug: KnownBug) -> tuple[bool, bool, int]:
        return bug.id == expected, not bug.is_fixed_in(versions), len(bug.scenario)

    return max(filter(matches, catalogue().values()), key=likelihood, default=None)


def in_log(family: str, text: str) -> list[KnownBug]:
    bugs = (bug for bug in catalogue().values() if bug.log.get("family") == family)
    return [bug for bug in bugs if re.search(bug.log["pattern"], text)]


def _satisfies(fact: Any, condition: Any) -> bool:
    if isinstance(fact, list):
        return any(_satisfies(each, condition) for each in fact)
    if isinstance(condition, dict):
        return fact is not None and condition.get("min", fact) <= fact <= condition.get("max", fact)
    return fact in condition if isinstance(condition, list) else bool(fact == condition)
