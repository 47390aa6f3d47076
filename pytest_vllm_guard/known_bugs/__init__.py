"""Reads public bugs from one TOML file each, and finds those that explain a failure."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from pathlib import Path

from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.core.toml import read_toml
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.known_bugs.bug import Facts, KnownBug, Versions

__all__ = ["KnownBug", "catalogue", "identify", "in_log", "unexplained"]


@functools.cache
def catalogue() -> dict[str, KnownBug]:
    files = sorted(Path(__file__).parent.glob("*.toml"))
    return {path.stem: KnownBug(path.stem, **read_toml(path)) for path in files}


def identify(
    facts: Facts, gpu: GpuTarget, finding: Finding, versions: Versions, expected: str | None = None
) -> KnownBug | None:
    """Names a known bug only if known bugs explain every symptom of the failure.

    It prefers `expected`, whose own test this is, then one that explains how the test ended, then
    one with an exact symptom, then the narrowest. A bug with no fix makes an xfail, so it is named
    only if such bugs explain everything.
    """
    present = _present(facts, gpu, finding, versions, expected)
    if _left_by(present, facts, finding):
        return None
    if _left_by([bug for bug in present if not bug.fixed_in], facts, finding):
        present = [bug for bug in present if bug.fixed_in]

    def likelihood(bug: KnownBug) -> tuple[bool, bool, bool, int]:
        return (
            bug.id == expected,
            finding.parts[0] in bug.explained(finding, facts),
            any(bug.has_symptom(each, facts, must_be_exact=True) for each in finding.parts),
            len(bug.conditions(facts) or ()),
        )

    return max(present, key=likelihood)


def unexplained(
    facts: Facts, gpu: GpuTarget, finding: Finding, versions: Versions, expected: str | None = None
) -> list[Finding]:
    return _left_by(_present(facts, gpu, finding, versions, expected), facts, finding)


def _present(
    facts: Facts, gpu: GpuTarget, finding: Finding, versions: Versions, expected: str | None
) -> list[KnownBug]:
    def is_present(bug: KnownBug) -> bool:
        is_own_test, is_fixed = bug.id == expected, bug.is_fixed_in(versions)
        if bug.came_after(versions) or (is_fixed and not is_own_test):
            return False
        # A crash loses a scenario's facts, so the test's marker is trusted for the missing ones.
        return bug.can_show(facts, gpu, trusts_missing_facts=is_own_test) and any(
            bug.has_symptom(symptom, facts, must_be_exact=is_fixed) for symptom in finding.parts
        )

    return list(filter(is_present, catalogue().values()))


def _left_by(bugs: Sequence[KnownBug], facts: Facts, finding: Finding) -> list[Finding]:
    explained = {each for bug in bugs for each in bug.explained(finding, facts)}
    return [each for each in finding.parts if each not in explained]


def in_log(family: str, text: str) -> list[KnownBug]:
    bugs = (bug for bug in catalogue().values() if bug.log.get("family") == family)
    return [bug for bug in bugs if re.search(bug.log["pattern"], text)]
