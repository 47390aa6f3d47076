"""Explains a test's failure from the state of its processes, both living and dead."""

from __future__ import annotations

import signal
import time
from dataclasses import replace
from pathlib import Path

import psutil

from pytest_vllm_guard.core.findings import Finding, FindingKind
from pytest_vllm_guard.datatypes.errors import Symptom
from pytest_vllm_guard.isolation import crash_recorder, deaths
from pytest_vllm_guard.isolation.deaths import Explanation
from pytest_vllm_guard.isolation.inspection import is_stopped, look_at
from pytest_vllm_guard.isolation.processes import command_of
from pytest_vllm_guard.isolation.records import Delivery, Record, read_records
from pytest_vllm_guard.isolation.stacks import ProcessStacks
from pytest_vllm_guard.isolation.wire import WIRE_LOST_STATUS

_MOST_PROCESSES = 12
_ROUTINE_SIGNALS = (signal.SIGINT, signal.SIGPIPE)
_ROUTINE_COMMAND = "multiprocessing.resource_tracker"


class Diagnosis:
    def __init__(self, records: Path, why_unrecorded: str | None = None) -> None:
        self._records = records
        self._why_unrecorded = why_unrecorded
        self._commands: dict[int, str] = {}
        self.start_test(time.monotonic_ns())

    @classmethod
    def within_a_test(cls) -> Diagnosis:
        """Lets a test follow what happens to its own descendants from now on."""
        return cls(crash_recorder.records_of_this_process())

    def start_test(self, nanoseconds: int) -> None:
        self._started = nanoseconds
        self._oom_kills = deaths.count_oom_kills()

    def note(self, processes: list[psutil.Process]) -> None:
        """Remembers each process's command line, which cannot be read after a SIGKILL."""
        self._commands.update({p.pid: name for p in processes if (name := command_of(p))})

    def forget(self) -> None:
        """Deletes the records, once all processes below the fork server have ended."""
        self._commands.clear()
        for record in read_records(self._records):
            if record.kind != "python" or not psutil.pid_exists(record.pid):
                record.path.unlink(missing_ok=True)

    def explain_end(self, pid: int, status: int) -> Explanation:
        """`status` is negative for a signal, as in subprocess."""
        records = [r for r in read_records(self._records) if r.pid == pid and r.kind != "reaped"]
        if status >= 0:
            exits = (record.stacks() for record in records if record.kind == "exited")
            stacks = next(exits, ProcessStacks(pid, missing=["its stacks, which it did not write"]))
            kind, symptom = deaths.explain_exit(status)
            if status == WIRE_LOST_STATUS:  # the stack trace would show only where we noticed
                stacks = ProcessStacks(pid)
        else:
            kind = "crash"
            stacks, delivery = self._examine(pid, Delivery(-status), records)
            symptom = deaths.explain_signal(pid, delivery, self._ran_out_of_memory())
        return self._with_descendants(stacks, kind, symptom, [])

    def explain_hang(
        self,
        process: psutil.Process,
        others: list[psutil.Process],
        kind: FindingKind,
        symptom: Symptom,
    ) -> Explanation:
        if is_stopped(process):
            symptom = symptom.with_clue("stopped", "the process is stopped, as by SIGSTOP")
        stacks, *living = look_at([process, *_worth_a_look(others)], self._records)
        return self._with_descendants(stacks, kind, symptom, living)

    def explain_failure(self, pid: int, others: list[psutil.Process]) -> Explanation | None:
        """Looks for a descendant that may explain an ordinary test failure."""
        cause, blocks = self._descendants(pid, look_at(_worth_a_look(others), self._records))
        return Explanation(cause, "\n\n".join(blocks)) if blocks else None

    def _with_descendants(
        self,
        stacks: ProcessStacks,
        kind: FindingKind,
        symptom: Symptom,
        living: list[ProcessStacks],
    ) -> Explanation:
        finding = stacks.finding(kind, symptom)
        cause, blocks = self._descendants(stacks.pid, living)
        if cause and kind == "hang":  # it is waiting for a process that died
            text, death = f"{symptom.text}. {cause.summary}", cause.symptoms[0]
            symptom = Symptom(text, symptom.code, death.values, symptom.clues)
            finding = replace(cause, kind=kind).having([symptom])
        if self._why_unrecorded:
            lack = "a crash's native stack, and word of descendants that died"
            stacks.missing.append(f"{lack}: {self._why_unrecorded}")
        parts = (finding.headline, stacks.describe(), *blocks)
        return Explanation(finding, "\n\n".join(filter(None, parts)))

    def _descendants(
        self, pid: int, living: list[ProcessStacks]
    ) -> tuple[Finding | None, list[str]]:
        """Returns the first crash during this test, and a description of each descendant."""
        cause, blocks = None, []
        for delivery, records in self._deaths_below(pid):
            stacks, own = self._examine(records[0].pid, delivery, records)
            death = (stacks.pid, own, self._ran_out_of_memory())
            finding = stacks.finding("crash", deaths.explain_signal(*death))
            is_recent = records[0].nanoseconds >= self._started
            title = f"A descendant died{'' if is_recent else ' before this test'}, {stacks.name}"
            blocks.append(f"{title}:\n{finding.headline}\n\n{stacks.describe()}")
            starved = delivery.number == signal.SIGKILL and self._ran_out_of_memory()
            if cause is None and is_recent and (delivery.number in deaths.FAULTS or starved):
                cause = finding.having([deaths.explain_signal(*death, of_a_descendant=True)])
        blocks += [f"A descendant is {p.state}, {p.name}:\n\n{p.describe()}" for p in living]
        return cause, blocks

    def _deaths_below(self, pid: int) -> list[tuple[Delivery, list[Record]]]:
        """Lists deaths during this test first, and crashes before requested terminations."""
        by_process: dict[int, list[Record]] = {}
        for record in read_records(self._records):
            if record.pid != pid and record.kind in ("died", "reaped"):
                by_process.setdefault(record.pid, []).append(record)
        found = []
        for records in by_process.values():
            delivery = records[-1].delivery()
            if delivery and delivery.number not in _ROUTINE_SIGNALS:
                is_old = records[0].nanoseconds < self._started
                is_fault = delivery.number in deaths.FAULTS
                if not is_old or is_fault or delivery.number == signal.SIGKILL:
                    found.append(((is_old, not is_fault), (delivery, records)))
        return [death for _, death in sorted(found, key=lambda pair: pair[0])[:_MOST_PROCESSES]]

    def _examine(
        self, pid: int, delivery: Delivery, records: list[Record]
    ) -> tuple[ProcessStacks, Delivery]:
        stacks = ProcessStacks(pid)
        for record in records:
            own = record.delivery()
            if record.kind == "died" and own and own.number == delivery.number:
                stacks, delivery = record.stacks(), own
            elif record.kind == "python" and record.is_complete():
                stacks = record.stacks()
        stacks.command = stacks.command or self._commands.get(pid, "")
        if not stacks.threads:
            killed = delivery.number == signal.SIGKILL
            why = "SIGKILL leaves no time to write" if killed else "it did not write"
            stacks.missing.append(f"its stacks, which {why}")
        elif "python" in stacks.command and not any(t.python for t in stacks.threads):
            stacks.missing.append("its Python stack, as after -I, -S or a new PYTHONPATH")
        return stacks, delivery

    def _ran_out_of_memory(self) -> bool | None:
        now = deaths.count_oom_kills()
        return None if now is None or self._oom_kills is None else now > self._oom_kills


def _worth_a_look(processes: list[psutil.Process]) -> list[psutil.Process]:
    return [p for p in processes if _ROUTINE_COMMAND not in command_of(p)][:_MOST_PROCESSES]
