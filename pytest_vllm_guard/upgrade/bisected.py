"""Tries a deployment or a known bug's test on one release. Its records let a bisection resume."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from pytest_vllm_guard.core.cache import fingerprint
from pytest_vllm_guard.core.code_state import state_of_ours
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.outputs import RECORD, Output
from pytest_vllm_guard.deployment import fingerprints
from pytest_vllm_guard.engine.acts import Only
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.hardware.targets import gpu_options
from pytest_vllm_guard.known_bugs import KnownBug
from pytest_vllm_guard.report.failures import what_happened
from pytest_vllm_guard.report.record import RunRecord
from pytest_vllm_guard.upgrade.attempts import (
    Attempt,
    Judge,
    Outcome,
    Sought,
    Trial,
    attempt_step,
    failures_in,
)
from pytest_vllm_guard.upgrade.borrowing import Lender, NoRoom
from pytest_vllm_guard.upgrade.installer import Release
from pytest_vllm_guard.upgrade.stacks import Stack
from pytest_vllm_guard.upgrade.steps import Step, say


@dataclass(frozen=True)
class Runs:
    """A record's name has a fingerprint of all that decides it, so no other run takes it."""

    folder: Path
    gpu: GpuTarget
    lender: Lender
    given: Mapping[Release, Stack] = field(default_factory=dict)
    restarts: bool = False

    def path_of(self, release: Release, name: str, *inputs: object) -> Path:
        state = self.given[release].state if release in self.given else None
        shell = fingerprints.of_shell(os.environ)
        key = fingerprint(inputs, self.gpu, state, sorted(shell.items()), state_of_ours())
        return self.folder / f"{release.version}-{name}-{key[:8]}.json"

    def attempt(
        self, release: Release, path: Path, step: Callable[[Stack], Step], judge: Judge
    ) -> Attempt:
        """A run that could not tell is made again, as its reason may have gone since."""
        with contextlib.suppress(SetupError):
            kept = judge(record := RunRecord.read(path))
            if record.complete and kept.outcome != Outcome.UNKNOWN and not self.restarts:
                say(f"{release}: kept from an earlier run")
                return kept
        Output(path, RECORD).remove_stale()
        try:
            with contextlib.ExitStack() as held:
                lent = self.lender.lend(release, self.gpu)
                return attempt_step(
                    step(self.given.get(release) or held.enter_context(lent)), judge
                )
        except NoRoom:
            raise
        except SetupError as error:
            return Attempt(Outcome.UNKNOWN, str(error))


def chosen_among(record: RunRecord, keyword: str | None) -> list[Sought]:
    """With no keyword, a wrong reply that does not fail the deployment is not sought."""
    if keyword:
        return [
            e for e in failures_in(record) if keyword in f"{e.result.id} {e.result.known_bug} {e}"
        ]
    return [each for each in failures_in(record) if each.result.outcome != "xfailed"]


