"""Lays a verdict out as a document: in lists of cases, or as the decision on an upgrade."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from pytest_vllm_guard.core.errors import Status
from pytest_vllm_guard.report import (
    commands,
    coverage,
    deployment_changes,
    exploration,
    miniatures,
    way_round,
)
from pytest_vllm_guard.report import document as doc
from pytest_vllm_guard.report.changes import SETTINGS, VERSIONS
from pytest_vllm_guard.report.comparison import ALREADY_BROKEN
from pytest_vllm_guard.report.deployment_text import describe_deployment, facts_of, notes_of
from pytest_vllm_guard.report.document import Block, Code, Detail, Paragraph
from pytest_vllm_guard.report.failures import what_happened
from pytest_vllm_guard.report.green import cases
from pytest_vllm_guard.report.heat_maps import heat_maps, legend
from pytest_vllm_guard.report.manifests import REPLACED, manifests_of, place_in
from pytest_vllm_guard.report.measured import speed, verdicts
from pytest_vllm_guard.report.omissions import omissions_of
from pytest_vllm_guard.report.record import (
    BOTH_MINIATURES,
    CHECK_PREFIX,
    REHEARSAL_PREFIX,
    Result,
    RunRecord,
)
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
from pytest_vllm_guard.report.vllm_warnings import deprecations

BREAKS = "What breaks this deployment"
CHANGES = "What changes for it"
DEPRECATED = "Deprecated, so a later release may refuse it"
LEFT_OUT = "What was left out"
COVERAGE = "What was checked on the new stack"
EACH_PART = "How each part was checked"
DETAILS = "The changes in detail, with the names of kernels"
UNREACHED = "What it does not reach"

_ONLY_THE_REACHED = (
    "Cases that this deployment does not reach were not run; --everything runs them."
)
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
    newest = [*verdict.runs.values()][-1].deployment
    notes = [*(notes_of(newest) if newest else ()), *_notes_of_the_old(verdict)]
    return doc.Section("Notes on the deployment", notes, detail=Detail.TERMINAL)


def _notes_of_the_old(verdict: Verdict) -> list[Paragraph]:
    """A note that both runs have is said once, and one of the old run alone only on a page."""
    *earlier, newest = (e.deployment.notes if e.deployment else [] for e in verdict.runs.values())
    own = (note for notes in earlier for note in notes if note not in newest)
    return [doc.Aside(note, "Old:", detail=Detail.PAGE) for note in own]


def _lists(verdict: Verdict) -> Iterator[Block]:
    yield from map(_causes, verdict.of_tone("bad"))
    yield from _way_round(verdict)
    if (run := verdict.runs.get("Run")) and run.arguments[:1] == ["explore"]:
        yield from exploration.blocks_of(run)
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
    """Answers first what breaks, what was left out, what changes and what was checked."""
    old, new = verdict.runs.values()
    assert new.deployment
    breaks = [_causes(with_remedies(each, old, new)) for each in verdict.of_tone("bad")]
    yield doc.Section(BREAKS, [*breaks, *_bisection(verdict, "bad", "broke")])
    yield from _way_round(verdict)
    changed = deployment_changes.sort_out(old, new, verdict.changes)
    changes = [
        *(_changes(each, not each.is_list or each.are_sentences) for each in changed.its_own),
        doc.Items([*map(Paragraph, deprecations(new.deployment))], DEPRECATED),
        *map(Paragraph, changed.notes),
        *(_causes(each, Detail.SCREEN) for each in verdict.of_tone("good")),
        *_bisection(verdict, "good", "mended"),
    ]
    left_out = [
        doc.Items([*map(Paragraph, omissions_of(new))]),
        *[Paragraph(_ONLY_THE_REACHED)] * new.ran_only_the_reached,
        *_notes_of_the_old(verdict),
        *(_causes(each, Detail.SCREEN) for each in verdict.of_tone("unchecked")),
    ]
    parts = coverage.parts_of(new, decision.judged)
    yield doc.Section(LEFT_OUT, left_out)
    columns = [doc.Section(CHANGES, changes), doc.Section(COVERAGE, [*_grades(parts)])]
    yield doc.Section("", columns, is_side_by_side=True)
    yield doc.Section("", verdict.plots, is_side_by_side=True)
    yield from map(_causes, verdict.of_tone("known"))
    yield doc.Section(EACH_PART, [*_each_part(verdict, decision, parts)], detail=Detail.TERMINAL)
    details = [*map(_changes, changed.details)]
    yield doc.Section(DETAILS, details, is_folded=True, detail=Detail.COMMENT)
    folded = [
        *map(_causes, decision.unreached),
        *map(_changes, changed.others),
        _maps("Attention cases, by backend", verdict, decision.unreached_ids, only_those=True),
    ]
    rest = doc.Section("Those cases and changes", folded, is_folded=True, detail=Detail.COMMENT)
    counts = Paragraph(_count_unreached(decision, changed.others))
    detail = Detail.SCREEN if decision.unreached else Detail.TERMINAL
    yield doc.Section(UNREACHED, [counts, rest], detail=detail)
    runs = [*_runs_in_full(verdict)]
    yield doc.Section("The two rehearsals in full", runs, is_folded=True, detail=Detail.PAGE)


def _way_round(verdict: Verdict) -> Iterator[Block]:
    *_, new = verdict.runs.values()
    if new.way_round and new.deployment:
        yield way_round.section_of(new.way_round, place_in(new, new.deployment.gpu_class))


def _bisection(verdict: Verdict, tone: str, verb: str) -> Iterator[Block]:
    """`bisect` rehearses, so it finds only a change in the deployment's own check or rehearsal."""
    sections = (each for each in verdict.of_tone(tone) if each.title != ALREADY_BROKEN)
    results = (result for each in sections for cause in each.causes for result in cause.results)
    own = (each for each in results if each.id.startswith((CHECK_PREFIX, REHEARSAL_PREFIX)))
    failed = [each.id for each in own if each.outcome == "failed" and each.id != BOTH_MINIATURES]
    old, new = verdict.runs.values()
    if failed and (command := commands.bisection(old, new, failed[0])):
        yield Code(command, f"Which release {verb} it:")


