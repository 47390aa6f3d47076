"""Decides whether a changed command truly passes, or only hides its failure from us."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_vllm_guard.engine.manifest import Rehearsal
from pytest_vllm_guard.engine.second_act import STOOD_IN_FOR
from pytest_vllm_guard.report import lost_checks, miniature_changes
from pytest_vllm_guard.report.failures import what_happened
from pytest_vllm_guard.report.record import RunRecord
from pytest_vllm_guard.seams.kernel_roles import Part
from pytest_vllm_guard.upgrade.attempts import Attempt, Outcome
from pytest_vllm_guard.upgrade.way_round.breakage import Breakage


def judge_whole(attempt: Attempt, broken: Breakage, part: Part) -> Attempt:
    """The attempt ran every act. Its change gave that `part` of the model other kernels."""
    if (now := attempt.record) is None or attempt.outcome is Outcome.SAME:
        return attempt
    results = (*now.results, *miniature_changes.results_of(broken.old, now))
    if failed := next((each for each in results if each.outcome == "failed"), None):
        return Attempt(Outcome.OTHER, what_happened(failed), now)
    doubt = next(_doubts(now, broken, part), "")
    return Attempt(Outcome.UNKNOWN if doubt else Outcome.PASSES, doubt, now)


def _doubts(now: RunRecord, broken: Breakage, part: Part) -> Iterator[str]:
    """A gap that the command had as it was given, on either stack, is not the change's doing."""
    earlier = broken.old, broken.new
    unchecked = {e.id for record in earlier for e in record.results if not e.is_checked}
    for result in now.results:
        if not result.is_checked and result.id not in unchecked:
            yield what_happened(result)
    acts = _acts_of(now)
    if not ("full" in acts and acts["full"].finished):
        yield next((e.reason for e in reversed(now.results) if e.reason), "It did not finish.")
    for name, run in acts.items():
        before = [act for record in earlier if (act := _acts_of(record).get(name))]
        if {*run.gap_codes} - {code for each in before for code in each.gap_codes}:
            yield "; ".join(run.gaps)
        elif not run.finished and any(each.finished or each.failure for each in before):
            yield "; ".join(run.gaps) or "It did not finish."
    if compared_in(now) == 0 and any(map(compared_in, earlier)):
        yield "The miniature's numbers were no longer compared."
    yield from lost_checks.gaps_between(broken.old, now)
    if not any(_only_listed(each, part) for each in earlier):
        yield from _only_listed(now, part)


def compared_in(record: RunRecord) -> int:
    small = record.deployment.miniature if record.deployment else None
    return small.compared if small else 0


def gaps_in(record: RunRecord, part: Part) -> list[str]:
    unchecked = (what_happened(each) for each in record.results if not each.is_checked)
    return [*unchecked, *_only_listed(record, part)]


def _acts_of(record: RunRecord) -> dict[str, Rehearsal]:
    if not (deployment := record.deployment):
        return {}
    small = deployment.miniature
    acts = {"full": deployment.rehearsal, "miniature": small.run if small else None}
    return {name: run for name, run in acts.items() if run}


def _only_listed(record: RunRecord, part: Part) -> list[str]:
    """Such a kernel cannot fail at full size, so only a miniature speaks for it."""
    kernels = _acts_of(record).get("full", Rehearsal()).kernels
    own = (each for each in kernels if each.role == part and each.origin not in STOOD_IN_FOR)
    names = sorted({each.name for each in own if each.evidence == "listed"})
    if part == "other" or not names or compared_in(record):
        return []
    return [f"These kernels for {part} were only listed: {', '.join(names)}"]
