"""Reads the logs, and chooses the crash that leads, or shows that the server was healthy."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from pytest_vllm_guard import known_bugs
from pytest_vllm_guard.core.errors import Status
from pytest_vllm_guard.triage import rehearsal_command, signs
from pytest_vllm_guard.triage.crashes import Crash, crashes_of
from pytest_vllm_guard.triage.families import FAMILIES, advice_on_an_exception
from pytest_vllm_guard.triage.faults import Fault, Weight, fault_at
from pytest_vllm_guard.triage.kernel_log import KernelLog
from pytest_vllm_guard.triage.lines import Line
from pytest_vllm_guard.triage.lives import Life
from pytest_vllm_guard.triage.pods import Pods
from pytest_vllm_guard.triage.scanner import scan
from pytest_vllm_guard.triage.sources import CutArchive
from pytest_vllm_guard.triage.tracebacks import Raised

_MOST_PODS_NAMED = 8


@dataclass
class Diagnosis:
    family: str
    status: Status
    fault: Fault | None
    """The fault holds the line that decided the diagnosis."""
    version: str | None
    crashes: list[Crash] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    life: Life | None = None
    """The fault is of this start of the server."""
    lives: list[Life] = field(default_factory=list)
    """These are all the starts of that server, in order."""

    @property
    def title(self) -> str:
        if self.fault and self.fault.kind == "exception":
            return "This exception came first, and it is of no family that we know"
        if self.fault and self.fault.kind == "signal":
            return "Something sent a signal to the engine alone, and the server died of that"
        return FAMILIES[self.family].title

    @property
    def error(self) -> Raised | None:
        """This is the exception that decided, or else the first of that start."""
        if self.status != Status.FOUND or self.fault is None:
            return None
        if self.fault.raised or not self.life:
            return self.fault.raised
        return self.life.root or (self.life.echo if self.fault.weight == Weight.WRAPPER else None)

    @property
    def came_up(self) -> bool | None:
        """Says whether the latest start came up. It is None if the log does not show."""
        if not self.lives or not (self.lives[-1].ready or self.lives[-1].has_begun):
            return None
        return self.lives[-1].ready is not None

    @property
    def next_steps(self) -> list[str]:
        family, life = FAMILIES[self.family], self.life
        is_starting = bool(life and life.is_starting(self.error))
        line = f"{self.fault.line.text} {self.error or ''}" if self.fault else ""
        steps, is_rehearsed = family.advice(self.version, line), family.is_rehearsed
        if self.family == "unknown" and self.status == Status.NOT_CHECKED:
            steps = ["Give triage all that the server wrote, and the output of `dmesg -T` too."]
        elif self.fault and self.fault.kind == "exception":
            steps, is_rehearsed = advice_on_an_exception(is_starting, self.version), is_starting
        elif self.family == "cuda_oom":  # a rehearsal has the GPU to itself
            is_rehearsed = is_starting and "Free memory" not in line
        if (
            is_rehearsed
            and life
            and life.launch
            and (step := rehearsal_command.step_for(life.launch))
        ):
            steps.append(step)
        return steps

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
    kernel, lives, unread, doubts = KernelLog(), list[Life](), list[Line](), list[str]()
    for name, blocks in logs.items():
        pods = Pods(kernel, name)
        scan(_up_to_a_cut(blocks, doubts), name, pods)
        for log in pods.logs.values():
            unread += log.finish()
            lives += [life for life in log.lives if not life.is_empty]
    crashes, notes = crashes_of(lives, kernel.bursts)
    found = _of_crashes(crashes) if crashes else _of_no_crash(lives, unread, doubts)
    if life := found.life:
        found.lives = [each for each in lives if (each.file, each.pod) == (life.file, life.pod)]
    seen = (each.version for each in filter(None, (life, *reversed(lives))))
    found.version = version or next(filter(None, seen), None)
    found.notes += [*notes, *doubts, *_about_starts(found), *_about_pods(found, lives)]
    found.notes += _about_deaths(found)
    other = life and life.bystander
    if other and other is not found.error:
        found.notes.append(f"An error outside vLLM is at line {other.line.number}: {other}")
    error, root = found.error, life and life.root
    if error and root and root.line.number < error.line.number and root.chain == error.chain:
        found.notes.append(f"It was raised in handling an earlier error: {root}")
    if life and life.dump and found.fault and found.fault.line is not life.dump:
        found.notes.append(f"vLLM's watchdog fired at line {life.dump.number}: {life.dump.message}")
    return found


def diagnose_text(log: str) -> Diagnosis:
    return diagnose({"the server's log": [log.encode(errors="replace")]})


def _up_to_a_cut(blocks: Iterable[bytes], doubts: list[str]) -> Iterator[bytes]:
    try:
        yield from blocks
    except CutArchive as cut:
        doubts.append(f"{cut}.")


def _of_crashes(crashes: list[Crash]) -> Diagnosis:
    """Each log's latest crash may lead. Among those, a cause beats the symptoms of other logs."""
    latest = {(c.life.file, c.life.pod) if c.life else c.fault.family: c for c in crashes}
    crash = min(latest.values(), key=lambda c: (c.fault.family == "unknown", c.fault.weight))
    fault = crash.fault
    return Diagnosis(fault.family, Status.FOUND, fault, None, crashes, [*crash.notes], crash.life)


