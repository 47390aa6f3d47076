"""Picks, from all that differs between two stacks, what differs for one deployment."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from pytest_vllm_guard.engine.judgements import Deployment
from pytest_vllm_guard.engine.manifest import Rehearsal
from pytest_vllm_guard.report import manifests, miniature_changes, vllm_warnings
from pytest_vllm_guard.report.changes import (
    DEFAULTS,
    METRICS_GONE,
    SETTINGS,
    differences,
    texts_only_in,
)
from pytest_vllm_guard.report.kernel_changes import KernelChanges
from pytest_vllm_guard.report.measured.verdicts import SPEED
from pytest_vllm_guard.report.record import RunRecord
from pytest_vllm_guard.report.verdict import ABSENT, PRESENT, Changes

RUNS = "How it runs"
SLIGHT = "Slight differences"
RENAMED = "The same implementation under another name"
RELIED_ON = "Defaults that it relies on"
DECIDED_LATER = "Defaults that it now decides as it starts"
OVERRIDDEN = "Defaults of flags that it sets itself"
NEW_WARNINGS = "New warnings from vLLM"
NOTHING = "Nothing that the two rehearsals show."

_ONLY_SMALL = "The full size was not rehearsed on both stacks, so this list may lack changes."
_TRANSFORMERS = ".models.transformers"
# These backends are named by their classes. Attention's have the names that a flag takes.
_ROLES = {"moe": "MoE", "gemm": "GEMM", "all_reduce": "collectives", "all_to_all": "collectives"}
_OF_SEVERAL_RANKS = re.compile(r"all2all|^[dp]?cp_|eplb|_parallel_")
_SLIGHT_SHARE = 0.05

_Row = tuple[str, str, str]


@dataclass(frozen=True)
class Sorted:
    notes: list[str]
    others: list[Changes]
    """These differ between the stacks, and do not touch the deployment."""
    its_own: list[Changes] = field(default_factory=list)
    details: list[Changes] = field(default_factory=list)
    """These are of the deployment too, but call for no decision."""


def sort_out(old: RunRecord, new: RunRecord, changes: list[Changes]) -> Sorted:
    """`changes` has all that differs, apart from the two rehearsals of the deployment."""
    before, after = old.deployment, new.deployment
    assert after
    if before is None:
        return Sorted(["The old run has no deployment to compare with."], changes)
    by_title = {each.title: each for each in changes}
    by_title.pop(SETTINGS, None)
    relied_on, unused = _split_defaults(by_title.pop(DEFAULTS, Changes(DEFAULTS, [])), after)
    was, now = _rehearsal_of(before), _rehearsal_of(after)
    kernels = KernelChanges(was, now)
    runs = {title: Changes(title, []) for title in (RUNS, RENAMED, SLIGHT)}
    for title, row in (*_rehearsed(was, now, kernels), *_resolved(before, after)):
        runs[title].rows.append(row)
    its_own = _with_rows(
        runs.pop(RUNS),
        by_title.pop(SPEED, Changes(SPEED, [])),
        *relied_on,
        by_title.pop(METRICS_GONE, Changes(METRICS_GONE, [])),
        Changes.come(NEW_WARNINGS, vllm_warnings.new_ones(before, after), are_sentences=True),
    )
    late = texts_only_in(now.compiled_while_serving, was.compiled_while_serving)
    details = _with_rows(
        *runs.values(),
        *kernels.lists(new),
        Changes.come("Newly compiled while serving", late if was.finished else ()),
        *miniature_changes.changes_of(old, new),
    )
    is_only_small = any(each.miniature and not each.rehearsal for each in (before, after))
    notes = [_ONLY_SMALL] if is_only_small else [*kernels.sentences(new), *_notes(was, now)]
    notes = notes if its_own or notes else [NOTHING]
    notes += miniature_changes.notes_of(old, new)
    return Sorted(notes, _with_rows(*by_title.values(), *unused), its_own, details)


def _with_rows(*changes: Changes) -> list[Changes]:
    return [each for each in changes if each.rows]


def _rehearsal_of(deployment: Deployment) -> Rehearsal:
    """To a comparison, no rehearsal is one that stopped before it found anything."""
    return deployment.rehearsal or Rehearsal()


def _rehearsed(
    old: Rehearsal, new: Rehearsal, kernels: KernelChanges
) -> Iterator[tuple[str, _Row]]:
    """Yields each difference with the title of its list."""
    parts = {manifests.label_of(part): part for part in old.backends | new.backends}
    figures = {label: name for name, label in manifests.FIGURES.items()}
    # What one of them did not reach has not changed.
    before, after = map(manifests.settings_of, (old, new))
    found = differences("", before, after, only_shared=not (old.finished and new.finished))
    for label, was, now in found.rows:
        if part := parts.get(label):
            yield _of_backends(label, was, now, kernels.are_the_same_for(_ROLES.get(part, "")))
        elif name := figures.get(label):
            yield _of_a_figure((label, was, now), getattr(old, name), getattr(new, name))
        else:
            yield _of_models(label, was, now)


def _of_backends(label: str, old: str, new: str, has_its_kernels: bool) -> tuple[str, _Row]:
    """Leaves out the backends that both stacks use."""
    was, now = old.split(", "), new.split(", ")
    gone, come = (", ".join(n for n in a if n not in b) for a, b in ((was, now), (now, was)))
    if gone and come:
        return RENAMED if has_its_kernels else RUNS, (label, gone, come)
    if gone:
        return RUNS, (label, f"with {gone}", "without it")
    return RUNS, (label, f"without {come}", "with it")


def _of_a_figure(row: _Row, old: float | None, new: float | None) -> tuple[str, _Row]:
    """Any loss of KV cache counts, as the deployment's load may need all of it."""
    if not old or new is None:
        return RUNS, row
    (label, was, now), share = row, new / old - 1
    is_a_loss = label == manifests.FIGURES["kv_tokens"] and share < 0
    title = RUNS if is_a_loss or abs(share) >= _SLIGHT_SHARE else SLIGHT
    return title, (label, was, f"{now} ({share:+.{1 if abs(share) >= 0.001 else 3}%})")


