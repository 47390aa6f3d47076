"""Runs the steps on each stack and shows progress. Each step resumes from its run record."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import psutil

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.outputs import RECORD, Kind, Output
from pytest_vllm_guard.core.relay import Relay
from pytest_vllm_guard.core.text import fit_to_show
from pytest_vllm_guard.isolation.compilers import compiling
from pytest_vllm_guard.isolation.processes import on_parents_death
from pytest_vllm_guard.report.record import RunRecord
from pytest_vllm_guard.upgrade.stacks import Stack

_HEADING = "vllm-guard upgrade, the log of: "
LOG = Kind("log of an upgrade", _HEADING.encode())

_SAID = "vllm-guard: "
_POLL_SECONDS = 0.2
_LOOK_SECONDS = 2.0
_PROGRESS_SECONDS = 30.0  # where no terminal shows it
_STOP_SECONDS = 30.0


@dataclass(frozen=True)
class Step:
    title: str
    stack: Stack
    arguments: list[str]
    path: Path
    """The step writes its run record here."""
    kind: str = ""
    """Steps of one kind take about equally long, on any stack."""
    likely_seconds: int = 60
    """This is a guess, for a kind that has not yet run on this machine."""
    _read: dict[object, RunRecord] = field(default_factory=dict, compare=False, repr=False)

    @property
    def log(self) -> Path:
        return self.path.with_suffix(".log")

    def record(self) -> RunRecord | None:
        with contextlib.suppress(SetupError, OSError):
            status = self.path.stat()
            if (version := (status.st_ino, status.st_mtime_ns, status.st_size)) not in self._read:
                self._read.clear()
                self._read[version] = RunRecord.read(self.path)
            return self._read[version]
        return None

    def is_done(self) -> bool:
        record = self.record()
        return record is not None and record.complete

    def why_unfinished(self) -> str:
        lines = self.log.read_text(errors="replace").split("\n") if self.log.exists() else []
        starts = ("ERROR: ", f"vllm-guard {self.arguments[0]}: ")
        errors = [line for line in lines if line.startswith(starts)]
        return f"{self.title} did not finish. {errors[-1] if errors else f'See {self.log}'}"


def say(text: str, is_passing: bool = False) -> None:
    """Prints a line. On a terminal, the next line overwrites one that `is_passing`."""
    text = fit_to_show(text)
    if sys.stderr.isatty():
        if is_passing and (width := os.get_terminal_size(sys.stderr.fileno()).columns):
            text = text[: width - 1]  # or it would wrap, and stay
        print(f"\x1b[K{text}", end="\r" if is_passing else "\n", file=sys.stderr, flush=True)
    else:
        print(text, file=sys.stderr, flush=True)


class Running:
    def __init__(self, step: Step) -> None:
        self.step, self._started = step, time.monotonic()
        self.compiled: str | None = None
        """This names the file that is being compiled for it."""
        self.seconds_without_compiling, self._looked, self._stage = 0.0, self._started, ""
        if step.record() is None:
            Output(step.path, RECORD).remove_stale()
        self.is_resumed = step.arguments[0] == "run" and RECORD.is_of(step.path)
        say(f"{step.title}: {'resuming' if self.is_resumed else 'started'}")
        self.relay = Relay(self._log)
        self.process = subprocess.Popen(
            [*step.stack.command, *step.arguments],
            env=step.stack.variables,
            # A deployment has the user's paths. A suite's server must not import from their folder.
            cwd=step.path.parent if step.arguments[0] == "run" else None,
            stdin=subprocess.DEVNULL,
            stdout=self.relay.file,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that Ctrl-C reaches it once, from us
            preexec_fn=_heed_interrupts,
        )
        self._log(f"{_HEADING}{step.title}\n")

    def _log(self, lines: str) -> None:
        with self.step.log.open("a", encoding="utf-8") as log:
            log.write(lines)
        for line in lines.splitlines() if self.step.arguments[0] != "run" else ():
            if line.startswith(_SAID):
                self._stage = line.removeprefix(_SAID).partition(", ")[0]

    def look(self) -> None:
        passed, self._looked = time.monotonic() - self._looked, time.monotonic()
        self.seconds_without_compiling += 0 if self.compiled else passed
        self.compiled = None
        with contextlib.suppress(psutil.Error):
            below = psutil.Process(self.process.pid).children(recursive=True)
            self.compiled = compiling(self.process.pid, below, None)

    def count(self) -> tuple[int, int]:
        """Returns how many tests are done, of how many. Only a suite knows that in advance."""
        record = self.step.record() if self.step.arguments[0] == "run" else None
        return (len(record.results), record.selected or 0) if record else (0, 0)

    def describe(self, ending: str = "") -> str:
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        done, selected = self.count()
        parts = [f"{done:,} of {selected:,}" if selected else "", f"{minutes}:{seconds:02}"]
        parts.append(ending or (f"compiling {self.compiled}" if self.compiled else self._stage))
        return f"{self.step.title}: {', '.join(filter(None, parts))}"


class Listener(Protocol):
    def look(self, running: Sequence[Running]) -> str:
        """It is called every few seconds, and says how long is left."""

    def note_end(self, ended: Running) -> None: ...


def _heed_interrupts() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it
    on_parents_death(signal.SIGINT)


def run_steps(steps: Sequence[Step], at_once: int = 1, listener: Listener | None = None) -> None:
    """Starts the steps in order, apart from those that are done."""
    waiting, running = list(steps), list[Running]()
    looked = shown = time.monotonic()
    try:
        while running or waiting:
            while waiting and len(running) < at_once:
                if (step := waiting.pop(0)).is_done():
                    say(f"{step.title}: kept from the interrupted run")
                else:
                    running.append(Running(step))
            time.sleep(_POLL_SECONDS if running else 0)
            ended = [each for each in running if each.process.poll() is not None]
            for each in ended:
                running.remove(each)
                _end(each, listener)
            if ended or time.monotonic() - looked > _LOOK_SECONDS:
                progress, looked = _look(running, listener), time.monotonic()
                if running and (sys.stderr.isatty() or looked - shown > _PROGRESS_SECONDS):
                    say(progress, is_passing=True)
                    shown = looked
    finally:
        _interrupt([each.process for each in running])
        for each in running:
            each.relay.close()


def _end(ended: Running, listener: Listener | None) -> None:
    ended.relay.close()
    ended.look()
    say(ended.describe("done" if ended.step.is_done() else "STOPPED"))
    if listener:
        listener.note_end(ended)


def _look(running: Sequence[Running], listener: Listener | None) -> str:
    for each in running:
        each.relay.pass_on()
        each.look()
    left = [listener.look(running)] if listener else []
    return " | ".join([*left, *(each.describe() for each in running)])


def _interrupt(processes: list[subprocess.Popen[bytes]]) -> None:
    """Sends SIGINT, so that each process writes its run record and ends what it started."""
    for process in processes:
        process.send_signal(signal.SIGINT)
    for process in processes:
        try:
            process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
