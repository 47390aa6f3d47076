"""Lists what differs between two stacks: versions, settings, flags, metrics and rehearsals."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from pytest_vllm_guard.core.findings import without_numbers
from pytest_vllm_guard.engine.judgements import Deployment
from pytest_vllm_guard.engine.manifest import Rehearsal
from pytest_vllm_guard.report import manifests
from pytest_vllm_guard.report.migration import steady_defaults
from pytest_vllm_guard.report.record import RunRecord
from pytest_vllm_guard.report.verdict import ABSENT, Changes

VERSIONS = "Versions"
SETTINGS = "Resolved settings"
DEFAULTS = "Defaults of flags"
METRICS_GONE = "Metrics that are gone"

_TELLING = 300
"""So many letters tell a text apart. Earlier records kept only the start of a long one."""


def changes_between(old: RunRecord, new: RunRecord) -> list[Changes]:
    return [each for each in _changes(old, new) if each.rows]


def _changes(old: RunRecord, new: RunRecord) -> Iterator[Changes]:
    yield differences(VERSIONS, old.stack, new.stack)
    metrics_before: list[str] = []
    metrics_after: list[str] = []
    if old.metrics and new.metrics:
        metrics_before, metrics_after = old.metrics, new.metrics
    if old.deployments and new.deployments:
        before, after = _counterparts(old, new)
        yield differences(SETTINGS, _settings(before), _settings(after), only_shared=True)
        was, now = map(steady_defaults, (before, after))
        yield differences(DEFAULTS, was, now, only_shared=True)
        yield Changes.gone("Flags that are gone", _lost(before.flag_defaults, after.flag_defaults))
        variables = _lost(before.known_variables, after.known_variables)
        yield Changes.gone("Variables that are gone", variables)
        if before.metrics and after.metrics:
            metrics_before = [*metrics_before, *before.metrics]
            metrics_after = [*metrics_after, *after.metrics]
    yield Changes.gone(METRICS_GONE, _lost(metrics_before, metrics_after))
    yield Changes.come("Metrics that are new", _lost(metrics_after, metrics_before))
    earlier = {each.test: each.rehearsal for each in manifests.manifests_of(old)}
    for later in {each.test: each for each in manifests.manifests_of(new)}.values():
        if later.test and later.test in earlier:  # the deployment's own is in deployment_changes
            for changes in _of_rehearsals(earlier[later.test], later.rehearsal):
                yield replace(changes, title=f"{later.title}: {changes.title}")


def _counterparts(old: RunRecord, new: RunRecord) -> tuple[Deployment, Deployment]:
    """Returns the deployments on the first GPU class that both have, or else the first of each."""
    for name, deployment in old.deployments.items():
        if name in new.deployments:
            return deployment, new.deployments[name]
    return next(iter(old.deployments.values())), next(iter(new.deployments.values()))


def _of_rehearsals(old: Rehearsal, new: Rehearsal) -> Iterator[Changes]:
    # What one of them did not reach has not changed.
    are_whole = old.finished and new.finished
    was, now = manifests.settings_of(old), manifests.settings_of(new)
    yield differences("its results", was, now, only_shared=not are_whole)
    if not are_whole:
        return
    before, after = ({use.name: use.evidence for use in each.kernels} for each in (old, new))
    yield differences("kernels", before, after)
    yield _come_and_gone(
        "compiled while serving", old.compiled_while_serving, new.compiled_while_serving
    )
    yield _come_and_gone("warnings", old.warnings, new.warnings)


def _come_and_gone(title: str, old: list[str], new: list[str]) -> Changes:
    rows = [(text, "no", "yes") for text in texts_only_in(new, old)]
    return Changes(title, rows + [(text, "yes", "no") for text in texts_only_in(old, new)])


def texts_only_in(these: list[str], those: list[str]) -> list[str]:
    """Texts that differ only in their numbers count as the same."""

    def key(text: str) -> str:
        return without_numbers(text)[:_TELLING]

    known = set(map(key, those))
    return list({key(text): text for text in these if key(text) not in known}.values())


def _settings(deployment: Deployment) -> dict[str, Any]:
    memory = deployment.memory
    if memory is None or memory.unknowns:
        return deployment.settings
    return deployment.settings | {"estimated GiB of KV cache": round(memory.kv_available)}


def differences(
    title: str, old: Mapping[str, Any], new: Mapping[str, Any], only_shared: bool = False
) -> Changes:
    names = [name for name in {**old, **new} if not only_shared or (name in old and name in new)]
    rows = [(name, str(old.get(name, ABSENT)), str(new.get(name, ABSENT))) for name in names]
    return Changes(title, [row for row in rows if row[1] != row[2]])


def _lost(these: Collection[str], those: Collection[str]) -> list[str]:
    """Lists the names that only `these` has. If `those` is empty, its run stopped too early."""
    return sorted(set(these) - set(those)) if those else []
