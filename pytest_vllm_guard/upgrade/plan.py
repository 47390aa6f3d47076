"""Decides which steps an upgrade runs, keeps their results, and gives the verdict."""

from __future__ import annotations

import itertools
import os
from dataclasses import dataclass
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
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.hardware.targets import gpu_options
from pytest_vllm_guard.report.comparison import compare
from pytest_vllm_guard.report.measured.verdicts import Tolerances
from pytest_vllm_guard.report.record import RunRecord, merge
from pytest_vllm_guard.report.verdict import Verdict
from pytest_vllm_guard.upgrade.stacks import Stack
from pytest_vllm_guard.upgrade.steps import Step

_TYPICAL_MODEL = Path(__file__).with_name("typical_model")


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

    def steps(self, side: str) -> list[Step]:
        stack, gpu = self.stacks[side], self.gpu
        command, name = ("rehearse", "rehearsal") if self.deployment else ("check", "check")
        title, checked = f"{side} ({stack.version})", self.folder / f"{side}-{name}.json"
        what = self.deployment or [f"--model={_TYPICAL_MODEL}"]
        if self.deployment and self.only:
            what = [f"--only={self.only}", *what]
        if self.deployment and self.ranks != "few":
            what = [f"--ranks={self.ranks}", *what]
        first = [command, *gpu_options(gpu, "--gpu"), f"--json={checked}", *what]
        steps = [Step(f"{title} {name}", stack, first, checked)]
        options = [*gpu_options(gpu), f"--guard-tier={self.tier}", "--guard-resume"]
        options += [f"--guard-deployment={checked}"] if self.deployment else []
        ours = itertools.takewhile("--".__ne__, self.deployment)
        options += ["--guard-trust-code"] if "--trust-code" in ours else []
        chosen = f"{WITHOUT_THE_CHECK} and {WITHOUT_REHEARSALS}"
        chosen += f" and {WITHOUT_ITS_MINIATURE}" if self.only else ""
        options += ["-k", chosen + (f" and ({self.keywords})" if self.keywords else "")]
        for suite in SUITES:
            path = self.folder / f"{side}-{suite}.json"
            arguments = ["run", suite, *options, f"--guard-json={path}"]
            steps.append(Step(f"{title} {suite} suite", stack, arguments, path))
        if self.measuring is not None:
            path = self.folder / f"{side}-measure.json"
            arguments = ["measure", "--start", f"--json={path}", *self.measuring, *self.deployment]
            steps.append(Step(f"{title} measurement", stack, arguments, path))
        return steps

    def all_steps(self) -> list[Step]:
        return [step for side in self.stacks for step in self.steps(side)]

    def record_path(self, side: str) -> Path:
        return self.folder / f"{side}.json"

    def is_done(self) -> bool:
        return all(step.is_done() for step in self.all_steps())

    def inputs(self, command: ServeCommand | None) -> dict[str, str]:
        """Fingerprints all that decides the results."""
        options = (self.tier, self.keywords, self.deployment, self.measuring, self.only, self.ranks)
        found = {
            "an option": fingerprint(hide_in_text(repr(options))),
            "the GPU": fingerprint(self.gpu),
        }
        if self.measuring:  # its prompts are a file
            found |= fingerprints.of_command(ServeCommand(self.measuring, str(Path.cwd())))
        return {
            **found,
            **(fingerprints.of_command(command) if command else {}),
            **fingerprints.of_shell(os.environ),
            "PYTEST_ADDOPTS": fingerprint(hide_in_text(os.environ.get("PYTEST_ADDOPTS", ""))),
            "pytest-vllm-guard": state_of_ours(),
            **{f"the {side} stack": stack.state for side, stack in self.stacks.items()},
        }

    def verdict(self, limits: Tolerances | None = None) -> Verdict:
        old, new = map(self._merged, self.stacks)
        verdict = compare(old, new, limits)
        unfinished = [step for step in self.all_steps() if not step.is_done()]
        verdict.caveats += [step.why_unfinished() for step in unfinished]
        if self.keywords:
            verdict.caveats.append(f"Only the tests that match {self.keywords!r} were run.")
        if not self.deployment:
            verdict.caveats.append("With no command line, the settings are those of a small Llama.")
        return verdict

    def _merged(self, side: str) -> RunRecord:
        steps = self.steps(side)
        records = [record for step in steps if (record := step.record())]
        if not records:
            raise SetupError(steps[0].why_unfinished())
        merged = merge(records)
        merged.tier, merged.keywords = self.tier, self.keywords
        merged.complete &= len(records) == len(steps)
        merged.write(self.record_path(side))
        return merged
