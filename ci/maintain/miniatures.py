"""Runs one miniature for a maintainer's script, in the stack of this Python."""

from __future__ import annotations

import shlex
from pathlib import Path

import msgspec

from pytest_vllm_guard.deployment import commands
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


def in_words(miniature: Miniature) -> str:
    if failure := miniature.run.failure:
        return f"FAILED: {failure.finding}"
    if miniature.run.gaps:
        return f"not checked: {'; '.join(miniature.run.gaps)}"
    return (
        f"passed: {miniature.compared:,} compared with {miniature.reference}; largest error "
        f"{miniature.largest_error:.3f} of {miniature.limit:.3f}, "
        f"mean {miniature.mean_error:.4f} of {miniature.mean_limit:.4f}"
    )
