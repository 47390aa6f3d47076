"""Arranges a comparison around one deployment, for an operator who must decide on its upgrade."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from pytest_vllm_guard.report import coverage, deployment_changes
from pytest_vllm_guard.report.document import Code, Paragraph
from pytest_vllm_guard.report.green import cases
from pytest_vllm_guard.report.record import WHOLE_REHEARSAL, Result, RunRecord
from pytest_vllm_guard.report.remedies import remedy_for
from pytest_vllm_guard.report.verdict import Decision, Section, Verdict, count_evidence

_LIBRARIES = ("vllm", "flashinfer-python", "torch", "transformers")


def decide(
    verdict: Verdict,
    judged: list[Result],
    on_both: int,
    unreached: list[Section],
    left_out: set[str],
) -> Decision:
    """`judged` has the new run's results that the deployment reaches, and `verdict` only those."""
    old, new = verdict.runs.values()

    def those(tone: str) -> list[Section]:
        return [each for each in verdict.sections if each.tone == tone]

    changes = deployment_changes.sort_out(old, new, verdict.changes)
    return Decision(
        breaks=[_with_remedies(each, old, new) for each in those("bad")],
        no_break=f"Nothing new, in the {cases(on_both)} that it reaches and both stacks checked.",
        lasting=those("known"),
        changes=changes.its_own,
        change_notes=changes.notes,
        fixed=those("good"),
        parts=coverage.parts_of(new, judged),
        evidence=f"It reaches {cases(len(judged))}: {count_evidence(judged)}.",
        unchecked=those("unchecked"),
        unreached_ids=left_out,
        unreached=unreached,
        other_changes=changes.others,
    )


def facts_of(old: RunRecord, new: RunRecord) -> Iterator[Paragraph]:
    assert new.deployment
    yield Code(new.deployment.command, "Deployment:")
    if old.deployment and old.deployment.command != new.deployment.command:
        yield Code(old.deployment.command, "Before:")
    was, now = _gpus(old), _gpus(new)
    gpus = now if was in ("", now) else f"{was} for the old stack; {now} for the new one"
    yield Paragraph(gpus, "GPU:")
    for name, record in (("Old", old), ("New", new)):
        stack = (f"{each} {record.stack[each]}" for each in _LIBRARIES if each in record.stack)
        yield Paragraph(f"{', '.join(stack)}. {_how_it_went(record)}", f"{name}:")


def _gpus(record: RunRecord) -> str:
    name = next((k for k, each in record.deployments.items() if each is record.deployment), "")
    if not (record.deployment and (gpu := record.gpus.get(name))):
        return ""
    count = record.deployment.settings.get("gpus")
    kind = "SIMULATED" if gpu["simulated"] else "real"
    return f"{count} x {gpu['name']}, {kind}" if count else f"{gpu['name']}, {kind}"


def _how_it_went(record: RunRecord) -> str:
    rehearsal = record.deployment.rehearsal if record.deployment else None
    if rehearsal is None:
        reasons = (each.reason for each in record.results if each.id == WHOLE_REHEARSAL)
        return next(reasons, None) or "It was not rehearsed."
    if rehearsal.failure:
        return f"It failed in the stage {rehearsal.failure.stage!r}."
    if rehearsal.finished:
        return "It started and served" + (", with a gap." if rehearsal.gaps else ".")
    stage = rehearsal.stages[-1].name if rehearsal.stages else "start"
    return f"Its rehearsal stopped in the stage {stage!r}, with no verdict."


def _with_remedies(section: Section, old: RunRecord, new: RunRecord) -> Section:
    passed = {result.id for result in old.results if result.outcome == "passed"}
    before, after = (each.stack.get("vllm") for each in (old, new))

    def remedy(result: Result) -> str:
        had_the_bug = any(r.known_bug == result.known_bug and r.is_failing for r in old.results)
        worked = result.id in passed and not (result.known_bug and had_the_bug)
        return remedy_for(result, new, before if worked and before != after else None)

    causes = [replace(cause, remedy=remedy(cause.results[0])) for cause in section.causes]
    return replace(section, causes=causes)
