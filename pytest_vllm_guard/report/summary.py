"""Writes the closing summary of a run."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from pytest_vllm_guard.core.evidence import CONTRACT, KINDS
from pytest_vllm_guard.hardware.gpus import CPU_PLATFORM
from pytest_vllm_guard.report import miniatures
from pytest_vllm_guard.report.document import Block, Code, Detail, Link, Paragraph, Section
from pytest_vllm_guard.report.failures import what_happened
from pytest_vllm_guard.report.green import cases
from pytest_vllm_guard.report.manifests import manifests_of
from pytest_vllm_guard.report.record import Result, RunRecord
from pytest_vllm_guard.report.verdict import Verdict, describe_gpus, describe_stack

_OF_CONTRACTS = {
    "Contracts did the work of these kernels": "guard_contracts",
    "These launchers were not checked, as they need a download or the CuTe DSL": (
        "guard_unchecked_launchers"
    ),
}


def group_by_cause(results: Iterable[Result]) -> list[list[Result]]:
    """Groups failures, smallest case first. Unlike a verdict, it splits a bug by symptom."""
    groups = defaultdict(list)
    for result in results:
        if result.finding:
            groups[result.known_bug, result.outcome, result.finding.cause].append(result)
    return [sorted(group, key=lambda result: result.size) for group in groups.values()]


def summarise(record: RunRecord) -> Iterator[Block]:
    results = [result for result in record.results if result.gpu]
    yield Paragraph(describe_stack(record), "Stack:")
    yield from (Paragraph(gpu, "GPU:") for gpu in describe_gpus(record))
    yield from map(Paragraph, _counts(results, record.tier))

    groups = group_by_cause(results)
    for bug_id, bug in record.known_bugs.items():
        if bug.status == "present":
            its_own = [_group(g) for g in groups if g[0].known_bug == bug_id]
            blocks = [Paragraph(bug.title), *map(Link, bug.links), *its_own]
            yield Section(f"Known bug {bug_id}", blocks, bug.advice or "")
    for title, ours in (("Failures", False), ("Harness errors, which are our own", True)):
        chosen = [g for g in groups if not g[0].known_bug and g[0].is_harness_error == ours]
        yield Section(title, [*map(_group, chosen)])
    if fixed := [name for name, bug in record.known_bugs.items() if bug.status == "fixed"]:
        yield Paragraph(", ".join(fixed), "Known bugs that are fixed here:")
    injected = [text for r in results if (text := r.properties.get("guard_injected"))]
    files = list(_listed(results, "guard_compiled_from"))
    reasons = Counter(r.reason for r in results if r.outcome == "not_checked").most_common()
    lists = {
        "Faults that we injected, which have the symptom and not the upstream cause": injected,
        "The kernels of these files were checked as their source has them, not the wheel": files,
        **{title: _counted(results, name) for title, name in _OF_CONTRACTS.items()},
        "Not checked": [f"{cases(count)}: {reason}" for reason, count in reasons],
    }
    yield from (Section(title, [*map(Paragraph, texts)]) for title, texts in lists.items())
    yield from (each.section() for each in manifests_of(record))
    yield from miniatures.sections_of(record)


def describe_contracts(record: RunRecord) -> list[Paragraph]:
    """A report that only counts its evidence must still say what a contract leaves out."""
    found = [
        Paragraph(", ".join(names), f"{title}:", detail=Detail.COMMENT)
        for title, name in _OF_CONTRACTS.items()
        if (names := _listed(record.results, name))
    ]
    return [Paragraph(CONTRACT.caveat, detail=Detail.COMMENT), *found] if found else []


def _listed(results: list[Result], name: str) -> Counter[str]:
    return Counter(sorted(each for r in results for each in r.properties.get(name, ())))


def _counted(results: list[Result], name: str) -> list[str]:
    return [f"{cases(count)}: {each}" for each, count in _listed(results, name).items()]


def closing(verdict: Verdict) -> list[Paragraph]:
    return [
        *(Paragraph(caveat, "Note:") for caveat in verdict.caveats),
        *(Paragraph(gap, "Gap:") for gap in verdict.gaps),
        Paragraph(verdict.headline, "Verdict:"),
    ]


def _counts(results: list[Result], tier: str) -> Iterator[str]:
    by_evidence: dict[str, Counter[str]] = defaultdict(Counter)
    for result in results:
        if result.evidence:
            by_evidence[result.evidence][result.outcome] += 1
    for evidence, outcomes in by_evidence.items():
        counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
        yield f"Evidence {evidence} ({tier} tier): {counts}"
    on_gpus = {result.evidence for result in results if result.gpu != CPU_PLATFORM.gpu_class}
    yield from (kind.caveat for name, kind in KINDS.items() if name in on_gpus and kind.caveat)


def _group(group: list[Result]) -> Paragraph:
    rerun = Code(str(group[0].rerun), "smallest:" if len(group) > 1 else "rerun:")
    return Paragraph(what_happened(group[0]), f"{cases(len(group))}:", [rerun])