@dataclass
class OfADeployment:
    runs: Runs
    words: Sequence[str]
    inputs: object
    """This fingerprints the deployment."""
    acts: Sequence[Only] = get_args(Only)
    keyword: str | None = None
    sought: Sought | None = None

    def heading(self) -> list[str]:
        if not (sought := self.sought):
            return []
        act = "the miniature" if sought.act == "miniature" else "the full size"
        reach = f"A release passes if {act} gets through the stage {sought.last_stage!r}."
        return [f"The failure: {sought}", reach]

    def attempt(self, release: Release) -> Attempt:
        assert self.sought
        return self._run(release, self.sought.act, self.sought.last_stage, self.sought.judge)

    def ends(self, old: Release, new: Release) -> dict[Release, Attempt]:
        """Finds the failure too. The miniature runs only if neither end fails at full size."""
        gaps: dict[Release, Attempt] = {}
        for act in self.acts:
            tried = {old: self._whole(old, act)}
            if (first := tried[old].record) is None:
                return tried | {new: Attempt(Outcome.UNKNOWN, "it was not tried")}
            if found := chosen_among(first, self.keyword):
                self.sought = found[0]
                tried[new] = self.attempt(new)
            else:
                tried[new] = self._whole(new, act)
            if judged := self._take_the_failure(tried):
                return judged
            gaps = {key: e for key, e in tried.items() if e.outcome != Outcome.PASSES} | gaps
            if tried[new].record is None:
                break
        return tried | gaps

    def _take_the_failure(self, tried: dict[Release, Attempt]) -> dict[Release, Attempt] | None:
        """Of several, it takes the first that the other end does not have."""
        records = {release: each.record for release, each in tried.items() if each.record}
        judged = [
            (sought, tried | {release: sought.judge(e) for release, e in records.items()})
            for record in records.values()
            for sought in chosen_among(record, self.keyword)
        ]
        if not judged:
            return None
        differing = (e for e in judged if Outcome.PASSES in (a.outcome for a in e[1].values()))
        self.sought, ends = next(differing, judged[0])
        return ends

    def _whole(self, release: Release, act: Only) -> Attempt:
        return self._run(release, act, "", _with_nothing_sought)

    def _run(self, release: Release, act: Only, last_stage: str, judge: Judge) -> Attempt:
        def step(stack: Stack) -> Step:
            title = f"{release}, {act}" + f" as far as {last_stage!r}" * bool(last_stage)
            return Trial(title, stack, self.runs.gpu, self.words, path).step(act, last_stage)

        path = self.runs.path_of(release, act, last_stage, self.inputs)
        return self.runs.attempt(release, path, step, judge)


def _with_nothing_sought(record: RunRecord) -> Attempt:
    if found := chosen_among(record, None):
        return Attempt(Outcome.OTHER, str(found[0]), record)
    reasons = (each.reason or "" for each in record.results if not each.is_checked)
    why = next(reasons, None)
    return Attempt(Outcome.PASSES if why is None else Outcome.UNKNOWN, why or "", record)


def gpu_class_of(bug: KnownBug) -> str:
    fitting = (name for name, e in PROFILES.items() if e.simulated().markers & set(bug.hardware))
    # On a B200, a whole deployment needs kernels that are a download.
    return next(fitting, "b200" if bug.scenario else "h100")


@dataclass(frozen=True)
class OfAKnownBug:
    runs: Runs
    bug: KnownBug

    def heading(self) -> list[str]:
        return [f"The failure: {self.bug.id}: {self.bug.title}"]

    def ends(self, old: Release, new: Release) -> dict[Release, Attempt]:
        return {each: self.attempt(each) for each in (old, new)}

    def attempt(self, release: Release) -> Attempt:
        path = self.runs.path_of(release, self.bug.id)
        arguments = [*self._arguments(), f"--guard-json={path}"]

        def step(stack: Stack) -> Step:
            return Step(f"{release}, the test of {self.bug.id}", stack, arguments, path)

        return self.runs.attempt(release, path, step, self.judge)

    def _arguments(self) -> list[str]:
        bug = self.bug
        words = ["run", "kernel" if bug.kernel_family else "engine", "-pno:cacheprovider"]
        words += [*gpu_options(self.runs.gpu), "-k", f"test_known_bugs and test_{bug.id}"]
        if bug.in_kernel or bug.scenario is None:
            return [*words, "--guard-tier=full"]
        # With emulation, a bug inside a kernel could fail the test of a bug in host code.
        return [*words, "--guard-emulate=0"] if bug.kernel_family else words

    def judge(self, record: RunRecord) -> Attempt:
        own = [each for each in record.results if f"::test_{self.bug.id}" in each.id]
        if any(each.known_bug == self.bug.id for each in own):
            return Attempt(Outcome.SAME, record=record)
        if other := next((each for each in own if each.is_failing), None):
            return Attempt(Outcome.OTHER, what_happened(other), record)
        if unchecked := next((each for each in own if not each.is_checked), None):
            return Attempt(Outcome.UNKNOWN, what_happened(unchecked), record)
        if not own:
            return Attempt(Outcome.UNKNOWN, "its test has no case on this GPU", record)
        return Attempt(Outcome.PASSES, record=record)