def _of_no_crash(lives: list[Life], unread: list[Line], doubts: list[str]) -> Diagnosis:
    """`healthy` needs a server that came up at its latest start, and nothing left unread."""
    found = Diagnosis("unknown", Status.NOT_CHECKED, None, None)
    latest = {(each.file, each.pod): each for each in lives}.values()
    found.life = next((each for each in latest if each.has_begun and not each.ready), None)
    ready = next((each for each in reversed(lives) if each.ready), None)
    if unread:
        found.fault = fault_at("unknown", Weight.UNEXPLAINED, unread[0])
        found.notes.append("This traceback has no exception at its end. It may have been cut off.")
    elif found.life:
        if wait := found.life.wait:
            found.family = "hang_during_startup"
            found.fault = fault_at(found.family, Weight.STALL, wait)
        elif milestone := found.life.milestone:
            found.fault = fault_at("unknown", Weight.WRAPPER, milestone)
        found.notes.append(
            f"The log ends during a start{', as it waits for other processes' * bool(wait)}, with "
            "no fault. The server may still be starting, hang, or have been killed. If it still "
            "runs, `py-spy dump` shows where each process is."
        )
    elif doubt := next(filter(None, (each.doubt for each in latest)), None):
        found.fault = fault_at("unknown", Weight.UNEXPLAINED, doubt.line)
        found.notes.append(doubt.reason)
    elif not (ready and ready.ready):
        if error := next(filter(None, (each.suspect for each in latest)), None):
            found.fault = fault_at("unknown", Weight.SUSPECT, error.line, raised=error)
            found.notes.append("Nothing shows that this error ended the server.")
        found.notes.append(
            "They show no fault, and no server that came up. Is this all of the server's output?"
        )
    elif not doubts:
        found.family, found.status, found.life = "healthy", Status.NOTHING_FOUND, ready
        found.fault = fault_at("healthy", Weight.WRAPPER, ready.ready)
        if survived := ready.survived:
            found.notes.append(f"It went on after the error at line {survived.line.number}.")
        found.notes += [f"It was asked to stop, at line {ready.stop.number}."] if ready.stop else []
        found.notes += [
            f"Its last report, at line {each.number}, has one request and no token, as in a long "
            "prefill. If that request never ended, the engine hung."
            for each in ready.prefills.values()
            if not ready.stop
        ]
    return found


def _about_starts(found: Diagnosis) -> Iterator[str]:
    if len(found.lives) > 1:
        last = found.lives[-1]
        fate = f"came up, at line {last.ready.number}" if last.ready else "is not seen to come up"
        if found.status == Status.FOUND:
            fate += ", and this is its fault" if last is found.life else ", and shows no fault"
        yield f"The log has {len(found.lives):,} starts. The latest {fate}."


def _about_pods(found: Diagnosis, lives: list[Life]) -> Iterator[str]:
    states = {each.pod: "came up" if each.ready else "shows no start" for each in lives if each.pod}
    crashed = {c.life.pod: f"has {c.fault.family}" for c in found.crashes if c.life and c.life.pod}
    if len(states) > 1:
        ordered = list((crashed | states | crashed).items())
        listed = "; ".join(f"{pod} {state}" for pod, state in ordered[:_MOST_PODS_NAMED])
        yield f"The {len(states):,} pods were judged apart: {listed}."


def _about_deaths(found: Diagnosis) -> Iterator[str]:
    fault = found.fault
    if fault and fault.weight == Weight.WRAPPER and found.status == Status.FOUND:
        yield "This only passes on an earlier fault, which is further up or in another log."
    if fault and fault.kind == "death" and re.search(signs.IS_SIGKILL, fault.line.message):
        if found.life and found.life.stop:
            yield "That is SIGKILL after a request to stop, so its time to end probably ran out."
        else:
            yield "That is SIGKILL, which most often comes from the OOM killer."
    ranks = Counter(each.fault.rank for each in found.crashes if each.fault.rank is not None)
    if found.same_rank:
        yield (
            f"The same rank, {min(ranks)}, died in all {ranks.total()} crashes that name one. "
            "Reorder CUDA_VISIBLE_DEVICES: if the fault follows the card, it is the card's."
        )
    elif found.same_rank is False:
        listed = ", ".join(map(str, ranks))
        yield f"Different ranks died ({listed}), which speaks against one bad GPU."
