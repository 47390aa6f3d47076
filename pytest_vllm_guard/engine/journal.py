"""Writes down a start as it goes, so that a crash or a hang loses nothing.

The process that starts the engine saves all that it has found. Any process may append a note.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec

from pytest_vllm_guard.core.files import write_whole
from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.core.secrets import hide_in_text
from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.engine.judgements import Deployment, Judgement
from pytest_vllm_guard.engine.manifest import Failure, Rehearsal, Stage, add_new
from pytest_vllm_guard.simulator.cuda import ledger

_SECONDS_BETWEEN_SAVES = 1.0
_MOST_GAPS = 20
_VARIABLE = "GUARD_JOURNAL"

J = TypeVar("J", bound="Journal")


class _Note(NamedTuple):
    kind: Literal["gap", "left out", "check"]
    text: str
    code: str = ""


def take_notes(output: Path, found: Rehearsal) -> None:
    """Adds what any process has noted beside this journal. A note counts once."""
    with contextlib.suppress(FileNotFoundError):
        for line in output.with_suffix(".notes").read_bytes().split(b"\n")[:-1]:
            with contextlib.suppress(msgspec.DecodeError):  # a full disk cuts a note short
                kind, text, code = msgspec.json.decode(line, type=_Note)
                if kind == "gap":
                    found.add_gap(text if len(found.gaps) < _MOST_GAPS else "", code)
                elif kind == "left out":
                    add_new(found.left_out, text)
                    add_new(found.left_out_codes, code)
                else:
                    add_new(found.checks, text)


class Journal:
    def __init__(self, output: Path, is_simulated: bool, is_owner: bool = True) -> None:
        self.found = Rehearsal()
        self.deployment = Deployment("", rehearsal=self.found)
        """A change to either counts only in the owner's process."""
        self.provisional: list[Judgement] = []
        """These follow the deployment's judgements, until they are replaced."""
        self.is_simulated = is_simulated
        self.is_a_restart = False
        """An earlier rehearsal has filled the compile cache."""
        self.absent_packages: dict[str, str] = {}
        """The deployment needs these. Each name has a sentence that says so."""
        self.between_stages: Callable[[str, str], None] = lambda ended, following: None
        self._output, self._owner = output, os.getpid() if is_owner else None
        self._stays_in_its_stage = False
        self._noted: set[_Note] = set()
        self._saved = time.monotonic()
        self._refusals: list[CheckFailed] = []
        if is_owner:
            os.environ[_VARIABLE] = json.dumps([str(output), is_simulated])
            ledger.on_doubt = self.save if is_simulated else None

    @classmethod
    def reopen(cls: type[J]) -> J:
        """Lets any process below the owner add gaps, checks and what it left out."""
        output, is_simulated = json.loads(os.environ[_VARIABLE])
        return cls(Path(output), is_simulated, is_owner=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Journal.reopen, ()

    @property
    def stage(self) -> str:
        return self.found.stages[-1].name

    def begin(self, name: str) -> None:
        """A stage that comes again goes on counting its time."""
        stages = self.found.stages
        if stages and (self.stage == name or self._stays_in_its_stage):
            return
        self.raise_refusal()
        ledger.take_doubt()  # the stage in which it arose has come through
        if stages and os.getpid() == self._owner:
            self.between_stages(self.stage, name)
        earlier = next((each for each in stages if each.name == name), Stage(name))
        stages[:] = [*(each for each in stages if each is not earlier), earlier]
        self.save()

    @contextlib.contextmanager
    def interrupted_by(self, name: str) -> Iterator[None]:
        """After an error, the inner stage stays the last one."""
        outer = self.stage
        self.begin(name)
        yield
        self.begin(outer)

    @contextlib.contextmanager
    def looking_into(self, failure: CheckFailed) -> Iterator[None]:
        """Whatever happens within this, the failure stands, and its stage remains the last."""
        self.found.failure = Failure(self.stage, Finding.of_check(failure))
        self.save()
        self._stays_in_its_stage = True
        try:
            yield
        except Exception:
            traceback.print_exc()

    def add_gap(self, text: str, code: str) -> None:
        self._note(_Note("gap", text, code))

    def leave_out(self, sentence: str, code: str = "") -> None:
        self._note(_Note("left out", sentence, code))

    def note_start(self) -> None:
        self.found.checks = ["configuration", "start"]
        if self.is_simulated:
            self.note_check("refusals")

    def note_check(self, name: str) -> None:
        self._note(_Note("check", name))

    def _note(self, note: _Note) -> None:
        if note not in self._noted:
            self._noted.add(note)
            line = msgspec.json.encode(note._replace(text=hide_in_text(note.text))) + b"\n"
            with self._output.with_suffix(".notes").open("ab", buffering=0) as notes:
                notes.write(line)  # one appending write, so that no other process splits it
            take_notes(self._output, self.found)

    def absent_package_in(self, error: str) -> str | None:
        """vLLM has no one way to say that a package is missing, but the error or frame names it."""
        absent = self.absent_packages.items()
        return next((text for name, text in absent if name.lower() in error.lower()), None)

    def show_life(self) -> None:
        if time.monotonic() - self._saved > _SECONDS_BETWEEN_SAVES:
            self.raise_refusal()

    def look_for_problems(self) -> None:
        """It saves only if there is one, since whoever watches takes a save for a sign of life."""
        self._take_problems()
        if self.refusal:
            self.raise_refusal()

    def _take_problems(self) -> None:
        if self.is_simulated:
            problems = ledger.take_problems()
            self._refusals += problems.faults
            for gap in problems.gaps:
                self.add_gap(gap.text, gap.code)

    def raise_refusal(self) -> None:
        """vLLM does not read the status of every launch, so a refused one may raise nothing."""
        self.save()
        if self.refusal:
            raise self.refusal

    @property
    def refusal(self) -> CheckFailed | None:
        return next(iter(self._refusals), None)

    def save(self) -> None:
        if os.getpid() != self._owner:  # another pipeline stage, whose problems reach the owner
            return
        now = time.monotonic()
        for stage in self.found.stages[-1:]:
            stage.seconds = round(stage.seconds + now - self._saved, 2)
        self._saved = now
        self._take_problems()
        take_notes(self._output, self.found)
        whole = msgspec.to_builtins(self.deployment)
        whole["judgements"] += msgspec.to_builtins(self.provisional)
        saved = whole["rehearsal"]
        if not self.found.finished and (doubt := ledger.doubt()):
            # It counts only if the process dies in this stage.
            saved["gaps"].append(doubt)
            saved["gap_codes"].append("uncomputed_read")
        # The file outlasts a run that is killed.
        for owner, keys in ((whole, "judgements notes"), (saved, "failure gaps left_out")):
            owner.update({key: change_texts(owner[key], hide_in_text) for key in keys.split()})
        write_whole(self._output, msgspec.json.encode(whole).decode())


def change_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(name): change_texts(each, change) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [change_texts(each, change) for each in value]
    return change(value) if isinstance(value, str) else value
