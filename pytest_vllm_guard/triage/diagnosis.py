"""Matches the Linux kernel's log to each server run, and names the cause of each crash."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from pytest_vllm_guard import known_bugs
from pytest_vllm_guard.core.errors import Status
from pytest_vllm_guard.triage.families import FAMILIES
from pytest_vllm_guard.triage.faults import Fault, Weight
from pytest_vllm_guard.triage.kernel_log import Burst, KernelLog
from pytest_vllm_guard.triage.lines import rank_in
from pytest_vllm_guard.triage.scanning import scan
from pytest_vllm_guard.triage.server_log import Life, ServerLog


@dataclass
class Crash:
    fault: Fault
    version: str | None = None
    notes: list[str] = field(default_factory=list)


@dataclass
class Diagnosis:
    family: str
    status: Status
    fault: Fault | None
    """The fault holds the line that decided the diagnosis."""
    version: str | None
    crashes: list[Crash]
    notes: list[str]

    @property
    def title(self) -> str:
        if self.fault and self.fault.kind == "exception":
            return "This exception came first, and it is of no family that we know"
        return FAMILIES[self.family].title

    @property
    def next_steps(self) -> list[str]:
        return FAMILIES[self.family].advice(self.version)

    @property
    def bugs(self) -> list[known_bugs.KnownBug]:
        fault = self.fault
        return (
            known_bugs.in_log(self.family, f"{fault.line.text} (at {fault.where})") if fault else []
        )

    @property
    def same_rank(self) -> bool | None:
        """Says whether one rank died each time. It is None unless two crashes name a rank."""
        ranks = [each.fault.rank for each in self.crashes if each.fault.rank is not None]
        return len(set(ranks)) == 1 if len(ranks) > 1 else None


def diagnose(logs: Mapping[str, Iterable[bytes]], version: str | None = None) -> Diagnosis:
    """`logs` maps each file's name to its blocks of UTF-8."""
    kernel, lives = KernelLog(), list[Life]()
    for name, blocks in logs.items():
        server = ServerLog(kernel)
        scan(blocks, name, server)
        lives += [life for life in server.lives if life.ready or life.processes or life.faults]
    crashes, notes = _crashes(lives, kernel.bursts)
    seen = next((life.version for life in reversed(lives) if life.version), None)
    if crashes:
        first = min(
            crashes, key=lambda crash: (crash.fault.family == "unknown", crash.fault.weight)
        )
        found = Diagnosis(
            first.fault.family,
            Status.FOUND,
            first.fault,
            version or first.version or seen,
            crashes,
            first.notes + notes,
        )
        found.notes += _about_ranks(found)
        return found
    if ready := next((life.ready for life in reversed(lives) if life.ready), None):
        fault = Fault("healthy", Weight.WRAPPER, ready, process=ready.process, pid=ready.pid)
        return Diagnosis("healthy", Status.NOTHING_FOUND, fault, version or seen, [], notes)
    notes.append(
        "They show no fault, and no server that came up. Is this all of the server's output?"
    )
    return Diagnosis("unknown", Status.NOT_CHECKED, None, version or seen, [], notes)


def diagnose_text(log: str) -> Diagnosis:
    return diagnose({"the server's log": [log.encode(errors="replace")]})


def _crashes(lives: list[Life], bursts: list[Burst]) -> tuple[list[Crash], list[str]]:
    left = list(bursts)
    joined = [[each for each in bursts if life.processes.keys() & each.pids] for life in lives]
    crashes: list[Crash] = []
    # Match from the end, since the Linux log may lack early crashes and containers reuse pids.
    for life, by_pid in reversed(list(zip(lives, joined, strict=True))):
        own = life.decisive()
        mine = [each for each in by_pid if each in left] if own or life is lives[-1] else []
        guessed = [
            each
            for each in left
            if own and _explains(each, own) and not any(each in other for other in joined)
        ]
        burst = min(reversed(mine or guessed), key=lambda each: each.first.weight, default=None)
        if burst and (own is None or _explains(burst, own)):
            left.remove(burst)
            crashes.insert(0, _joined(life, burst))
        elif own:
            crashes.insert(0, Crash(_with_rank(own, life), life.version))
    # Each process may log to a file of its own, and most of those hold only wrapper errors.
    if files := {each.fault.line.file for each in crashes if each.fault.weight != Weight.WRAPPER}:
        crashes = [
            c for c in crashes if c.fault.weight != Weight.WRAPPER or c.fault.line.file in files
        ]
    left = [each for each in left if each.is_of_a_server or (each.may_be_of_a_server and not lives)]
    if crashes:
        others = [
            each.first for each in left if all(each.first.family != c.fault.family for c in crashes)
        ]
        return crashes, [
            f"The kernel's log also has {each.family}, at {each.line.file}:{each.line.number}."
            for each in others[-3:]
        ]
    note = (
        ["No process in the server's log has this pid, so this may be of another run."]
        if lives
        else []
    )
    return [Crash(each.first, notes=note) for each in left], []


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
    return Crash(_with_rank(fault, life), life.version, notes)


def _with_rank(fault: Fault, life: Life) -> Fault:
    death = life.of_kind("death")
    return replace(fault, rank=death.rank) if fault.rank is None and death else fault


def _about_ranks(found: Diagnosis) -> list[str]:
    notes = []
    if found.fault and re.search(r"code:? (-9|137)\b", found.fault.line.message):
        notes.append("That code is SIGKILL, which most often comes from the OOM killer.")
    ranks = Counter(each.fault.rank for each in found.crashes if each.fault.rank is not None)
    if found.same_rank:
        notes.append(
            f"The same rank, {min(ranks)}, died in all {ranks.total()} crashes that name one. "
            "Reorder CUDA_VISIBLE_DEVICES: if the fault follows the card, it is the card's."
        )
    elif found.same_rank is False:
        listed = ", ".join(map(str, ranks))
        notes.append(f"Different ranks died ({listed}), which speaks against one bad GPU.")
    return notes
