"""Decides which steps an upgrade runs, keeps their results, and gives the verdict."""

from __future__ import annotations

import functools
import itertools
import os
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_vllm_guard.core.cache import fingerprint
from pytest_vllm_guard.core.code_state import state_of_ours
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.secrets import hide_in_text
from pytest_vllm_guard.core.suites import (
    SUITES,
    WITHOUT_ITS_MINIATURE,
    WITHOUT_REHEARSALS,
    WITHOUT_THE_CHECK,
)
from pytest_vllm_guard.deployment import fingerprints
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.engine.start.settlement import obstacle
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.hardware.targets import gpu_options
from pytest_vllm_guard.report.comparison import compare
from pytest_vllm_guard.report.measured.verdicts import Tolerances
from pytest_vllm_guard.report.reach import Reach
from pytest_vllm_guard.report.record import RunRecord, merge
from pytest_vllm_guard.report.verdict import Verdict
from pytest_vllm_guard.upgrade.kept_results import KeptRecord
from pytest_vllm_guard.upgrade.stacks import Stack
from pytest_vllm_guard.upgrade.steps import Step

_TYPICAL_MODEL = Path(__file__).with_name("typical_model")
_DRIVER = Path("/proc/driver/nvidia/version")
# These are seconds on a small machine: for what a deployment reaches, and for everything.
_LIKELY = {
    "check": (20, 20),
    "rehearsal": (180, 180),
    "kernel": (45, 240),
    "engine": (90, 600),
    "measure": (600, 600),
}


