"""Formats a diagnosis as text or as JSON."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from pytest_vllm_guard.core.text import fit_to_show
from pytest_vllm_guard.known_bugs import KnownBug
from pytest_vllm_guard.triage.diagnosis import Diagnosis
from pytest_vllm_guard.triage.faults import Fault

_MOST_CRASHES = 10
_LONGEST_QUOTE = 1200


def as_json(found: Diagnosis) -> str:
    return json.dumps(_shown(_fields_of(found)), indent=2, allow_nan=False)


def _shown(value: object) -> object:
    """Each string is cleaned by itself, since hiding a secret in JSON text could break it."""
    if isinstance(value, dict):
        return {name: _shown(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_shown(each) for each in value]
    return fit_to_show(value) if isinstance(value, str) else value


def _fields_of(found: Diagnosis) -> dict[str, Any]:
    return {
        **_fault_as_json(found.fault),
        "family": found.family,
        "title": found.title,
        "error": _error_of(found),
        "vllm_frame": _vllms_frame(found) or None,
        "starts": len(found.lives),
        "came_up": found.came_up,
        "vllm_version": found.version,
        "known_bugs": [
            {
                "id": bug.id,
                "title": bug.title,
                "links": bug.links,
                "package": bug.package,
                "fixed_in": bug.fixed_in,
                "test": _test_of(bug),
            }
            for bug in found.bugs
        ],
        "next_steps": found.next_steps,
        "crashes": [_fault_as_json(each.fault) for each in found.crashes],
        "same_rank": found.same_rank,
        "notes": found.notes,
    }


def _fault_as_json(fault: Fault | None) -> dict[str, Any]:
    if fault is None:
        return dict.fromkeys(
            ("family", "evidence", "file", "line", "process", "pid", "rank", "where", "pod")
        )
    return {
        "family": fault.family,
        "evidence": fault.line.text,
        "file": fault.line.file,
        "line": fault.line.number,
        "process": fault.process,
        "pid": fault.pid,
        "rank": fault.rank,
        "where": fault.where or None,
        "pod": fault.line.pod or None,
    }


def _error_of(found: Diagnosis) -> str | None:
    if (error := found.error) is None:
        return None
    is_bare = error.message == "AssertionError" and error.statement
    return f"{error.message}: {error.statement}" if is_bare else error.message


def _vllms_frame(found: Diagnosis) -> str:
    own = found.fault.vllms_frame if found.fault else ""
    return own or (found.error.vllms_frame if found.error else "")


def _test_of(bug: KnownBug) -> str:
    return f"vllm-guard run -k {bug.id}"


def as_text(found: Diagnosis) -> Iterator[str]:
    yield f"{found.family}: {found.title}."
    if fault := found.fault:
        yield f"\n{_place(fault)}"
        text = fit_to_show(fault.line.text)
        yield f"  {text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + '...'}"
        yield from [f"  at {fault.where}"] if fault.where else []
        if (error := _error_of(found)) and error not in " ".join(fault.line.text.split()):
            yield f"  The error: {error}"
        if (frame := _vllms_frame(found)) and frame != fault.where:
            yield f"  vLLM's innermost frame: {frame}"
    if len(found.crashes) > 1:
        yield f"\n{len(found.crashes)} crashes, the latest first:"
        yield from (
            f"  {each.fault.family}, at {_place(each.fault)}"
            for each in found.crashes[::-1][:_MOST_CRASHES]
        )
        yield from ["  and more, which --json lists"] if len(found.crashes) > _MOST_CRASHES else []
    yield from (f"\n{note}" for note in found.notes)
    for bug in found.bugs:
        yield f"\nThis matches the known bug {bug.id}: {bug.title}."
        yield from (f"  {link}" for link in bug.links)
        fix = f"Fixed in {bug.package} {bug.fixed_in}" if bug.fixed_in else "No release has a fix"
        if bug.is_fixed_in({"vllm": found.version} if found.version else {}):
            fix += f", and this is {found.version}, so it may only look the same"
        yield f"  {fix}. Its test: {_test_of(bug)}"
    yield "\nNext:"
    yield from (f"  {number}. {step}" for number, step in enumerate(found.next_steps, 1))


def _place(fault: Fault) -> str:
    who = {
        "pod": fault.line.pod or None,
        "process": fault.process,
        "pid": fault.pid,
        "rank": fault.rank,
    }
    known = (f"{name} {value}" for name, value in who.items() if value is not None)
    return ", ".join((f"{fault.line.file}:{fault.line.number}", *known))
