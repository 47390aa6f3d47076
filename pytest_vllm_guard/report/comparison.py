"""Finds what differs between two run records."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from pytest_vllm_guard.core.errors import Status
from pytest_vllm_guard.core.evidence import falls_short
from pytest_vllm_guard.deployment.description import Deployment
from pytest_vllm_guard.report.record import Result, RunRecord
from pytest_vllm_guard.report.verdict import (
    CHECK_PREFIX,
    Changes,
    Section,
    Verdict,
    cases,
    cause_of,
    describe_interruption,
    section,
)

REGRESSED = "Regressed"
NEWLY_FAILING = "Failing, and not checked before"
FIXED = "Fixed"
BOTH = "Failing on both"
NEWLY_UNCHECKED = "Newly not checked"
UNCHECKED = "Not checked on either"
ABSENT = "absent"

_TONES = {
    REGRESSED: "bad",
    NEWLY_FAILING: "bad",
    FIXED: "good",
    BOTH: "known",
    NEWLY_UNCHECKED: "unchecked",
    UNCHECKED: "unchecked",
}
_GIVEN = (f"{CHECK_PREFIX}-", f"{CHECK_PREFIX}VLLM_")


def compare(old: RunRecord, new: RunRecord) -> Verdict:
    after = {result.id: result for result in new.results}
    is_swept = new.complete and any(_is_of_a_sweep(result) for result in new.results)
    # A deployment has only the flags that it is given, and the cases that its settings allow.
    before = {
        result.id: result
        for result in old.results
        if result.id in after
        or not (result.id.startswith(_GIVEN) or (is_swept and _is_of_a_sweep(result)))
    }
    old_causes = {cause_of(result) for result in old.results if result.is_failing}
    sorted_out: dict[str, list[Result]] = defaultdict(list)
    for name in before | after:
        if placed := _place(before.get(name), after.get(name), old_causes):
            sorted_out[placed[0]].append(placed[1])
    sections = [
        section(title, tone, sorted_out[title], old if title == FIXED else new)
        for title, tone in _TONES.items()
        if sorted_out[title]
    ]
    compared = sum(
        result.is_checked and name in before and before[name].is_checked
        for name, result in after.items()
    )
    status, headline = _conclude(sorted_out, compared, old.complete and new.complete)
    changes = [each for each in _changes(old, new) if each.rows]
    caveats = list(_caveats(old, new, sections))
    return Verdict(status, headline, {"Old": old, "New": new}, caveats, sections, changes)


def _place(
    old: Result | None, new: Result | None, old_causes: set[str]
) -> tuple[str, Result] | None:
    was_checked = old is not None and old.is_checked
    if new is None:
        assert old is not None
        return (NEWLY_UNCHECKED, _unchecked(old, "not in the new run")) if was_checked else None
    if not new.is_checked:
        return NEWLY_UNCHECKED if was_checked else UNCHECKED, new
    if new.is_failing:
        if old and old.outcome == "passed":
            return REGRESSED, new
        if cause_of(new) in old_causes:
            return BOTH, new
        return REGRESSED if was_checked else NEWLY_FAILING, new
    if old is None or not was_checked:
        return None
    if falls_short(new.evidence, old.evidence, old.is_failing):
        how = "failed" if old.is_failing else "passed"
        reason = f"{how} with {old.evidence} evidence before, and passes with only {new.evidence}"
        return NEWLY_UNCHECKED, _unchecked(new, reason)
    return (FIXED, old) if old.is_failing else None


def _is_of_a_sweep(result: Result) -> bool:
    return result.of_deployment and not result.id.startswith(CHECK_PREFIX)


def _unchecked(result: Result, reason: str) -> Result:
    return Result(result.id, "not_checked", reason=reason, of_deployment=result.of_deployment)


def _conclude(
    sorted_out: Mapping[str, list[Result]], compared: int, are_complete: bool
) -> tuple[Status, str]:
    counts = {title: len(sorted_out[title]) for title in _TONES}
    failing = (*sorted_out[REGRESSED], *sorted_out[NEWLY_FAILING], *sorted_out[BOTH])
    found = [
        "The command line has problems on the new stack."
        * any(result.id.startswith(CHECK_PREFIX) for result in failing),
        f"{cases(counts[REGRESSED])} regressed." * bool(counts[REGRESSED]),
        f"{cases(counts[NEWLY_FAILING])} failed that had not been checked."
        * bool(counts[NEWLY_FAILING]),
    ]
    if any(found):
        return Status.FOUND, " ".join(filter(None, found))
    if not compared:
        return Status.NOT_CHECKED, "No case was checked in both runs."
    text = f"No regression in the {cases(compared)} checked on both"
    if counts[NEWLY_UNCHECKED]:
        return Status.NOT_CHECKED, f"{text}, but {cases(counts[NEWLY_UNCHECKED])} went unchecked."
    if not are_complete:
        return Status.NOT_CHECKED, f"{text}, but a run is incomplete."
    if any(each.of_deployment or each.is_harness_error for each in sorted_out[UNCHECKED]):
        return Status.NOT_CHECKED, f"{text}, but not all that is needed was checked."
    return Status.NOTHING_FOUND, f"{text}."


def _caveats(old: RunRecord, new: RunRecord, sections: list[Section]) -> Iterator[str]:
    for name, record in (("old", old), ("new", new)):
        if not record.complete:
            yield f"The {name} run {describe_interruption(record)}."
    real_before, real_after = (
        any(not gpu["simulated"] for gpu in record.gpus.values()) for record in (old, new)
    )
    if real_before != real_after:
        real, simulated = ("old", "new") if real_before else ("new", "old")
        yield (
            f"The {real} run was on hardware and the {simulated} one was SIMULATED, "
            "so a difference may be the simulation's."
        )
    elif old.gpus.keys() != new.gpus.keys():
        yield f"The GPU classes differ: {', '.join(old.gpus)} against {', '.join(new.gpus)}."
    if old.tier != new.tier:
        yield f"The tiers differ: {old.tier} against {new.tier}."
    fixed = (cause for each in sections if each.title == FIXED for cause in each.causes)
    for cause in fixed:
        bug = new.known_bugs.get(cause.results[0].known_bug or "")
        if bug and bug.status == "present":
            yield f"{cause.bug} is fixed in some cases, and still shows in others."


def _changes(old: RunRecord, new: RunRecord) -> Iterator[Changes]:
    yield _differences("Versions", old.stack, new.stack)
    pairs = [
        (old.deployments[name], new.deployments[name])
        for name in old.deployments
        if name in new.deployments
    ]
    if not pairs and old.deployments and new.deployments:
        pairs = [(next(iter(old.deployments.values())), next(iter(new.deployments.values())))]
    metrics: list[list[str]] = (
        [old.metrics, new.metrics] if old.metrics and new.metrics else [[], []]
    )
    for before, after in pairs[:1]:
        was, now = _settings(before), _settings(after)
        yield _differences("Resolved settings", was, now, only_shared=True)
        yield _differences(
            "Defaults of flags", before.flag_defaults, after.flag_defaults, only_shared=True
        )
        yield _gone("Flags that are gone", list(before.flag_defaults), list(after.flag_defaults))
        yield _gone("Variables that are gone", before.known_variables, after.known_variables)
        if before.metrics and after.metrics:
            metrics = [[*metrics[0], *before.metrics], [*metrics[1], *after.metrics]]
    yield _gone("Metrics that are gone", *metrics)
    added = _gone("Metrics that are new", *reversed(metrics))
    yield replace(added, rows=[(name, ABSENT, "present") for name, *_ in added.rows])


def _settings(deployment: Deployment) -> dict[str, Any]:
    memory = deployment.memory
    estimates = {"estimated GiB of KV cache": round(memory.kv_available)} if memory else {}
    return deployment.settings | estimates


def _differences(
    title: str, old: Mapping[str, Any], new: Mapping[str, Any], only_shared: bool = False
) -> Changes:
    names = [name for name in {**old, **new} if not only_shared or (name in old and name in new)]
    rows = [(name, str(old.get(name, ABSENT)), str(new.get(name, ABSENT))) for name in names]
    return Changes(title, [row for row in rows if row[1] != row[2]])


def _gone(title: str, old: list[str], new: list[str]) -> Changes:
    """Lists the names that only `old` has. An empty list means that its run stopped too early."""
    names = sorted(set(old) - set(new)) if new else []
    return Changes(title, [(name, "present", ABSENT) for name in names])
