"""Says how real ranks parted or stalled, with each one's call, size and stack."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

from pytest_vllm_guard.simulator.cuda import runtime
from pytest_vllm_guard.simulator.ranks.calls import Call, Stack

_MOST_FRAMES = 24
_PACKAGE = str(Path(__file__).parents[2])
_ONLY_PASS_CALLS_ON = (_PACKAGE, "/torch/_ops.py", "/torch/nn/modules/", "/torch/utils/")


@dataclass(frozen=True)
class Place:
    """Where one rank is."""

    name: str
    doing: str
    stack: Stack
    is_in_a_call: bool = True


def away(name: str, pid: int, stack: Stack | None, last: Call | None) -> Place:
    """This rank is in no call. It has no stack if it did not answer."""
    state = "is elsewhere" if stack else _state_of(pid)
    return Place(name, f"{state}, after {last}" if last else state, stack or [], is_in_a_call=False)


def has_ended(pid: int) -> bool:
    return _state_of(pid) == "has ended"


def _state_of(pid: int) -> str:
    try:
        status = psutil.Process(pid).status()
    except psutil.NoSuchProcess:
        return "has ended"
    words = {psutil.STATUS_ZOMBIE: "has ended", psutil.STATUS_STOPPED: "is stopped"}
    return words.get(status, "does not answer")


def report(code: str, heading: str, places: Iterable[Place], calls: Iterable[Call]) -> None:
    """The fault comes out of ledger.take_problems(), in the process that began the log."""
    alike: dict[tuple[str, str], list[str]] = defaultdict(list)
    for each in sorted(places, key=lambda each: (not each.is_in_a_call, each.name)):
        alike[each.doing, _in_lines(each.stack)].append(each.name)
    sentences = [(f"{_subject(names)} {doing}", lines) for (doing, lines), names in alike.items()]
    message = f"{heading}: {'; '.join(text for text, _ in sentences)}"
    message += "".join(f"\n\n{text}:\n{lines}" for text, lines in sentences if lines)
    names = ", ".join(sorted({each.name for each in calls}))
    fault = json.dumps({"message": message, "code": code, "calls": names})
    runtime.library().guard_report_ranks(fault.encode())


def _subject(names: list[str]) -> str:
    return f"each of {', '.join(names[:-1])} and {names[-1]}" if names[1:] else names[0]


def _in_lines(stack: Stack) -> str:
    theirs = [each for each in stack if not any(part in each[0] for part in _ONLY_PASS_CALLS_ON)]
    shown = reversed(theirs[:_MOST_FRAMES])
    return "\n".join(f'  File "{file}", line {line}, in {name}' for file, line, name in shown)
