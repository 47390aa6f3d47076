"""Gives each start of a server its crash, with the line of the Linux kernel that explains it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from pytest_vllm_guard.triage.families import FAMILIES
from pytest_vllm_guard.triage.faults import Fault, Weight
from pytest_vllm_guard.triage.kernel_log import Burst
from pytest_vllm_guard.triage.lines import rank_in
from pytest_vllm_guard.triage.lives import Life


@dataclass
class Crash:
    fault: Fault
    life: Life | None = None
    notes: list[str] = field(default_factory=list)


def crashes_of(lives: list[Life], bursts: Sequence[Burst]) -> tuple[list[Crash], list[str]]:
    """Returns the crashes in the order of `lives`, and notes on the kernel's other lines."""
    unused = _Unused(bursts, {pid for life in lives for pid in life.processes})
    crashes = []
    # Match from the end, since the Linux log may lack early crashes and containers reuse pids.
    for life in reversed(lives):
        own = life.decisive()
        found = unused.of_pids(life.processes) if own or life is lives[-1] else []
        found = found or [each for each in unused.of_no_pid() if own and _explains(each, own)]
        burst = min(found, key=lambda each: (each.first.weight, -each.number), default=None)
        if burst and (own is None or _explains(burst, own)):
            unused.taken.add(burst.number)
            crashes.append(_joined(life, burst))
        elif own:
            crashes.append(Crash(_with_rank(own, life), life))
    crashes = _without_echoes(crashes[::-1])
    left = [
        each
        for each in bursts
        if each.number not in unused.taken
        and (each.is_of_a_server or (each.may_be_of_a_server and not lives))
    ]
    if not crashes:
        note = "No process in the server's log has this pid, so this may be of another run."
        return [Crash(each.first, notes=[note] * bool(lives)) for each in left], []
    families = {each.fault.family for each in crashes}
    others = [each.first for each in left if each.first.family not in families]
    return crashes, [
        f"The kernel's log also has {each.family}, at {each.line.file}:{each.line.number}."
        for each in others[-3:]
    ]


class _Unused:
    """Finds the latest unused bursts at once, however many there are."""

    def __init__(self, bursts: Iterable[Burst], known_pids: set[int]) -> None:
        self.taken: set[int] = set()
        self._stacks: dict[int | None, dict[object, list[Burst]]] = defaultdict(dict)
        for burst in bursts:
            sort = burst.first.family, burst.first.weight, burst.may_be_of_a_server
            for pid in known_pids.intersection(burst.pids) or [None]:
                self._stacks[pid].setdefault(sort, []).append(burst)

    def of_pids(self, pids: Iterable[int | None]) -> list[Burst]:
        stacks = [stack for pid in pids for stack in self._stacks.get(pid, {}).values()]
        for stack in stacks:
            while stack and stack[-1].number in self.taken:
                stack.pop()
        return [stack[-1] for stack in stacks if stack]

    def of_no_pid(self) -> list[Burst]:
        return self.of_pids([None])


def _without_echoes(crashes: list[Crash]) -> list[Crash]:
    """Each process may log to a file of its own, and most of those hold only wrapper errors."""
    files = {each.fault.line.file for each in crashes if each.fault.weight != Weight.WRAPPER}
    return [each for each in crashes if not files or each.fault.line.file in files]


def _explains(burst: Burst, own: Fault) -> bool:
    if not burst.may_be_of_a_server:
        return False
    if burst.first.family == own.family:
        return burst.first.weight == Weight.CAUSE
    sort = own.kind or ("death" if own.weight == Weight.WRAPPER else own.family)
    return sort in FAMILIES[burst.first.family].explains


def _joined(life: Life, burst: Burst) -> Crash:
    fault, notes = replace(burst.first), []
    if fault.pid in life.processes:
        fault.process = life.processes[fault.pid]
        fault.rank = rank_in(fault.process)
    elif fault.pid and not life.processes.keys() & burst.pids:
        notes.append(
            f"The server's log has no pid {fault.pid}, as is usual from a container, so the "
            "kernel's line was joined to this crash by the process's name, and the rank is the "
            "first that vLLM saw die. Check the line's time."
        )
    if len(burst.pids) > 1:
        notes.append(
            f"The kernel has such a line for {len(burst.pids)} processes: "
            f"{', '.join(map(str, burst.pids[:8]))}."
        )
    return Crash(_with_rank(fault, life), life, notes)


def _with_rank(fault: Fault, life: Life) -> Fault:
    death = life.of_kind("death")
    return replace(fault, rank=death.rank) if fault.rank is None and death else fault
