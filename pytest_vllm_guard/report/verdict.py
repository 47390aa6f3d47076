"""Decides what a report says, whether the terminal, Markdown or HTML shows it."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from pytest_vllm_guard import known_bugs
from pytest_vllm_guard.core.errors import Status
from pytest_vllm_guard.hardware.gpus import CPU_PLATFORM
from pytest_vllm_guard.report import green
from pytest_vllm_guard.report.document import Figure
from pytest_vllm_guard.report.failures import cause_of, what_happened
from pytest_vllm_guard.report.green import cases
from pytest_vllm_guard.report.measured import speed
from pytest_vllm_guard.report.record import Gpu, Result, RunRecord

PRESENT, ABSENT = "present", "absent"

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
    remedy: str | None = None
    """Only a cause that breaks the user's deployment has this."""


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
    are_sentences: bool = False
    """The names are whole sentences, as warnings are."""

    @classmethod
    def come(cls, title: str, names: Iterable[str], are_sentences: bool = False) -> Changes:
        return cls(title, [(name, ABSENT, PRESENT) for name in names], are_sentences)

    @classmethod
    def gone(cls, title: str, names: Iterable[str]) -> Changes:
        return cls(title, [(name, PRESENT, ABSENT) for name in names])

    @property
    def is_list(self) -> bool:
        """Whether its names have only come, or only gone, as its title says."""
        return {row[1:] for row in self.rows} in ({(PRESENT, ABSENT)}, {(ABSENT, PRESENT)})


@dataclass(frozen=True)
class Decision:
    """Says which cases decide on a deployment's upgrade. The verdict's sections have only those."""

    judged: list[Result]
    """These are the new run's results that the deployment reaches."""
    on_both: int
    """Both stacks checked this many of them."""
    unreached_ids: set[str]
    unreached: list[Section]


@dataclass
class Verdict:
    status: Status
    headline: str
    runs: dict[str, RunRecord]
    """Each key is the run's label in a report: `Run`, `Old` or `New`."""
    caveats: list[str]
    sections: list[Section]
    changes: list[Changes] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    """Each says why too little was checked for a green verdict."""
    decision: Decision | None = None
    """A comparison has this if the new run rehearsed a deployment, or tried to."""
    plots: list[Figure] = field(default_factory=list)

    def of_tone(self, tone: str) -> list[Section]:
        return [each for each in self.sections if each.tone == tone]


def bug_name(bug_id: str) -> str:
    tracked = _TRACKED.fullmatch(bug_id)
    return f"{tracked[1]} #{tracked[2]}" if tracked else bug_id


def section(title: str, tone: str, results: Iterable[Result], record: RunRecord) -> Section:
    groups: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        groups[cause_of(result)].append(result)
    causes = []
    for group in groups.values():
        group.sort(key=lambda result: result.size)
        bug_id = group[0].known_bug
        if bug_id and (bug := record.known_bugs.get(bug_id)):
            advice = _former_effect(bug_id) if tone == "good" else bug.advice
            causes.append(Cause(bug.title, group, bug_name(bug_id), advice, bug.links))
        else:
            causes.append(Cause(what_happened(group[0]), group))
    causes.sort(key=lambda cause: (not cause.results[0].of_deployment, -len(cause.results)))
    return Section(title, tone, causes)


def _former_effect(bug_id: str) -> str | None:
    bug = known_bugs.catalogue().get(bug_id)
    return f"Its effect: {bug.effect}." if bug else None


def describe_stack(record: RunRecord) -> str:
    return ", ".join(f"{name} {version}" for name, version in record.stack.items())


def describe_gpus(record: RunRecord) -> list[str]:
    engines = [each for each in record.results if each.is_of_an_engine and not each.is_of_rehearsal]
    replaced = {e.gpu: e.case["in_place_of"] for e in engines if e.case and "in_place_of" in e.case}

    def describe(name: str, gpu: Gpu) -> str:
        if name != CPU_PLATFORM.gpu_class:
            role = f", for engines in place of the {replaced[name]}" if name in replaced else ""
            return f"{gpu['name']}, {'SIMULATED' if gpu['simulated'] else 'real'}{role}"
        if len(record.gpus) == 1:
            return "none; the engine ran on the CPU platform"
        which = "some engines" if {each.gpu for each in engines} - {name, None} else "the engine"
        return f"none for {which}, which ran on the CPU platform"

    return [describe(*each) for each in record.gpus.items()]


def count_evidence(results: Iterable[Result]) -> str:
    counts = Counter(
        result.evidence or "checked" if result.is_checked else "not checked" for result in results
    )
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common()) or "no results"


def judge_run(record: RunRecord) -> Verdict:
    failed = [each for each in record.results if each.is_failing and each.outcome != "xfailed"]
    gaps = [*green.gaps_in_the_run(record), *green.gaps_in_results(record.results)]
    gaps += record.measurement.doubts("server") if record.measurement else []
    checked = sum(result.is_checked for result in record.results)
    if failed:
        headline = f"{cases(len(failed))} failed, of {checked:,} checked."
    elif gaps:
        headline = "Nothing failed, but not all that is needed was checked."
        headline = headline if checked else green.NOTHING_CHECKED
    elif record.measurement and not record.gpus:
        headline = "The server was measured. `compare` judges this record beside another."
    else:
        headline = f"Nothing failed, of {cases(checked)} checked."
    expected = [result for result in record.results if result.outcome == "xfailed"]
    of_requests = [each for each in expected if each.known_bug and each.is_of_a_request]
    lasting = [each for each in expected if each.known_bug and not each.is_of_a_request]
    unchecked = [result for result in record.results if not result.is_checked]
    sections = [
        section("Failed", "bad", failed, record),
        section("Known bugs with no fix", "known", lasting, record),
        section("Known bugs that only some requests meet", "known", of_requests, record),
        section("Marked as xfail", "known", (r for r in expected if not r.known_bug), record),
        section("Not checked", "unchecked", unchecked, record),
    ]
    return Verdict(
        green.status_of(failed, gaps),
        headline,
        {"Run": record},
        caveats=list(record.measurement.notes) if record.measurement else [],
        sections=[each for each in sections if each.causes],
        gaps=[gap for gap in gaps if gap != headline],
        plots=list(speed.plots_of({"Run": record.measurement})) if record.measurement else [],
    )
