"""Holds what a log says between one start of a server and the next."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_vllm_guard.triage import bystanders, signs
from pytest_vllm_guard.triage.faults import Fault, Weight
from pytest_vllm_guard.triage.lines import Line
from pytest_vllm_guard.triage.stacks import is_of_a_start
from pytest_vllm_guard.triage.tracebacks import Raised


class Doubt(NamedTuple):
    """This line is no proof of a fault, but the server has not shown since that it is well."""

    line: Line
    reason: str


@dataclass
class Life:
    file: str
    pod: str
    version: str | None = None
    launch: str | None = None
    """This is the text of the arguments that are not the defaults."""
    has_begun: bool = False
    """The log has the start itself."""
    ready: Line | None = None
    """This line is the best sign that the server came up."""
    faults: dict[tuple[str, str, Weight], Fault] = field(default_factory=dict)
    """This keeps the first fault of each sort, in the order of the log."""
    root: Raised | None = None
    """This is the first exception that does not merely pass on another process's."""
    echo: Raised | None = None
    """This is the first that does."""
    suspect: Raised | None = None
    """This seemed to be one request's exception. It counts if the server dies of nothing else."""
    stalls: dict[str, Fault] = field(default_factory=dict)
    """This maps each engine to its stall, until that stall ends."""
    loads: dict[str, list[str]] = field(default_factory=dict)
    """This has each engine's running requests and use of the KV cache, at its last report."""
    prefills: dict[str, Line] = field(default_factory=dict)
    """These are reports with no token that a long prefill explains."""
    processes: dict[int, str] = field(default_factory=dict)
    stop: Line | None = None
    """With this line it was asked to stop, while it was alive."""
    is_dead: bool = False
    has_ended: bool = False
    reports_since_fault: int = 0
    latest_report: str = ""
    """This is the time stamp of the newest report."""
    doubt: Doubt | None = None
    bystander: Raised | None = None
    """This error ended a program that is not vLLM."""
    dump: Line | None = None
    """With this line vLLM's watchdog fired."""
    survived: Fault | None = None
    """This is the first error after which the engine went on producing tokens."""
    is_headless: bool = False
    has_failed_to_start: bool = False
    milestone: Line | None = None
    """The start got this far."""
    wait: Line | None = None
    """After this line the start waited for other processes, and it has logged nothing since."""
    waited: Counter[int | None] = field(default_factory=Counter)
    """This has the seconds for which each process has waited since the last milestone."""
    losses: Counter[str] = field(default_factory=Counter)
    """This counts how often each rank has failed to reach the first."""

    @property
    def is_empty(self) -> bool:
        return not (self.has_begun or self.ready or self.processes or self.faults)

    @property
    def is_a_library(self) -> bool:
        """Says whether the engine runs in somebody's script, with no server."""
        return self.ready is not None and signs.GENERATED in self.ready.message

    @property
    def has_only_a_bystander(self) -> bool:
        errors = (each.raised for each in self.faults.values())
        is_anonymous = all(each and bystanders.is_anonymous(each) for each in errors)
        return bool(self.bystander) and is_anonymous and not (self.has_begun or self.ready)

    def is_starting(self, raised: Raised | None) -> bool | None:
        """Says whether an error is of the start. It is None if the log does not show."""
        if self.ready and not self.is_headless:
            return False
        if raised and (by_its_frames := is_of_a_start(raised)) is not None:
            return by_its_frames
        return True if self.has_failed_to_start or (self.has_begun and not self.ready) else None

    def add(self, fault: Fault) -> None:
        self.faults.setdefault((fault.family, fault.kind, fault.weight), fault)
        self.reports_since_fault = 0

    def recover(self, lowest: Weight = Weight.CAUSE) -> None:
        """Forgets the faults of this weight and above, which the server has got over."""
        if not self.is_dead:
            if self.ready and lowest == Weight.CAUSE:
                self.survived = self.survived or self.decisive()
            self.forget(lambda fault: fault.weight >= lowest)
            self.suspect = self.wait = None
            self.waited.clear()

    def forget(self, is_over: Callable[[Fault], bool]) -> None:
        self.faults = {key: each for key, each in self.faults.items() if not is_over(each)}
        if not any(each.raised is self.root for each in self.faults.values()):
            self.root = None

    def has(self, family: str) -> bool:
        return any(each.family == family for each in self.faults.values())

    def of_kind(self, kind: str) -> Fault | None:
        return next((each for each in self.faults.values() if each.kind == kind), None)

    def decisive(self) -> Fault | None:
        candidates = (*self.faults.values(), *self.stalls.values())
        return min(candidates, key=lambda fault: fault.weight, default=None)
