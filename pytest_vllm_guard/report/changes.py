"""Lists what differs between two stacks: versions, settings, flags, metrics and rehearsals."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from pytest_vllm_guard.core.findings import without_numbers
from pytest_vllm_guard.engine.judgements import Deployment
from pytest_vllm_guard.engine.manifest import Rehearsal
from pytest_vllm_guard.report import manifests
from pytest_vllm_guard.report.record import RunRecord
from pytest_vllm_guard.report.verdict import ABSENT, PRESENT, Changes

VERSIONS = "Versions"
SETTINGS = "Resolved settings"
DEFAULTS = "Defaults of flags"
METRICS_GONE = "Metrics that are gone"

# Some defaults, such as the name of a buffer in shared memory, are drawn anew at each start.
_RANDOM = re.compile(r"[0-9a-f]{32}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<=_mm_)[\w-]{22}")


def changes_between(old: RunRecord, new: RunRecord) -> list[Changes]:
    return [each for each in _changes(old, new) if each.rows]


def _changes(old: RunRecord, new: RunRecord) -> Iterator[Changes]:
    yield differences(VERSIONS, old.stack, new.stack)
    pairs = [
        (old.deployments[name], new.deployments[name])
        for name in old.deployments
        if name in new.deployments
    ]
    if not pairs and old.deployments and new.deployments:
        pairs = [(next(iter(old.deployments.values())), next(iter(new.deployments.values())))]
    metrics: list[list[str]] = (
        [old.metrics, new.metrics] if old.metrics and new.metrics else [[], []]
    )
    for before, after in pairs[:1]:
        was, now = _settings(before), _settings(after)
        yield differences(SETTINGS, was, now, only_shared=True)
        yield differences(DEFAULTS, _defaults(before), _defaults(after), only_shared=True)
        yield _gone("Flags that are gone", list(before.flag_defaults), list(after.flag_defaults))
        yield _gone("Variables that are gone", before.known_variables, after.known_variables)
        if before.metrics and after.metrics:
            metrics = [[*metrics[0], *before.metrics], [*metrics[1], *after.metrics]]
    yield _gone(METRICS_GONE, *metrics)
    added = _gone("Metrics that are new", *reversed(metrics))
    yield replace(added, rows=[(name, ABSENT, PRESENT) for name, *_ in added.rows])
    earlier = {each.test: each.rehearsal for each in manifests.manifests_of(old)}
    for later in {each.test: each for each in manifests.manifests_of(new)}.values():
        if later.test and later.test in earlier:  # the deployment's own is in deployment_changes
            for changes in _of_rehearsals(earlier[later.test], later.rehearsal):
                yield replace(changes, title=f"{later.title}: {changes.title}")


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
    known = set(map(without_numbers, those))
    fresh = {key: text for text in these if (key := without_numbers(text)) not in known}
    return list(fresh.values())


def _settings(deployment: Deployment) -> dict[str, Any]:
    memory = deployment.memory
    if memory is None or memory.unknowns:
        return deployment.settings
    return deployment.settings | {"estimated GiB of KV cache": round(memory.kv_available)}


def _defaults(deployment: Deployment) -> dict[str, str]:
    return {flag: _RANDOM.sub("RANDOM", text) for flag, text in deployment.flag_defaults.items()}


def differences(
    title: str, old: Mapping[str, Any], new: Mapping[str, Any], only_shared: bool = False
) -> Changes:
    names = [name for name in {**old, **new} if not only_shared or (name in old and name in new)]
    rows = [(name, str(old.get(name, ABSENT)), str(new.get(name, ABSENT))) for name in names]
    return Changes(title, [row for row in rows if row[1] != row[2]])


def _gone(title: str, old: list[str], new: list[str]) -> Changes:
    """Lists the names that only `old` has. An empty list means that its run stopped too early."""
    names = sorted(set(old) - set(new)) if new else []
    return Changes(title, [(name, PRESENT, ABSENT) for name in names])