def _closers(parts: list[coverage.Part]) -> dict[coverage.Closer, str]:
    return {each: f"[{n}]" for n, each in enumerate(coverage.closers_of(parts), 1)}


def _grades(parts: list[coverage.Part]) -> Iterator[Block]:
    rows = []
    for grade, meaning in coverage.GRADES.items():
        badge, own = doc.Badge(grade, _LOOKS[grade]), [e for e in parts if e.level == grade]
        if names := ", ".join(dict.fromkeys(each.name for each in own if not each.caveat)):
            rows.append((badge, f"{names}. {meaning}" if meaning else names))
        rows += [(badge, f"{each.name}. {each.caveat}") for each in own if each.caveat]
    yield doc.Table(rows)
    closers = [
        Code(each.command, number, [doc.Aside(each.effect, detail=Detail.TERMINAL)])
        for each, number in _closers(parts).items()
    ]
    yield doc.Section("To check more, run these beside the new stack on the real GPUs", closers)


def _each_part(verdict: Verdict, decision: Decision, parts: list[coverage.Part]) -> Iterator[Block]:
    numbers, rows = _closers(parts), []
    for part in parts:
        number = numbers[part.closer] if part.closer else ""
        rows.append((part.name, doc.Badge(part.level, _LOOKS[part.level]), number, part.basis))
    yield doc.Table(rows)
    yield Paragraph(f"It reaches {cases(len(decision.judged))}: {count_evidence(decision.judged)}.")
    deployment = verdict.runs["New"].deployment
    assert deployment
    small = deployment.miniature.run if deployment.miniature else None
    acts = filter(None, (deployment.rehearsal, small))
    yield doc.Names([*dict.fromkeys(e.seam for act in acts for e in act.substitutes)], REPLACED)
    yield _maps("The attention cases that it reaches, by backend", verdict, decision.unreached_ids)


def _count_unreached(decision: Decision, changes: list[Changes]) -> str:
    of_cases = ", ".join(f"{each.title.lower()}: {each.count:,}" for each in decision.unreached)
    sentences = []
    if count := len(decision.unreached_ids):
        counted = f"{cases(count)} ({of_cases})" if of_cases else cases(count)
        sentences.append(f"The verdict leaves out {counted}, of code that it does not run.")
    if lists := ", ".join(f"{each.title.lower()} ({len(each.rows):,})" for each in changes):
        sentences.append(f"These differences between the stacks do not decide it: {lists}.")
    return " ".join(sentences) or "Nothing."


def _causes(section: Section, whole_from: Detail = Detail.TERMINAL) -> Block:
    """An operator must act on a cause that has a remedy, so even one screen has it whole."""
    items = []
    for cause in section.causes:
        about = doc.Deferred(partial(_about, cause, section.tone))
        label = f"{cases(len(cause.results))}:"
        items.append(Paragraph(cause.text, label, [about], cause.bug or _sweep_of(cause)))
    listing = doc.Items(items, "", Detail.SCREEN if section.causes[0].remedy else whole_from)
    return doc.Section(section.title, [listing], cases(section.count), section.tone)


def _sweep_of(cause: Cause) -> str:
    """A failure's own words do not say which of the deployment's tests it is of."""
    tests = {each.id.partition(".py::")[2].partition("[")[0] for each in cause.results}
    return tests.pop() if len(tests) == 1 and cause.results[0].of_deployment else ""


def _about(cause: Cause, tone: str) -> Iterator[Block]:
    first, detail = cause.results[0], Detail.TERMINAL if tone == "bad" else Detail.PAGE
    if cause.remedy:
        yield Paragraph(cause.remedy, "Remedy:")
    elif cause.advice:
        yield doc.Aside(cause.advice)
    for link in cause.links:
        yield doc.Link(link, detail=Detail.SCREEN if tone == "bad" else Detail.TERMINAL)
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
