"""Says what the run of a deployment left out, though that does not change its verdict."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_vllm_guard.report.deployment_text import unexercised_flags
from pytest_vllm_guard.report.record import RunRecord


def omissions_of(record: RunRecord) -> Iterator[str]:
    """What one act left out, the other may have had, so each is named if both ran."""
    deployment = record.deployment
    assert deployment
    full, small = deployment.rehearsal, deployment.miniature
    for text in full.left_out if full else ():
        yield f"At full size: {text}" if small else text
    if small and small.compared and not small.has_its_tokenizer:
        yield "In the miniature: The tokenizer was one of our own making, and not the model's."
    for text in small.run.left_out if small else ():
        yield f"In the miniature: {text}"
    if flags := unexercised_flags(deployment):
        yield f"These flags were parsed, and not exercised: {', '.join(flags)}."
    yield from deployment.notes
