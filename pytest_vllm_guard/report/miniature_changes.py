"""Compares the miniatures of one deployment on two stacks."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.engine.manifest import Miniature
from pytest_vllm_guard.report.changes import differences
from pytest_vllm_guard.report.record import BOTH_MINIATURES, MINIATURE, Result, RunRecord
from pytest_vllm_guard.report.verdict import Changes


def _both(old: RunRecord, new: RunRecord) -> tuple[Miniature, Miniature] | None:
    """One that failed or has a gap has a result of its own that says so."""
    was, now = (each.deployment and each.deployment.miniature for each in (old, new))
    return (was, now) if was and now and was.has_passed and now.has_passed else None


def _distance(was: Miniature, now: Miniature) -> tuple[float, float] | None:
    """Returns how far their answers are apart, and how far their rounding may take them."""
    if not (was.weights == now.weights and was.probe and len(was.probe) == len(now.probe)):
        return None
    distance = max(abs(a - b) for a, b in zip(was.probe, now.probe, strict=True))
    return distance, (was.limit or 0) + (now.limit or 0)


def results_of(old: RunRecord, new: RunRecord) -> list[Result]:
    """Each stack has its own reference, so both may pass and still answer differently."""
    if not ((both := _both(old, new)) and (found := _distance(*both))):
        return []
    its = next((each for each in new.results if each.id == MINIATURE), Result("", "passed"))
    result = Result(BOTH_MINIATURES, "passed", gpu=its.gpu, evidence=its.evidence)
    result.of_deployment, result.ran_on, result.checks = True, its.ran_on, ["numbers"]
    distance, limit = found
    if distance > limit:
        text = (
            f"with the same weights, the two stacks' miniatures differ by {distance:.3g} nats on "
            f"one prompt, and their rounding explains {limit:.3g}"
        )
        result.outcome, result.finding = "failed", Finding("check", text, code="answers.changed")
    return [result]


def notes_of(old: RunRecord, new: RunRecord) -> Iterator[str]:
    if not (both := _both(old, new)):
        return
    if not (found := _distance(*both)):
        yield "The two miniatures have different weights, so their answers were not compared."
    elif found[0] <= found[1]:
        yield (
            f"The two miniatures answer alike: they differ by at most {found[0]:.3g} nats, and "
            f"the limit is {found[1]:.3g}."
        )


def changes_of(old: RunRecord, new: RunRecord) -> Iterator[Changes]:
    if not (both := _both(old, new)):
        return
    was, now = ({*each.contracts} for each in both)
    yield Changes.come("Contracts that are new in the miniature", sorted(now - was))
    yield Changes.gone("Contracts that are gone from the miniature", sorted(was - now))
    before, after = ({"reference": each.reference} for each in both)
    yield differences("The miniature", before, after)
