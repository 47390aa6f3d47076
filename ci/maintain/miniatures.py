"""Runs one miniature for a maintainer's script, in the stack of this Python."""

from __future__ import annotations

import shlex
from pathlib import Path

import msgspec

from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.core.installed import versions
from pytest_vllm_guard.deployment import commands
from pytest_vllm_guard.engine import wrong_replies
from pytest_vllm_guard.engine.acts import Acts
from pytest_vllm_guard.engine.manifest import Miniature, Rehearsal
from pytest_vllm_guard.hardware.profiles import PROFILES


def computed(command: str, record: Path, gpu: str = "h100", seeds: int = 1) -> Miniature:
    """A record that is there already is used. Its errors are of the seed nearest to a limit."""
    if not record.exists():
        served, target = commands.from_words(shlex.split(command)), PROFILES[gpu].simulated()
        acts = Acts(served, target, 0, lambda _: None, diagnoses=False, seeds=seeds)
        found = acts.rehearse("miniature")
        reasons = [each.text for each in found.judgements if each.outcome != "passed"]
        miniature = found.miniature or Miniature(Rehearsal(gaps=reasons, gap_codes=["refused"]))
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_bytes(msgspec.json.encode(miniature))
    return msgspec.json.decode(record.read_bytes(), type=Miniature)


def fault_of(miniature: Miniature) -> Finding | None:
    """A wrong reply counts unless a known bug explains it."""
    if failure := miniature.run.failure:
        return failure.finding
    facts, gpu = {"act": ["miniature"]}, PROFILES["h100"].simulated()
    replies = wrong_replies.judged(miniature.kinds, facts, gpu, versions())
    return next((each.finding for each in replies if each.finding and not each.bug), None)


def in_words(miniature: Miniature) -> str:
    if finding := fault_of(miniature):
        return f"FAILED: {finding}"
    if miniature.run.gaps:
        return f"not checked: {'; '.join(miniature.run.gaps)}"
    return (
        f"passed: {miniature.compared:,} compared with {miniature.reference}; largest error "
        f"{miniature.largest_error:.3f} of {miniature.limit:.3f}, "
        f"mean {miniature.mean_error:.4f} of {miniature.mean_limit:.4f}"
    )
