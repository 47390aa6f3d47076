"""Finds what the old stack's rehearsal checked and the new one's did not. Each is a gap."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_vllm_guard.engine.manifest import Miniature, Rehearsal
from pytest_vllm_guard.report.record import RunRecord
from pytest_vllm_guard.report.served_parts import SERVED

# These audit one attention backend, so a stack that chooses another has no use for them.
_OF_A_BACKEND = {"plan", "launches"}
_LACKS = {
    "no_tokenizer": "the tokenizer",
    "no_processor": "the processor",
    "no_remote_code": "the model's own code",
    "no_drafter": "the drafter",
}


def gaps_between(old: RunRecord, new: RunRecord) -> Iterator[str]:
    """A rehearsal that did not finish has a failure or a gap of its own."""
    before = _finished(old)
    for name, (now, is_real) in _finished(new).items():
        if name in before:
            was, was_real = before[name]
            for lost in _lost(was, now, has_moved_to_hardware=is_real and not was_real):
                yield f"The old rehearsal{name} had {lost}, and the new one did not."
    earlier = _miniatures(old)
    for name, small in _miniatures(new).items():
        if (was_small := earlier.get(name)) and was_small.has_passed:
            if small is None and name:  # the deployment's has a result, which is missed
                yield f"The old rehearsal{name} had a miniature, and the new one did not."
            elif small and small.has_passed:
                if _lost_its_reference(was_small, small):
                    yield f"Only the old miniature{name} was compared with transformers."
                for check in sorted(SERVED & {*was_small.run.checks} - {*small.run.checks}):
                    yield f"Only the old miniature{name} had the check {check!r}."


def _lost_its_reference(was: Miniature, now: Miniature) -> bool:
    return was.has_an_outside_reference and not now.has_an_outside_reference


def _miniatures(record: RunRecord) -> dict[str, Miniature | None]:
    found = {"": record.deployment.miniature} if record.deployment else {}
    own = (each for each in record.results if each.miniature or each.rehearsal)
    return found | {f" in {each.id}": each.miniature for each in own if each.outcome == "passed"}


def _finished(record: RunRecord) -> dict[str, tuple[Rehearsal, bool]]:
    """Returns each rehearsal, and whether its GPU was real, by the words that tell it apart."""
    found = [("", each.gpu_class, each.rehearsal) for each in filter(None, [record.deployment])]
    others = (each for each in record.deployments.values() if each is not record.deployment)
    found += [(f" on {each.gpu_class}", each.gpu_class, each.rehearsal) for each in others]
    found += [(f" in {each.id}", each.gpu or "", each.rehearsal) for each in record.results]
    return {
        name: (rehearsal, gpu in record.gpus and not record.gpus[gpu]["simulated"])
        for name, gpu, rehearsal in found
        if rehearsal and rehearsal.finished
    }


def _lost(was: Rehearsal, now: Rehearsal, has_moved_to_hardware: bool) -> Iterator[str]:
    if was.checkpoint and not now.checkpoint:
        yield "the checkpoint's headers"
    lacked = {*now.left_out_codes} - {*was.left_out_codes}
    yield from sorted(what for code, what in _LACKS.items() if code in lacked)
    checks = {*was.checks} - {*now.checks}
    if has_moved_to_hardware:  # a real GPU refuses a bad launch itself
        checks -= {"refusals", "launches"}
    if {*was.backends.get("attention", ())} - {*now.backends.get("attention", ())}:
        checks -= _OF_A_BACKEND
    yield from (f"the check {each!r}" for each in sorted(checks))
