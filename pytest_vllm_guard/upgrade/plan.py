"""Decides which steps an upgrade runs, keeps their results, and gives the verdict."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.files import writable
from pytest_vllm_guard.core.suites import SUITES, WITHOUT_REHEARSALS, WITHOUT_THE_CHECK
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.hardware.targets import gpu_options
from pytest_vllm_guard.report.comparison import compare
from pytest_vllm_guard.report.measured.judging import Limits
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

    def steps(self, side: str) -> list[Step]:
        stack, gpu = self.stacks[side], self.gpu
        command, name = ("rehearse", "rehearsal") if self.deployment else ("check", "check")
        title, checked = f"{side} ({stack.version})", self.folder / f"{side}-{name}.json"
        what = self.deployment or [f"--model={_TYPICAL_MODEL}"]
        first = [command, *gpu_options(gpu, "--gpu"), f"--json={checked}", *what]
        steps = [Step(f"{title} {name}", stack, first, checked)]
        options = [*gpu_options(gpu), f"--guard-tier={self.tier}", "--guard-resume"]
        options += [f"--guard-deployment={checked}"] if self.deployment else []
        chosen = f"{WITHOUT_THE_CHECK} and {WITHOUT_REHEARSALS}"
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

    def record_path(self, side: str) -> Path:
        return self.folder / f"{side}.json"

    @contextlib.contextmanager
    def underway(self, key: str, restart: bool) -> Iterator[None]:
        """Locks the folder, and discards its results unless an unfinished run has the same key."""
        mark = writable(self.folder / "unfinished")
        steps = [step for side in self.stacks for step in self.steps(side)]
        try:
            with FileLock(self.folder / ".lock", timeout=0):
                if restart or not mark.exists() or mark.read_text() != key:
                    for step in steps:
                        step.path.unlink(missing_ok=True)
                        step.log.unlink(missing_ok=True)
                    mark.write_text(key)
                yield
                if all(step.is_done() for step in steps):
                    mark.unlink()
        except Timeout:
            raise SetupError(
                f"another upgrade is writing to {self.folder}; wait, or choose --out"
            ) from None

    def verdict(self, limits: Limits | None = None) -> Verdict:
        old, new = map(self._merged, self.stacks)
        verdict = compare(old, new, limits)
        unfinished = [
            step for side in self.stacks for step in self.steps(side) if not step.is_done()
        ]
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
        merged.tier = self.tier
        merged.complete &= len(records) == len(steps)
        merged.write(self.record_path(side))
        return merged
