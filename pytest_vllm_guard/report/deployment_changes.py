"""Picks, from all that differs between two stacks, what differs for one deployment."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from pytest_vllm_guard import seams
from pytest_vllm_guard.engine.judgements import Deployment
from pytest_vllm_guard.engine.manifest import Rehearsal
from pytest_vllm_guard.report import manifests, miniature_changes
from pytest_vllm_guard.report.changes import (
    DEFAULTS,
    METRICS_GONE,
    SETTINGS,
    differences,
    texts_only_in,
)
from pytest_vllm_guard.report.measured.verdicts import SPEED
from pytest_vllm_guard.report.record import RunRecord
from pytest_vllm_guard.report.verdict import Changes

RUNS = "How it runs"
RELIED_ON = "Defaults that it relies on"
OVERRIDDEN = "Defaults of flags that it sets itself"
NEW_WARNINGS = "New warnings"

_ONLY_SMALL = "The full size was not rehearsed on both stacks, so this list may lack changes."
_TRANSFORMERS = ".models.transformers"


@dataclass(frozen=True)
class Sorted:
    its_own: list[Changes]
    notes: list[str]
    others: list[Changes]


def sort_out(old: RunRecord, new: RunRecord, changes: list[Changes]) -> Sorted:
    """`changes` has all that differs, apart from the two rehearsals of the deployment."""
    before, after = old.deployment, new.deployment
    assert after
    if before is None:
        return Sorted([], ["The old run has no deployment to compare with."], changes)
    by_title = {each.title: each for each in changes}
    by_title.pop(SETTINGS, None)
    relied_on, unused = _split_defaults(by_title.pop(DEFAULTS, Changes(DEFAULTS, [])), after)
    was, now = _rehearsal_of(before), _rehearsal_of(after)
    warnings = texts_only_in(_warnings(after), _warnings(before))
    its_own = [
        _how_it_runs(before, after),
        *miniature_changes.changes_of(old, new),
        *_kernels(was, now),
        by_title.pop(SPEED, Changes(SPEED, [])),
        relied_on,
        by_title.pop(METRICS_GONE, Changes(METRICS_GONE, [])),
        Changes.come(NEW_WARNINGS, warnings, are_sentences=True),
    ]
    its_own = [each for each in its_own if each.rows]
    is_only_small = any(each.miniature and not each.rehearsal for each in (before, after))
    notes = [_ONLY_SMALL] if is_only_small else list(_notes(was, now))
    notes += miniature_changes.notes_of(old, new)
    return Sorted(
        its_own,
        notes if its_own or notes else ["Nothing that the two rehearsals show."],
        [each for each in (*by_title.values(), *unused) if each.rows],
    )


def _rehearsal_of(deployment: Deployment) -> Rehearsal:
    """To a comparison, no rehearsal is one that stopped before it found anything."""
    return deployment.rehearsal or Rehearsal()


def _how_it_runs(before: Deployment, after: Deployment) -> Changes:
    old, new = _rehearsal_of(before), _rehearsal_of(after)
    was, now = _results(old), _results(new)
    backends = set(map(manifests.label_of, old.backends | new.backends))
    # What one of them did not reach has not changed.
    rows = differences(RUNS, was, now, only_shared=not (old.finished and new.finished)).rows
    rehearsed = [_briefly(*row) if row[0] in backends else row for row in rows]
    resolved = differences(RUNS, before.settings, after.settings, only_shared=True).rows
    is_said = manifests.label_of("attention") in was.keys() & now.keys()
    return Changes(RUNS, rehearsed + [r for r in resolved if not (is_said and r[0] == "backend")])


def _briefly(name: str, old: str, new: str) -> tuple[str, str, str]:
    """Leaves out the backends that both stacks use."""
    was, now = old.split(", "), new.split(", ")
    gone, come = ", ".join(_only_in(was, now)), ", ".join(_only_in(now, was))
    if gone and come:
        return name, gone, come
    return (name, f"with {gone}", "without it") if gone else (name, f"without {come}", "with it")


def _results(rehearsal: Rehearsal) -> dict[str, str]:
    found = manifests.settings_of(rehearsal)
    if name := found.get("implementation"):
        # The module is left out, as a class that has only moved is the same implementation.
        backend = " (Transformers backend)" if _TRANSFORMERS in name else ""
        found["implementation"] = name.rpartition(".")[2] + backend
    return found


def _kernels(old: Rehearsal, new: Rehearsal) -> Iterator[Changes]:
    if not (old.finished and new.finished):
        return
    was, now = map(_kernel_names, (old, new))
    yield Changes.come("Kernels that are new", _only_in(now, was))
    yield Changes.gone("Kernels that are gone", _only_in(was, now))
    late = texts_only_in(new.compiled_while_serving, old.compiled_while_serving)
    yield Changes.come("Newly compiled while serving", late)


def _kernel_names(rehearsal: Rehearsal) -> list[str]:
    named = (use for use in rehearsal.kernels if use.role != "generated")
    return [use.name for use in sorted(named, key=lambda use: -use.launches)]


def _only_in(these: list[str], those: list[str]) -> list[str]:
    others = set(those)
    return [name for name in dict.fromkeys(these) if name not in others]


def _split_defaults(defaults: Changes, deployment: Deployment) -> tuple[Changes, list[Changes]]:
    """A default of None is decided later, and the resolved settings show what became of it."""
    judged = [each.subject for each in deployment.judgements if each.subject[:1] == "-"]
    given = set(map(_setting, judged + deployment.unexercised))
    groups: dict[str, list[tuple[str, str, str]]] = {RELIED_ON: [], OVERRIDDEN: [], DEFAULTS: []}
    seen = set()
    for flag, old, new in sorted(defaults.rows, key=lambda row: row[0].startswith("--no-")):
        if (name := _setting(flag)) in seen:
            continue
        seen.add(name)
        is_shown_elsewhere = name in deployment.settings
        title = OVERRIDDEN if name in given else DEFAULTS if is_shown_elsewhere else RELIED_ON
        groups[title].append((flag, old, new))
    relied_on, *unused = (replace(defaults, title=k, rows=rows) for k, rows in groups.items())
    relied_on.rows.sort(key=lambda row: "None" in row[1:])
    return relied_on, unused


def _setting(flag: str) -> str:
    name = flag.partition(".")[0].lstrip("-").replace("-", "_")
    return re.sub("^(no_)?((en|dis)able_)?", "", name)


def _warnings(deployment: Deployment) -> list[str]:
    rehearsed = _rehearsal_of(deployment).warnings
    late = seams.pattern("report.compiled_while_serving")
    return [text for text in (*deployment.warnings, *rehearsed) if not late.search(text)]


def _notes(old: Rehearsal, new: Rehearsal) -> Iterator[str]:
    was, now = old.implementation, new.implementation
    if was and _TRANSFORMERS not in was and _TRANSFORMERS in now:
        yield (
            "The model moves from vLLM's own implementation to the Transformers backend, so the "
            "version of transformers now decides what runs. Compare its speed and its answers."
        )
    sides = [name for name, each in (("old", old), ("new", new)) if not each.finished]
    if sides:
        where = f"the {sides[0]} stack" if len(sides) == 1 else "either stack"
        yield f"The rehearsal did not finish on {where}, so this list may lack changes."
    elif bool(old.gaps) != bool(new.gaps):
        yield "One rehearsal has a gap, so some kernels may differ only for that reason."
