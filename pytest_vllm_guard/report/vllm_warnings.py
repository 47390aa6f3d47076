"""Picks those of vLLM's warnings that an operator should read."""

from __future__ import annotations

from pytest_vllm_guard import seams
from pytest_vllm_guard.engine.judgements import Deployment
from pytest_vllm_guard.report.changes import texts_only_in
from pytest_vllm_guard.report.manifests import without_late_kernels


def deprecations(deployment: Deployment) -> list[str]:
    """These count even if the old stack gave them too, as a later one may refuse the setting."""
    return list(filter(seams.pattern("report.deprecated").search, _warnings(deployment)))


def new_ones(before: Deployment, after: Deployment) -> list[str]:
    """The deprecations have a list of their own."""
    return texts_only_in(_warnings(after), _warnings(before) + deprecations(after))


def _warnings(deployment: Deployment) -> list[str]:
    rehearsed = deployment.rehearsal.warnings if deployment.rehearsal else []
    return texts_only_in(without_late_kernels(deployment.warnings + rehearsed), [])
