"""Decides what a report says, whether the terminal, Markdown or HTML shows it."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from pytest_vllm_guard.core.errors import Status
from pytest_vllm_guard.hardware.gpus import CPU_PLATFORM
from pytest_vllm_guard.report.record import Result, RunRecord

CHECK_PREFIX = "check::"
NOTHING_CHECKED = "Nothing was checked."

_TRACKED = re.compile(r"(vllm|flashinfer)_(\d+)")


@dataclass(frozen=True)
class Cause:
    text: str
    results: list[Result]
    """The smallest case comes first."""
    bug: str | None = None
    """This names the known bug as people cite it, such as `vllm #123`."""
    advice: str | None = None
    links: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Section:
    title: str
    tone: str
    """The tone is `bad`, `good`, `known` or `unchecked`."""
    causes: list[Cause]

    @property
    def count(self) -> int:
        return sum(len(cause.results) for cause in self.causes)


@dataclass(frozen=True)
class Changes:
    title: str
    rows: list[tuple[str, str, str]]
    """Each row has a name, its value before, and its value after."""


@dataclass
class Verdict:
    status: Status
    headline: str
    runs: dict[str, RunRecord]
    """Each key is the run's label in a report: `Run`, `Old` or `New`."""
    caveats: list[str]
    sections: list[Section]
    changes: list[Changes] = field(default_factory=list)


def cases(count: int) -> str:
    return "1 case" if count == 1 else f"{count:,} cases"


def bug_name(bug_id: str) -> str:
    tracked = _TRACKED.fullmatch(bug_id)
    return f"{tracked[1]} #{tracked[2]}" if tracked else bug_id


def what_happened(result: Result) -> str:
    if result.finding:
        return f"{result.family}: {result.finding}" if result.family else str(result.finding)
    errors = [line[1:].strip() for line in (result.detail or "").splitlines() if line[:2] == "E "]
    return result.reason or next(iter(errors), result.outcome)


def cause_of(result: Result) -> str:
    """Returns a key that is equal for results that are listed together."""
    if result.id.startswith(CHECK_PREFIX):
        return f"{result.id} {result.outcome}"
    return result.known_bug or (result.finding.cause if result.finding else what_happened(result))


def section(title: str, tone: str, results: Iterable[Result], record: RunRecord) -> Section:
    groups: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        groups[cause_of(result)].append(result)
    causes = []
    for group in groups.values():
        group.sort(key=lambda result: result.size)
        bug_id = group[0].known_bug
        if bug_id and (bug := record.known_bugs.get(bug_id)):
            links = [link for link in bug.links if re.fullmatch(r"https://[\w./#?=%-]+", link)]
            advice = None if tone == "good" else bug.advice
            causes.append(Cause(bug.title, group, bug_name(bug_id), advice, links))
        else:
            causes.append(Cause(what_happened(group[0]), group))
    causes.sort(key=lambda cause: (not cause.results[0].of_deployment, -len(cause.results)))
    return Section(title, tone, causes)


def describe_stack(record: RunRecord) -> str:
    return ", ".join(f"{name} {version}" for name, version in record.stack.items())


def describe_gpus(record: RunRecord) -> list[str]:
    engine = "none for the engine, which" if len(record.gpus) > 1 else "none; the engine"
    return [
        f"{engine} ran on the CPU platform"
        if name == CPU_PLATFORM.gpu_class
        else f"{gpu['name']}, {'SIMULATED' if gpu['simulated'] else 'real'}"
        for name, gpu in record.gpus.items()
    ]


def describe_evidence(record: RunRecord) -> str:
    counts = Counter(
        result.evidence or "checked" if result.is_checked else "not checked"
        for result in record.results
    )
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common()) or "no results"


def describe_interruption(record: RunRecord) -> str:
    out_of = f" of {record.selected:,}" if record.selected else ""
    return f"is incomplete: it stopped after {len(record.results):,}{out_of} tests"


def judge_run(record: RunRecord) -> Verdict:
    failing = [result for result in record.results if result.is_failing]
    failed = [result for result in failing if result.outcome != "xfailed"]
    unchecked = [result for result in record.results if not result.is_checked]
    checked = len(record.results) - len(unchecked)
    needed = [result for result in unchecked if result.of_deployment or result.is_harness_error]
    if failed:
        status, headline = Status.FOUND, f"{cases(len(failed))} failed, of {checked:,} checked."
    elif record.shortfall or not checked:
        status, headline = Status.NOT_CHECKED, record.shortfall or NOTHING_CHECKED
    elif needed or not record.complete:
        status, headline = (
            Status.NOT_CHECKED,
            "Nothing failed, but not all that is needed was checked.",
        )
    else:
        status, headline = Status.NOTHING_FOUND, f"Nothing failed, of {cases(checked)} checked."
    sections = [
        section("Failed", "bad", failed, record),
        section(
            "Known bugs with no fix",
            "known",
            (r for r in failing if r.outcome == "xfailed"),
            record,
        ),
        section("Not checked", "unchecked", unchecked, record),
    ]
    caveats = [] if record.complete else [f"The run {describe_interruption(record)}."]
    return Verdict(status, headline, {"Run": record}, caveats, [s for s in sections if s.causes])
