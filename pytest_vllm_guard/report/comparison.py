"""Pairs the results of two run records, and judges each change."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from pytest_vllm_guard.core.evidence import falls_short
from pytest_vllm_guard.engine.judgements import MISSING
from pytest_vllm_guard.engine.start.settlement import obstacle
from pytest_vllm_guard.report import green, lost_checks, miniature_changes
from pytest_vllm_guard.report.changes import changes_between
from pytest_vllm_guard.report.failures import fails_as_before, is_broken
from pytest_vllm_guard.report.green import cases
from pytest_vllm_guard.report.measured import verdicts
from pytest_vllm_guard.report.measured.results import passed
from pytest_vllm_guard.report.migration import in_common_terms
from pytest_vllm_guard.report.reach import Reach
from pytest_vllm_guard.report.record import (
    BOTH_MINIATURES,
    CHECK_PREFIX,
    MEASURE_PREFIX,
    MINIATURE,
    REHEARSAL_PREFIX,
    Result,
    RunRecord,
)
from pytest_vllm_guard.report.verdict import Decision, Section, Verdict, section

REGRESSED = "Regressed"
NEWLY_FAILING = "Failing, and not checked before"
ALREADY_BROKEN = "Already broken on the old stack"
FIXED = "Fixed"
BOTH = "Failing on both"
NEWLY_UNCHECKED = "Newly not checked"
BROKEN = "Broken on both, with no verdict on vLLM"
UNCHECKED = "Not checked on either"

_TONES = {
    REGRESSED: "bad",
    NEWLY_FAILING: "bad",
    ALREADY_BROKEN: "bad",
    FIXED: "good",
    BOTH: "known",
    BROKEN: "unchecked",
    NEWLY_UNCHECKED: "unchecked",
    UNCHECKED: "unchecked",
}
_GIVEN = tuple(CHECK_PREFIX + start for start in ("-", "VLLM_", MISSING))


def compare(old: RunRecord, new: RunRecord, limits: verdicts.Tolerances | None = None) -> Verdict:
    """If the new run rehearsed a deployment, only the cases that it reaches are judged."""
    measured = verdicts.judge(old.measurement, new.measurement, limits or verdicts.Tolerances())
    standard = [passed(each.id.removeprefix(MEASURE_PREFIX)) for each in measured.results]
    between = miniature_changes.results_of(old, new)
    standard += [replace(each, outcome="passed", finding=None) for each in between]
    old = replace(old, results=old.results + standard)
    new = replace(new, results=new.results + measured.results + between)
    after = {result.id: result for result in new.results}
    before = _to_be_matched(old, new)
    names = list(before | after)
    unreached = _unreached(before, after, old, new) if new.has_rehearsal else set()
    reached = [name for name in names if name not in unreached]
    sorted_out = _sort_out(reached, before, after, new)
    sections = _sections(sorted_out, old, new)
    on_both = {
        name
        for name in reached
        if name in before and name in after and before[name].is_checked and after[name].is_checked
    }
    on_both -= {result.id for result in sorted_out[BROKEN]}
    judged = [result for result in new.results if result.id not in unreached]
    found, gaps = _found(sorted_out, new), list(_gaps(old, new, judged, on_both, sorted_out))
    gaps += measured.gaps
    verdict = Verdict(
        green.status_of(found, gaps),
        " ".join(found) or _nothing_found(len(on_both), gaps, new),
        {"Old": old, "New": new},
        [*_caveats(old, new, sections), *measured.caveats],
        sections,
        changes_between(old, new) + measured.changes,
        gaps,
        plots=measured.plots,
    )
    if new.has_rehearsal:
        others = _sort_out([name for name in names if name in unreached], before, after, new)
        verdict.decision = Decision(judged, len(on_both), unreached, _sections(others, old, new))
    return verdict


def is_a_break(old: Result | None, new: Result, record: RunRecord) -> bool:
    """Whether the verdict on the new run will count this result against it, if it is reached."""
    before = {old.id: old} if old else {}
    sorted_out = _sort_out([new.id], before, {new.id: new}, record)
    return any(_TONES[title] == "bad" for title in sorted_out)


def _unreached(
    before: Mapping[str, Result], after: Mapping[str, Result], old: RunRecord, new: RunRecord
) -> set[str]:
    then, now = Reach(old if old.deployments else new), Reach(new)

    def is_reached(name: str) -> bool:
        was, is_now = before.get(name), after.get(name)
        if was and was.is_failing and is_now and is_now.outcome == "passed":
            # This is a fix, which counts if the deployment had the bug, or would have it now.
            return then.includes(was) or now.includes(replace(is_now, known_bug=was.known_bug))
        return now.includes(after[name] if is_now and (is_now.case or not was) else before[name])

    return {name for name in {*before, *after} if not is_reached(name)}


def _sort_out(
    names: list[str], before: Mapping[str, Result], after: Mapping[str, Result], new: RunRecord
) -> dict[str, list[Result]]:
    sorted_out: dict[str, list[Result]] = defaultdict(list)
    is_deciding = new.has_rehearsal
    for name in names:
        if placed := _place(before.get(name), after.get(name), new.stack):
            title, result = placed
            if is_deciding and title == BOTH and (result.is_of_check or _is_its_rehearsal(result)):
                title = ALREADY_BROKEN
            sorted_out[title].append(result)
    return sorted_out


def _is_excused(result: Result) -> bool:
    return result.is_of_a_request and result.outcome == "xfailed"


def _is_its_rehearsal(result: Result) -> bool:
    if _is_excused(result):
        return False
    return result.is_of_rehearsal and (
        result.of_deployment or result.id.startswith(REHEARSAL_PREFIX)
    )


def _sections(
    sorted_out: Mapping[str, list[Result]], old: RunRecord, new: RunRecord
) -> list[Section]:
    return [
        section(title, tone, sorted_out[title], old if title == FIXED else new)
        for title, tone in _TONES.items()
        if sorted_out[title]
    ]


def _to_be_matched(old: RunRecord, new: RunRecord) -> dict[str, Result]:
    """A deployment has only the flags that it is given, and the cases that its settings allow."""
    names = {result.id for result in new.results}
    shapes = [[(d.settings, d.layers) for d in each.deployments.values()] for each in (old, new)]
    reshaped = {
        _function(result)
        for result in new.results
        if result.of_deployment and not result.is_of_check and shapes[0] != shapes[1]
    }
    rehearsal = new.deployment.rehearsal if new.deployment else None
    is_rehearsed = rehearsal is not None and rehearsal.finished
    reach = Reach(new)

    def may_be_absent(result: Result) -> bool:
        if result.id == MINIATURE:
            return not result.is_checked
        if result.id.startswith(REHEARSAL_PREFIX):  # with a warm cache, nothing is compiled
            return is_rehearsed and result.outcome == "passed"
        if new.ran_only_the_reached and new.complete and result.case:
            return (
                not (result.of_deployment and reach.asks_for(result))
                or _function(result) in reshaped
            )
        return result.id.startswith(_GIVEN) or _function(result) in reshaped

    return {each.id: each for each in old.results if each.id in names or not may_be_absent(each)}


def _function(result: Result) -> str:
    return result.id.partition("[")[0]


def _place(
    old: Result | None, new: Result | None, stack: Mapping[str, str]
) -> tuple[str, Result] | None:
    was_checked = old is not None and old.is_checked
    if new is None:
        assert old is not None
        if was_checked:
            return NEWLY_UNCHECKED, _unchecked(old, "not in the new run")
        return (UNCHECKED, old) if green.is_needed(old) else None
    if not new.is_checked:
        return NEWLY_UNCHECKED if was_checked else UNCHECKED, new
    if _is_excused(new) and not (old and old.outcome == "passed"):
        return (BOTH, new) if was_checked else None
    if new.is_failing:
        if old and fails_as_before(*in_common_terms(old, new), stack):
            return BROKEN if is_broken(new) else BOTH, new
        return REGRESSED if was_checked else NEWLY_FAILING, new
    if old is None or not was_checked:
        return None
    if falls_short(new.evidence, old.evidence, old.is_failing):
        how = "failed" if old.is_failing else "passed"
        reason = f"{how} with {old.evidence} evidence before, and passes with only {new.evidence}"
        return NEWLY_UNCHECKED, _unchecked(new, reason)
    return (FIXED, old) if old.is_failing else None


def _unchecked(result: Result, reason: str) -> Result:
    if result.is_of_check:  # each is listed apart
        reason = f"{result.id.removeprefix(CHECK_PREFIX)}: {reason}"
    elif result.id == MINIATURE:
        reason = f"the miniature: {reason}"
    elif result.id.startswith(REHEARSAL_PREFIX):
        reason = f"a stage or a request of the rehearsal: {reason}"
    return Result(result.id, "not_checked", reason=reason, of_deployment=result.of_deployment)


def _found(sorted_out: Mapping[str, list[Result]], new: RunRecord) -> list[str]:
    regressed, newly_failing = sorted_out[REGRESSED], sorted_out[NEWLY_FAILING]
    lasting = (*sorted_out[ALREADY_BROKEN], *sorted_out[BOTH])
    found = []
    if any(result.is_of_check for result in (*regressed, *newly_failing, *lasting)):
        found.append("The command line has problems on the new stack.")
    if its_own := next(filter(_is_its_rehearsal, (*lasting, *regressed, *newly_failing)), None):
        is_small = its_own.is_of_a_request or its_own.id in (MINIATURE, BOTH_MINIATURES)
        act = "miniature" if is_small else "rehearsal"
        where = "both stacks" if its_own in lasting else "the new stack"
        found.append(f"The {act} fails on {where}.")
    reached = " that this deployment reaches" if new.has_rehearsal else ""
    if regressed:
        found.append(f"{cases(len(regressed))}{reached} regressed.")
    if newly_failing:
        found.append(f"{cases(len(newly_failing))}{reached} failed that had not been checked.")
    return found


def _nothing_found(on_both: int, gaps: list[str], new: RunRecord) -> str:
    is_deciding = new.has_rehearsal
    if is_deciding and new.deployment and not new.deployment.is_rehearsed:
        return f"Nothing was rehearsed on the new stack, as {obstacle(new.deployment)}."
    if not on_both:
        return "No case was checked in both runs."
    if gaps and is_deciding:
        return "Nothing that this deployment reaches regressed, but not all of it was checked."
    if gaps:
        return "Nothing regressed, but not all that is needed was checked."
    reached = " that this deployment reaches," if is_deciding else ""
    return f"No regression in the {cases(on_both)}{reached} checked on both."


def _gaps(
    old: RunRecord,
    new: RunRecord,
    judged: list[Result],
    on_both: set[str],
    sorted_out: Mapping[str, list[Result]],
) -> Iterator[str]:
    in_runs = {"Old": list(green.gaps_in_the_run(old)), "New": list(green.gaps_in_the_run(new))}
    for gap in dict.fromkeys(in_runs["Old"] + in_runs["New"]):
        sides = [side for side, gaps in in_runs.items() if gap in gaps]
        yield f"{sides[0] + ' run' if len(sides) == 1 else 'Both runs'}: {gap}"
    if lost := len(sorted_out[NEWLY_UNCHECKED]):
        yield f"The new run left {cases(lost)} unchecked that the old one had checked."
    yield from lost_checks.gaps_between(old, new)
    if broken := len(sorted_out[BROKEN]):
        yield f"On both sides {cases(broken)} broke, with no verdict on vLLM."
    yield from green.gaps_in_results(sorted_out[UNCHECKED])
    main = [result for result in green.main_results(judged) if result.id in on_both]
    if not main:
        yield "The runs have no checked test in common that could show a regression."
    elif new.suites_selected and all(map(_is_its_rehearsal, main)):
        yield "The suites checked no case on both stacks that the deployment reaches."
    elif all(result.is_failing for result in main) and any(
        result.outcome != "xfailed" and not result.known_bug and not result.is_of_check
        for result in main
    ):
        yield "Every test that both runs checked fails on the new stack."


def _caveats(old: RunRecord, new: RunRecord, sections: list[Section]) -> Iterator[str]:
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
    if old.deployment and new.deployment and old.deployment.command != new.deployment.command:
        yield "The deployments differ, so a difference may not be the stack's."
    if old.tier != new.tier:
        yield f"The tiers differ: {old.tier} against {new.tier}."
    fixed = (cause for each in sections if each.title == FIXED for cause in each.causes)
    for cause in fixed:
        bug = new.known_bugs.get(cause.results[0].known_bug or "")
        if bug and bug.status == "present":
            yield f"{cause.bug} is fixed in some cases, and still shows in others."
