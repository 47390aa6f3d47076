"""Describes one known bug: where it can show, on which releases, and what it looks like."""

from __future__ import annotations

import functools
import itertools
import json
import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.version import Version

from pytest_vllm_guard.core.evidence import CONTRACT, Evidence
from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.hardware.gpus import GpuTarget

FACT_IN_A_PATTERN = re.compile(r"\$\{(\w+)\}")

RELEASES = Path(__file__).with_name("releases.json")
"""ci.maintain.prove_bugs copies each package's releases here from the index, the oldest first."""

REHEARSAL = "rehearsal"
"""A rehearsal's facts have this as their `driver`."""

Facts = Mapping[str, Any]
Versions = Mapping[str, str]


@dataclass(frozen=True)
class KnownBug:
    id: str
    title: str
    package: str
    trigger: str
    effect: str
    seen_in: str
    """The bug's test shows it on this release of the package."""
    symptoms: list[dict[str, Any]]
    """A failure must have one of these. Each has patterns, as `_fits` says.

    One that is no failed check has its finding's `kind`.
    One that has a `scenario` of its own shows only there.
    One that `is_vague` could have another cause, so it never shows that a fixed bug has come back.
    """
    scenario: dict[str, Any] | None = None
    """All must match. Each maps a fact of the case to a value, a list, or `min` and `max`.

    A limit is a number, or the name of another fact. Without this, only a rehearsal shows the bug.
    """
    rehearsal: dict[str, Any] | None = None
    """These are like `scenario`, on the facts of a rehearsal. Without them, none shows the bug."""
    consequences: list[str | dict[str, Any]] = field(default_factory=list)
    """The bug explains a failed check that has one of these patterns, but only after a symptom."""
    forerunners: list[str | dict[str, Any]] = field(default_factory=list)
    """These are like consequences, but come before a symptom."""
    kernel_family: str | None = None
    """Only this kernel family's cases can show the bug. It is None for a bug of the engine."""
    links: list[str] = field(default_factory=list)
    hardware: list[str] = field(default_factory=list)
    """These are GPU classes or generations. An empty list means all."""
    absent_in: str | None = None
    """The bug came after this release, on which its test passes."""
    last_failing: str | None = None
    """Of a bug with a fix, this is the newest release on which it was seen."""
    fixed_in: str | None = None
    unproven: str | None = None
    """If no run has shown that `fixed_in` is right, this says why."""
    in_kernel: bool = False
    """It shows only where kernels run, so a host-only pass says nothing about it."""
    is_race: bool = False
    """A real GPU may get away with it. A simulated one shows it."""
    divides_by_zero: bool = False
    """Only x86 traps on that. Arm's integer division gives 0, so a pass there says nothing."""
    log: dict[str, str] = field(default_factory=dict)
    """Triage matches on a failure `family`, and a `pattern` for the deciding line and its frame."""

    def conditions(self, facts: Facts) -> dict[str, Any] | None:
        """Returns its conditions on a case of this kind, or None if no such case shows it."""
        if is_rehearsal(facts):
            return self.rehearsal
        return self.scenario if facts.get("kernel_family") == self.kernel_family else None

    def can_show(self, facts: Facts, gpu: GpuTarget, trusts_missing_facts: bool = False) -> bool:
        on_this_gpu = not self.hardware or not gpu.markers.isdisjoint(self.hardware)
        if (conditions := self.conditions(facts)) is None:
            return False
        known = {k: v for k, v in conditions.items() if k in facts or not trusts_missing_facts}
        return on_this_gpu and _holds(known, facts)

    def has_symptom(self, symptom: Finding, facts: Facts, must_be_exact: bool = False) -> bool:
        return any(
            own.get("kind", "check") == symptom.kind
            and _holds(own.get("scenario", {}), facts)
            and _fits(own, symptom, facts)
            for own in self.symptoms
            if not (must_be_exact and own.get("is_vague"))
        )

    def explained(self, finding: Finding, facts: Facts) -> list[Finding]:
        """Returns the symptoms of a failure that this bug accounts for."""
        symptoms = finding.parts_in_order
        own = [index for index, each in enumerate(symptoms) if self.has_symptom(each, facts)]

        def is_related(index: int, symptom: Finding) -> bool:
            patterns = [
                *(self.consequences if index > own[0] else ()),
                *(self.forerunners if index < own[-1] else ()),
            ]
            return symptom.kind == "check" and any(_fits(each, symptom, facts) for each in patterns)

        return [s for i, s in enumerate(symptoms) if own and (i in own or is_related(i, s))]

    def is_fixed_in(self, versions: Versions) -> bool:
        installed = versions.get(self.package)
        return bool(installed and self.fixed_in and Version(installed) >= Version(self.fixed_in))

    @property
    def is_bisected(self) -> bool:
        """Whether it was seen to fail on one release, and to pass on the very next."""
        neighbours = set(itertools.pairwise(_releases()[self.package]))
        return (self.last_failing, self.fixed_in) in neighbours and not self.unproven

    def came_after(self, versions: Versions) -> bool:
        if not (self.absent_in and self.package in versions):
            return False
        return Version(Version(versions[self.package]).public) <= Version(self.absent_in)

    def is_shown_fixed(
        self, facts: Facts, gpu: GpuTarget, evidence: Evidence, versions: Versions
    ) -> bool:
        """Whether a pass of its test says so. The run must have been able to show the bug."""
        installed = versions.get(self.package)
        is_too_old = installed is None or Version(installed) < Version(self.seen_in)
        is_hidden = (
            (self.in_kernel and (evidence == CONTRACT or not evidence.has_numbers))
            or (self.is_race and not gpu.simulated)
            or (self.divides_by_zero and platform.machine() != "x86_64")
            # An engine that runs freely has its own timing, and its state is not checked.
            or (self.kernel_family is None and facts.get("driver") not in ("stepped", REHEARSAL))
        )
        return self.can_show(facts, gpu) and not is_too_old and not is_hidden

    def advice(self, versions: Versions) -> str:
        if self.fixed_in is None:
            return "no release has a fix"
        if self.is_fixed_in(versions):
            return f"{self.package} {self.fixed_in} fixed it, so it has come back"
        doubt = f" (not bisected: it was last seen on {self.last_failing})"
        return f"move to {self.package} {self.fixed_in} or later{'' if self.is_bisected else doubt}"


