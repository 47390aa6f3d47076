"""Writes down a rehearsal as it goes, so that a crash or a hang loses nothing."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from pytest_vllm_guard.core.files import write_whole
from pytest_vllm_guard.core.secrets import hide_in_text
from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.engine.manifest import Rehearsal, Stage
from pytest_vllm_guard.engine.weights.headers import UNREAD
from pytest_vllm_guard.simulator.cuda import ledger

_SECONDS_BETWEEN_SAVES = 1.0
_MOST_GAPS = 20
UNAUDITED = "FlashInfer's attention could not be audited"
# An audit only looks on. trtllm-gen's launcher writes only attention's output, which stays zero.
_CHANGES_NOTHING = re.compile(rf"{UNAUDITED}|{UNREAD}|.* host code could not run \(trtllm_gen_fmha")


def casts_doubt(gaps: Iterable[str]) -> bool:
    """Whether a failure after these gaps could be a result of one."""
    return not all(map(_CHANGES_NOTHING.match, gaps))


class Journal:
    def __init__(self, output: Path, is_simulated: bool) -> None:
        self.found = Rehearsal()
        self.is_simulated = is_simulated
        self.absent_packages: dict[str, str] = {}
        """The deployment needs these. Each name has a sentence that says so."""
        self._output, self._owner = output, os.getpid()
        self._saved = time.monotonic()
        self._refusals: list[str] = []
        if is_simulated:
            ledger.on_doubt = self.save

    @property
    def stage(self) -> str:
        return self.found.stages[-1].name

    def begin(self, name: str) -> None:
        """A stage that comes again goes on counting its time."""
        stages = self.found.stages
        if stages and self.stage == name:
            return
        self.raise_refusal()
        ledger.take_doubt()  # the stage in which it arose has come through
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

    def add_gaps(self, gaps: Iterable[str]) -> None:
        self.found.gaps = list(dict.fromkeys([*self.found.gaps, *gaps]))[:_MOST_GAPS]

    def leave_out(self, sentence: str) -> None:
        if sentence not in self.found.left_out:
            self.found.left_out.append(sentence)

    def absent_package_in(self, error: str) -> str | None:
        """vLLM has no one way to say that a package is missing, but the error or frame names it."""
        absent = self.absent_packages.items()
        return next((text for name, text in absent if name.lower() in error.lower()), None)

    def show_life(self) -> None:
        if time.monotonic() - self._saved > _SECONDS_BETWEEN_SAVES:
            self.raise_refusal()

    def raise_refusal(self) -> None:
        """vLLM does not read the status of every launch, so a refused one may raise nothing."""
        self.save()
        if self.refusal:
            raise CheckFailed("launch audit", self.refusal)

    @property
    def refusal(self) -> str | None:
        return f"the GPU would refuse {self._refusals[0]}" if self._refusals else None

    def save(self) -> None:
        if os.getpid() != self._owner:  # another pipeline stage, whose problems reach the owner
            return
        now = time.monotonic()
        for stage in self.found.stages[-1:]:
            stage.seconds = round(stage.seconds + now - self._saved, 2)
        self._saved = now
        if self.is_simulated:
            problems = ledger.take_problems()
            self._refusals += problems.refusals
            self.add_gaps(problems.gaps)
        saved = msgspec.to_builtins(self.found)
        if not self.found.finished and (doubt := ledger.doubt()):
            saved["gaps"].append(doubt)  # it counts only if the process dies in this stage
        # The file outlasts a run that is killed.
        saved |= {key: _hidden(saved[key]) for key in ("failure", "gaps", "left_out")}
        write_whole(self._output, msgspec.json.encode(saved).decode())


def _hidden(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _hidden(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_hidden, value))
    return hide_in_text(value) if isinstance(value, str) else value