def _of_models(label: str, old: str, new: str) -> tuple[str, _Row]:
    """A class that has kept either its module or its name is the same implementation."""
    (old_module, _, was), (new_module, _, now) = old.rpartition("."), new.rpartition(".")
    if old_module == new_module or was == now:
        return RENAMED, (label, old, new)
    was, now = (
        name + " (Transformers backend)" * (_TRANSFORMERS in module)
        for name, module in ((was, old_module), (now, new_module))
    )
    return RUNS, (label, was, now)


def _resolved(before: Deployment, after: Deployment) -> Iterator[tuple[str, _Row]]:
    is_said = all("attention" in _rehearsal_of(each).backends for each in (before, after))
    was, now = (
        each.settings | ({"model runner": each.sampling.runner} if each.sampling else {})
        for each in (before, after)
    )
    for row in differences("", was, now, only_shared=True).rows:
        if not (is_said and row[0] == "backend"):
            yield RUNS, row


def _split_defaults(
    defaults: Changes, deployment: Deployment
) -> tuple[list[Changes], list[Changes]]:
    """Returns the lists of those that it relies on, and of those that it does not."""
    judged = [each.subject for each in deployment.judgements if each.subject[:1] == "-"]
    given = set(map(_setting, judged + deployment.unexercised))
    has_one_rank = deployment.settings.get("gpus") == 1
    groups: dict[str, list[_Row]] = {RELIED_ON: [], DECIDED_LATER: [], OVERRIDDEN: [], DEFAULTS: []}
    seen = set()
    for flag, old, new in sorted(defaults.rows, key=lambda row: row[0].startswith("--no-")):
        if (name := _setting(flag)) in seen:
            continue
        seen.add(name)
        if name in given:
            groups[OVERRIDDEN].append((flag, old, new))
        elif name in deployment.settings or (has_one_rank and _OF_SEVERAL_RANKS.search(name)):
            groups[DEFAULTS].append((flag, old, new))  # the resolved settings show any effect
        elif new == "None":
            groups[DECIDED_LATER].append((flag, ABSENT, PRESENT))
        else:
            groups[RELIED_ON].append((flag, old, new))
    lists = [replace(defaults, title=title, rows=rows) for title, rows in groups.items()]
    return lists[:2], lists[2:]


def _setting(flag: str) -> str:
    name = flag.partition(".")[0].lstrip("-").replace("-", "_")
    return re.sub("^(no_)?((en|dis)able_)?", "", name)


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
    elif old.backends != new.backends and not (old.kernels and new.kernels):
        yield "A real GPU lists no kernels, so a backend may have only a new name."