@functools.cache
def _releases() -> dict[str, list[str]]:
    listed: dict[str, list[str]] = json.loads(RELEASES.read_text())
    return listed


def is_rehearsal(facts: Facts) -> bool:
    return facts.get("driver") == REHEARSAL


def _fits(wanted: str | Mapping[str, Any], part: Finding, facts: Facts) -> bool:
    """Each pattern must cover the whole of its text. `${fact}` stands for any value of that fact.

    Words that are not ours have a `pattern`. Ours have patterns for the `code`, and maybe for
    `values` and the frame `where`. Such a symptom has no clues, unless `clues` says which.
    """

    def values_of(name: re.Match[str]) -> str:
        fact = facts.get(name[1], [])
        values = [re.escape(str(each)) for each in (fact if isinstance(fact, list) else [fact])]
        return f"(?:{'|'.join(values) or '(?!)'})"

    def covers(pattern: str, text: str) -> bool:
        return bool(re.fullmatch(FACT_IN_A_PATTERN.sub(values_of, pattern), text))

    if isinstance(wanted, str) or "pattern" in wanted:
        return covers(wanted if isinstance(wanted, str) else wanted["pattern"], str(part))
    symptom, values = part.symptoms[0], wanted.get("values", {})
    return (
        covers(wanted["code"], symptom.code)
        and covers(wanted.get("clues", ""), " ".join(symptom.clues))
        and covers(wanted.get("where", ".*"), part.where)
        and all(covers(pattern, symptom.values.get(name, "")) for name, pattern in values.items())
    )


def _holds(scenario: Mapping[str, Any], facts: Facts) -> bool:
    return all(
        name in facts and _satisfies(facts[name], condition, facts)
        for name, condition in scenario.items()
    )


def _satisfies(fact: Any, condition: Any, facts: Facts) -> bool:
    if isinstance(fact, list):
        return any(_satisfies(each, condition, facts) for each in fact)
    if isinstance(condition, dict):
        limits = (condition.get(end, fact) for end in ("min", "max"))
        low, high = (facts[each] if isinstance(each, str) else each for each in limits)
        return fact is not None and low <= fact <= high
    return fact in condition if isinstance(condition, list) else bool(fact == condition)