@dataclass(frozen=True)
class Plan:
    stacks: dict[str, Stack]
    """The keys are `old` and `new`."""
    gpu: GpuTarget
    tier: str
    keywords: str | None
    deployment: list[str]
    """These arguments give `rehearse` the command line, if there is one."""
    folder: Path
    measuring: list[str] | None = None
    """These are further options of `measure`, or None if the servers are not to be measured."""
    only: str | None = None
    """This names the one act to rehearse. No source is passed on, as each release has its own."""
    ranks: str = "few"
    everything: bool = False
    command: ServeCommand | None = None
    """This is the deployment, as it was read."""

    @property
    def runs_only_the_reached(self) -> bool:
        """The user's -k chooses among all tests."""
        return bool(self.deployment) and not (self.everything or self.keywords)

    def steps(self, side: str) -> list[Step]:
        """The first is the rehearsal, or the check if there is no deployment."""
        return self._steps[side][: 1 if self._knows_of_nothing_to_reach() else None]

    def _knows_of_nothing_to_reach(self) -> bool:
        """That is so once both stacks have stopped before vLLM's configuration was whole."""
        records = (steps[0].record() for steps in self._steps.values())
        return self.runs_only_the_reached and all(
            each and each.complete and each.deployment and obstacle(each.deployment)
            for each in records
        )

    @functools.cached_property
    def _steps(self) -> dict[str, list[Step]]:
        return {side: self._steps_of(side) for side in self.stacks}

    def _steps_of(self, side: str) -> list[Step]:
        stack = self.stacks[side]

        def step(name: str, title: str, arguments: list[str]) -> Step:
            kind = fingerprint(name, self.gpu, self._options)
            likely = _LIKELY[name][not self.runs_only_the_reached]
            title = f"{side} ({stack.version}) {title}"
            return Step(title, stack, arguments, self._path(side, name), kind, likely)

        steps = [step(self._first, self._first, self._first_words(side))]
        for suite in SUITES:
            words = ["run", suite, *self._suite_options(side)]
            words.append(f"--guard-json={self._path(side, suite)}")
            steps.append(step(suite, f"{suite} suite", words))
        if self.measuring is not None:
            words = ["measure", "--start", f"--json={self._path(side, 'measure')}"]
            steps.append(
                step("measure", "measurement", [*words, *self.measuring, *self.deployment])
            )
        return steps

    @property
    def _first(self) -> str:
        return "rehearsal" if self.deployment else "check"

    def _path(self, side: str, step: str) -> Path:
        return self.folder / f"{side}-{step}.json"

    def _first_words(self, side: str) -> list[str]:
        common = [*gpu_options(self.gpu, "--gpu"), f"--json={self._path(side, self._first)}"]
        if not self.deployment:
            return ["check", *common, f"--model={_TYPICAL_MODEL}"]
        common += [f"--ranks={self.ranks}"] if self.ranks != "few" else []
        common += [f"--only={self.only}"] if self.only else []
        common += ["--no-diagnosis"] if side == "old" else []  # it is about to be left
        return ["rehearse", *common, *self.deployment]

    def _suite_options(self, side: str) -> list[str]:
        options = [*gpu_options(self.gpu), f"--guard-tier={self.tier}", "--guard-resume"]
        if self.deployment:
            options.append(f"--guard-deployment={self._path(side, self._first)}")
        if self.runs_only_the_reached:  # by either stack, so that each result has its pair
            options += [f"--guard-reached={self._path(each, self._first)}" for each in self.stacks]
        ours = itertools.takewhile("--".__ne__, self.deployment)
        options += ["--guard-trust-code"] if "--trust-code" in ours else []
        chosen = f"{WITHOUT_THE_CHECK} and {WITHOUT_REHEARSALS}"
        chosen += f" and {WITHOUT_ITS_MINIATURE}" if self.only else ""
        return [*options, "-k", chosen + (f" and ({self.keywords})" if self.keywords else "")]

    def all_steps(self) -> list[Step]:
        return [step for side in self.stacks for step in self.steps(side)]

    def record_path(self, side: str) -> Path:
        return self.folder / f"{side}.json"

    def is_done(self) -> bool:
        return all(step.is_done() for step in self.all_steps())

    @property
    def _options(self) -> str:
        chosen = self.tier, self.keywords, self.only, self.ranks, self.runs_only_the_reached
        return fingerprint(hide_in_text(repr((*chosen, self.deployment))))

    def inputs(self) -> dict[str, str]:
        """Fingerprints all that decides the results."""
        found = {
            "an option": self._options,
            "--measure": fingerprint(hide_in_text(repr(self.measuring))),
            "the GPU": fingerprint(self.gpu, self.gpu.simulated or _machine()),
        }
        if self.measuring:  # its prompts are a file
            found |= fingerprints.of_command(ServeCommand(self.measuring, str(Path.cwd())))
        return {
            **found,
            **(fingerprints.of_command(self.command) if self.command else {}),
            **fingerprints.of_shell(os.environ),
            "PYTEST_ADDOPTS": fingerprint(hide_in_text(os.environ.get("PYTEST_ADDOPTS", ""))),
            "pytest-vllm-guard": state_of_ours(),
            **{f"the {side} stack": stack.state for side, stack in self.stacks.items()},
        }

    def kept_record(self, step: Step, inputs: Mapping[str, str]) -> KeptRecord | None:
        """A stack's record serves whichever side that stack is on. A measurement serves once."""
        if step.arguments[0] == "measure":
            return None
        side = next(side for side in self.stacks if step in self.steps(side))
        first = self.steps(side)[0]
        shared = inputs.keys() - {"--measure", *(f"the {each} stack" for each in self.stacks)}
        parts: list[object] = [step.kind, step.stack.state, sorted((n, inputs[n]) for n in shared)]
        if step != first:
            records = [self.steps(each)[0].record() for each in self.stacks]
            reached = {Reach(each).key for each in records if each and self.runs_only_the_reached}
            parts += [sorted(reached), (own := first.record()) and own.started]
        return KeptRecord(fingerprint(parts), step.path, first.path)

    def verdict(
        self, limits: Tolerances, reused: Sequence[Step] = (), is_interrupted: bool = False
    ) -> Verdict:
        old, new = (self._merged(side, is_interrupted) for side in self.stacks)
        verdict = compare(old, new, limits)
        unfinished = [step for step in self.all_steps() if not step.is_done()]
        if is_interrupted:
            verdict.headline = f"The upgrade was interrupted. {verdict.headline}"
            left = ", ".join(step.title for step in unfinished)
            verdict.caveats += [f"The same command goes on with: {left}."] if left else []
        else:
            verdict.caveats += [step.why_unfinished() for step in unfinished]
        if reused:
            verdict.caveats.append(
                f"The old stack's results are reused from {old.started[:10]}; "
                "--restart runs it again."
            )
        if self.keywords:
            verdict.caveats.append(f"Only the tests that match {self.keywords!r} were run.")
        if not self.deployment:
            verdict.caveats.append("With no command line, the settings are those of a small Llama.")
        return verdict

    def _merged(self, side: str, is_interrupted: bool) -> RunRecord:
        steps = self.steps(side)
        records = [record for step in steps if (record := step.record())]
        if not (records or is_interrupted):
            raise SetupError(steps[0].why_unfinished())
        unbegun = replace(RunRecord.begin([], self.tier), stack={"vllm": steps[0].stack.version})
        merged = merge(records or [unbegun])
        merged.tier, merged.keywords = self.tier, self.keywords
        merged.complete &= len(records) == len(steps)
        merged.write(self.record_path(side))
        return merged


def _machine() -> tuple[str, str]:
    """A real GPU's results depend on its driver, and machines may share a cache."""
    return platform.node(), _DRIVER.read_text() if _DRIVER.exists() else ""
