"""Lays a verdict out as a document: in lists of cases, or as the decision on an upgrade."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from pytest_vllm_guard.core.errors import Status
from pytest_vllm_guard.report import coverage, deployment_changes, miniatures
from pytest_vllm_guard.report import document as doc
from pytest_vllm_guard.report.changes import SETTINGS, VERSIONS
from pytest_vllm_guard.report.deployment_text import describe_deployment, facts_of, notes_of
from pytest_vllm_guard.report.document import Block, Code, Detail, Paragraph
from pytest_vllm_guard.report.failures import what_happened
from pytest_vllm_guard.report.green import cases
from pytest_vllm_guard.report.heat_maps import heat_maps, legend
from pytest_vllm_guard.report.manifests import REPLACED, manifests_of
from pytest_vllm_guard.report.measured import speed, verdicts
from pytest_vllm_guard.report.record import REHEARSAL_PREFIX, Result, RunRecord
from pytest_vllm_guard.report.remedies import with_remedies
from pytest_vllm_guard.report.request_results import misfit_parser
from pytest_vllm_guard.report.summary import closing, describe_contracts
from pytest_vllm_guard.report.verdict import (
    Cause,
    Changes,
    Decision,
    Section,
    Verdict,
    bug_name,
    count_evidence,
    describe_gpus,
    describe_stack,
)

BREAKS = "What breaks this deployment"
CHANGES = "What changes for it"
COVERAGE = "What was checked on the new stack"
UNREACHED = "What it does not reach"

_TONES = {Status.NOTHING_FOUND: "good", Status.FOUND: "bad", Status.NOT_CHECKED: "unchecked"}
_LOOKS = {
    coverage.NUMBERS: "emulated",
    coverage.ANSWERS: "emulated",
    coverage.BY_CONTRACT: "contract",
    coverage.RAN: "host-only",
    coverage.HOST_SIDE: "host-only",
}
_LOOKS |= dict.fromkeys((coverage.PARTLY, coverage.UNCHECKED), "unchecked")


def report_of(verdict: Verdict) -> doc.Report:
    if decision := verdict.decision:
        facts, blocks = facts_of(*verdict.runs.values()), _decision(verdict, decision)
    else:
        facts, blocks = _facts(verdict), _lists(verdict)
    tone, doubts = _TONES[verdict.status], closing(verdict)[:-1]
    return doc.Report(verdict.headline, tone, [*facts], doubts, [*blocks], bool(decision))


def rehearsal_of(record: RunRecord) -> Iterator[Block]:
    """Yields the manifest, and how the rehearsal failed or why there was none."""
    manifests: list[Block] = [each.section() for each in manifests_of(record)]
    if record.deployment and record.deployment.miniature:  # the headline says if there is none
        manifests += miniatures.sections_of(record)
    yield from manifests
    own = [each for each in record.results if each.id.startswith(REHEARSAL_PREFIX)]
    named = set[str]()
    for result in sorted(own, key=lambda each: each.outcome != "xfailed"):
        if result.known_bug in named and result.is_of_a_request:
            continue
        if result.finding:
            label = "Expected of this release, in" if result.outcome == "xfailed" else "Failed"
            label += " in" * (result.is_of_a_request and result.outcome == "failed")
            yield Paragraph(what_happened(result), label, _trace(result, Detail.TERMINAL))
            if bug := record.known_bugs.get(name := result.known_bug or ""):
                named.add(name)
                about = [Paragraph(bug.title), *map(doc.Link, bug.links)]
                yield Paragraph(bug.advice or "", f"Known bug {bug_name(name)}:", about)
        elif not manifests:
            yield Paragraph(str(result.reason))
    if flag := misfit_parser(own):
        yield Paragraph(f"{flag} does not read what the chat template writes.", "Likely cause:")


def _facts(verdict: Verdict) -> Iterator[Paragraph]:
    earlier: list[str] = []
    for name, record in verdict.runs.items():
        gpus = describe_gpus(record)
        if len(gpus) > 1 and gpus == earlier:
            gpus = ["the same"]
        earlier = gpus
        body: list[Paragraph] = [doc.Aside(gpu, "GPU:") for gpu in gpus]
        body.append(doc.Aside(count_evidence(record.results), "Evidence:"))
        body += describe_contracts(record)
        if record.deployment and record.deployment.command:
            body.insert(0, Code(record.deployment.command, "Deployment:"))
        yield Paragraph(describe_stack(record), f"{name}:", body)


def _notes(verdict: Verdict) -> Block:
    """A note that both runs have is said once, and one of the old run alone only on a page."""
    *earlier, newest = (each.deployment for each in verdict.runs.values())
    notes = notes_of(newest) if newest else []
    was = (note for each in filter(None, earlier) for note in notes_of(each) if note not in notes)
    notes += [doc.Aside(note.text, "Old:", detail=Detail.PAGE) for note in was]
    return doc.Section("Notes on the deployment", notes, detail=Detail.TERMINAL)


def _lists(verdict: Verdict) -> Iterator[Block]:
    yield from map(_causes, verdict.of_tone("bad"))
    measured: list[Block] = [doc.Section("", verdict.plots, is_side_by_side=True)]
    if len(verdict.runs) == 1 and (measurement := verdict.runs["Run"].measurement):
        measured.append(doc.Table([*speed.labelled(measurement).items()], verdicts.SPEED))
    yield doc.Section("What was measured", measured)
    yield _maps("Attention cases, by backend", verdict, set())
    yield from (_causes(each) for each in verdict.sections if each.tone != "bad")
    changes = [_changes(each, is_vital=each.title == SETTINGS) for each in verdict.changes]
    for each in changes:
        if each.title == VERSIONS:  # one screen has them in its first lines
            each.detail = Detail.TERMINAL
    yield doc.Section("Changes", changes)
    yield _notes(verdict)
    yield from _runs_in_full(verdict)


def _decision(verdict: Verdict, decision: Decision) -> Iterator[Block]:
    old, new = verdict.runs.values()
    breaks = [_causes(with_remedies(each, old, new)) for each in verdict.of_tone("bad")]
    if not breaks:
        on_both = f"the {cases(decision.on_both)} that it reaches and both stacks checked"
        breaks.append(Paragraph(f"Nothing new, in {on_both}."))
    yield doc.Section(BREAKS, [*breaks, *map(_causes, verdict.of_tone("known"))])
    changed = deployment_changes.sort_out(old, new, verdict.changes)
    changes = [
        *map(Paragraph, changed.notes),
        *(_changes(each, is_vital=not each.is_list) for each in changed.its_own),
        doc.Section("", verdict.plots, is_side_by_side=True),
        *map(_causes, verdict.of_tone("good")),
    ]
    yield doc.Section(CHANGES, changes)
    yield doc.Section(COVERAGE, [*_coverage(verdict, decision)])
    yield _notes(verdict)
    folded = [
        *map(_causes, decision.unreached),
        *map(_changes, changed.others),
        _maps("Attention cases, by backend", verdict, decision.unreached_ids, only_those=True),
    ]
    rest = doc.Section("Those cases and changes", folded, is_folded=True, detail=Detail.COMMENT)
    yield doc.Section(UNREACHED, [Paragraph(_count_unreached(decision, changed.others)), rest])
    runs = [*_runs_in_full(verdict)]
    yield doc.Section("The two rehearsals in full", runs, is_folded=True, detail=Detail.PAGE)


def _coverage(verdict: Verdict, decision: Decision) -> Iterator[Block]:
    parts = coverage.parts_of(verdict.runs["New"], decision.judged)
    numbers = {each: f"[{n}]" for n, each in enumerate(coverage.closers_of(parts), 1)}
    rows = []
    for part in parts:
        number = numbers[part.closer] if part.closer else ""
        rows.append((part.name, doc.Badge(part.level, _LOOKS[part.level]), number, part.basis))
    yield doc.Table(rows)
    yield Paragraph(f"It reaches {cases(len(decision.judged))}: {count_evidence(decision.judged)}.")
    deployment = verdict.runs["New"].deployment
    assert deployment
    small = deployment.miniature.run if deployment.miniature else None
    acts = filter(None, (deployment.rehearsal, small))
    replaced = dict.fromkeys(each.seam for act in acts for each in act.substitutes)
    yield doc.Names([*replaced], REPLACED, detail=Detail.TERMINAL)
    closers = [
        Code(each.command, number, [doc.Aside(each.effect, detail=Detail.TERMINAL)])
        for each, number in numbers.items()
    ]
    yield doc.Section("To check more, run these beside the new stack on the real GPUs", closers)
    yield _maps("The attention cases that it reaches, by backend", verdict, decision.unreached_ids)
    yield from map(_causes, verdict.of_tone("unchecked"))


def _count_unreached(decision: Decision, changes: list[Changes]) -> str:
    of_cases = ", ".join(f"{each.title.lower()}: {each.count:,}" for each in decision.unreached)
    sentences = []
    if count := len(decision.unreached_ids):
        counted = f"{cases(count)} ({of_cases})" if of_cases else cases(count)
        sentences.append(f"The verdict leaves out {counted}, of code that it does not run.")
    if lists := ", ".join(f"{each.title.lower()} ({len(each.rows):,})" for each in changes):
        sentences.append(f"These differences between the stacks do not decide it: {lists}.")
    return " ".join(sentences) or "Nothing."


def _causes(section: Section) -> Block:
    """An operator must act on a cause that has a remedy, so even one screen has it whole."""
    items = []
    for cause in section.causes:
        about = doc.Deferred(partial(_about, cause, section.tone))
        label = f"{cases(len(cause.results))}:"
        items.append(Paragraph(cause.text, label, [about], cause.bug or ""))
    whole_from = Detail.SCREEN if section.causes[0].remedy else Detail.TERMINAL
    listing = doc.Items(items, "", whole_from)
    return doc.Section(section.title, [listing], cases(section.count), section.tone)


def _about(cause: Cause, tone: str) -> Iterator[Block]:
    first, detail = cause.results[0], Detail.TERMINAL if tone == "bad" else Detail.PAGE
    if cause.remedy:
        yield Paragraph(cause.remedy, "Remedy:")
    elif cause.advice:
        yield doc.Aside(cause.advice)
    yield from map(doc.Link, cause.links)
    if cause.bug:
        yield Paragraph(what_happened(first), detail=detail)
    yield Code(first.rerun or first.id, "rerun:" if first.rerun else "test:", detail=detail)
    yield from _trace(first, Detail.PAGE)
    tests = [doc.Aside(_with_evidence(each)) for each in cause.results]
    yield doc.Items(tests, "", Detail.RECORD, detail=Detail.PAGE)


def _trace(result: Result, detail: Detail) -> list[Block]:
    # A traceback has its innermost frame last, and a stack has it first.
    is_stack = result.finding is not None and result.finding.kind in ("crash", "hang")
    trace = doc.Trace(result.detail or "", is_innermost_first=is_stack, detail=detail)
    return [trace] if result.detail else []


def _with_evidence(result: Result) -> str:
    checks = f": {', '.join(result.checks)}" if result.checks else ""
    return f"{result.id} ({result.evidence}{checks})" if result.evidence else result.id


def _changes(changes: Changes, is_vital: bool = False) -> doc.Listing:
    whole_from = Detail.SCREEN if is_vital else Detail.TERMINAL
    if not changes.is_list:
        rows = [(name, old, doc.ARROW, new) for name, old, new in changes.rows]
        return doc.Table(rows, changes.title, whole_from)
    names = [name for name, *_ in changes.rows]
    if changes.are_sentences:
        return doc.Items([*map(Paragraph, names)], changes.title, whole_from)
    return doc.Names(names, changes.title, whole_from)


def _maps(title: str, verdict: Verdict, apart: set[str], only_those: bool = False) -> Block:
    """Draws the cases that are not `apart`, or only those. Each run has a column."""

    def draw() -> Iterator[Block]:
        columns: list[Block] = []
        for name, record in verdict.runs.items():
            results = (each for each in record.results if (each.id in apart) == only_those)
            label = f"{name}: " if len(verdict.runs) > 1 else ""
            maps = heat_maps(results, label, None if only_those else record)
            columns += [doc.Section("", maps)] if label and maps else maps
        if columns:
            yield from legend(verdict.runs.values())
            yield doc.Section("", columns, is_side_by_side=True)

    return doc.Section(title, [doc.Deferred(draw)], detail=Detail.PAGE)


def _runs_in_full(verdict: Verdict) -> Iterator[Block]:
    """A terminal has the manifest of a single run, and a comment that of the newer of two."""
    manifests: list[Block] = []
    small: list[Block] = []
    deployments = []
    details = {"Run": Detail.TERMINAL, "Old": Detail.PAGE, "New": Detail.COMMENT}
    for name, record in verdict.runs.items():
        label = f"{name}: " if len(verdict.runs) > 1 else ""
        manifests += [each.section(label, details[name]) for each in manifests_of(record)]
        small += miniatures.sections_of(record, label, details[name])
        for gpu, each in record.deployments.items():
            blocks = [*describe_deployment(each)]
            deployments.append(doc.Section(f"{label}The deployment on {gpu}", blocks))
    yield doc.Section("", manifests, is_side_by_side=True)
    yield doc.Section("", small, is_side_by_side=True)
    yield doc.Section("", deployments, is_side_by_side=True, detail=Detail.PAGE)
