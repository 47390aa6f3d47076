"""Runs the steps on each stack and shows progress. Each step resumes from its run record."""

from __future__ import annotations

import contextlib
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.outputs import RECORD, Kind, Output
from pytest_vllm_guard.core.relay import Relay
from pytest_vllm_guard.isolation.processes import on_parents_death
from pytest_vllm_guard.report.record import RunRecord
from pytest_vllm_guard.upgrade.stacks import Stack

_HEADING = "vllm-guard upgrade, the log of: "
LOG = Kind("log of an upgrade", _HEADING.encode())

_POLL_SECONDS = 0.2
_PROGRESS_SECONDS = {True: 3.0, False: 30.0}  # by whether a terminal shows it
_STOP_SECONDS = 30.0


@dataclass(frozen=True)
class Step:
    title: str
    stack: Stack
    arguments: list[str]
    path: Path
    """The step writes its run record here."""

    @property
    def log(self) -> Path:
        return self.path.with_suffix(".log")

    def record(self) -> RunRecord | None:
        with contextlib.suppress(SetupError):
            return RunRecord.read(self.path)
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
    if sys.stderr.isatty():
        print(f"\x1b[K{text}", end="\r" if is_passing else "\n", file=sys.stderr, flush=True)
    else:
        print(text, file=sys.stderr, flush=True)


class _Running:
    def __init__(self, step: Step) -> None:
        self.step, self._started = step, time.monotonic()
        if step.record() is None:
            Output(step.path, RECORD).remove_stale()
        say(f"{step.title}: {'resuming' if RECORD.is_of(step.path) else 'started'}")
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

    def __str__(self) -> str:
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        record = self.step.record()
        count = ""
        if record and record.selected:
            count = f"{len(record.results):,} of {record.selected:,}, "
        return f"{self.step.title}: {count}{minutes}:{seconds:02}"


def _heed_interrupts() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it
    on_parents_death(signal.SIGINT)


def run_lanes(lanes: Sequence[Sequence[Step]]) -> None:
    """Runs the lanes in parallel, and the steps of each lane in order."""
    waiting = [list(lane) for lane in lanes]
    running: dict[int, _Running] = {}
    shown = time.monotonic()
    try:
        while running or any(waiting):
            for index, lane in enumerate(waiting):
                if index in running and running[index].process.poll() is not None:
                    ended = running.pop(index)
                    ended.relay.close()
                    say(f"{ended}, {'done' if ended.step.is_done() else 'STOPPED'}")
                while lane and index not in running:
                    if (step := lane.pop(0)).is_done():
                        say(f"{step.title}: kept from the interrupted run")
                    else:
                        running[index] = _Running(step)
            for each in running.values():
                each.relay.pass_on()
            if running and time.monotonic() - shown > _PROGRESS_SECONDS[sys.stderr.isatty()]:
                say("   ".join(map(str, running.values())), is_passing=True)
                shown = time.monotonic()
            time.sleep(_POLL_SECONDS)
    finally:
        _interrupt([each.process for each in running.values()])
        for each in running.values():
            each.relay.close()


def _interrupt(processes: list[subprocess.Popen[bytes]]) -> None:
    """Sends SIGINT, so that each process writes its run record and ends what it started."""
    for process in processes:
        process.send_signal(signal.SIGINT)
    for process in processes:
        try:
            process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
