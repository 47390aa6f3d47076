"""Runs the steps of an upgrade that have no results yet, and says how it goes."""

from __future__ import annotations

import os
from collections.abc import Sequence

from pytest_vllm_guard.deployment import fingerprints
from pytest_vllm_guard.upgrade.breaks import Breaks
from pytest_vllm_guard.upgrade.kept_results import has_gaps_of_its_own
from pytest_vllm_guard.upgrade.plan import Plan
from pytest_vllm_guard.upgrade.steps import Running, Step, run_steps, say
from pytest_vllm_guard.upgrade.time_left import TimeLeft

_MOST_AT_ONCE = 2


class Runner:
    def __init__(self, plan: Plan, reuses: bool) -> None:
        self._plan, self._reuses = plan, reuses
        cores = len(os.sched_getaffinity(0))
        self._at_once = min(cores, _MOST_AT_ONCE) if plan.gpu.simulated else 1
        self._breaks = Breaks(plan.steps("old"), plan.steps("new"), plan.gpu)
        self._time = TimeLeft(plan.all_steps(), self._at_once)
        self._inputs = plan.inputs()
        self.reused: list[Step] = []

    def run(self) -> None:
        """The rehearsals choose the suites' cases. The new stack is first, as it may break."""
        for part in (slice(1), slice(1, None)):
            new, old = self._plan.steps("new"), self._plan.steps("old")
            for step in old[part] if self._reuses else ():
                self._reuse(step)
            pairs = list(zip(new[part], old[part], strict=True))
            self._run([step for pair in pairs for step in pair if step not in self.reused])
            for fresh, kept in pairs:
                if kept in self.reused and has_gaps_of_its_own(kept.record(), fresh.record()):
                    say(f"{kept.title}: its kept result has a gap that may have closed")
                    self.reused.remove(kept)
                    kept.path.unlink()
                    self._run([kept])

    def _run(self, steps: list[Step]) -> None:
        run_steps(steps, self._at_once, self)

    def look(self, running: Sequence[Running]) -> str:
        for text in self._breaks.untold():
            say(text)
        return self._time.describe(running)

    def note_end(self, ended: Running) -> None:
        self._time.note_end(ended)
        # If an input was changed meanwhile, nobody knows which form of it the step had.
        if not fingerprints.changes(self._inputs, now := self._plan.inputs()) and (
            kept := self._plan.kept_record(ended.step, now)
        ):
            kept.keep()

    def _reuse(self, step: Step) -> None:
        kept = self._plan.kept_record(step, self._inputs)
        if kept and not step.is_done() and kept.restore():
            self.reused.append(step)
            self._time.drop(step)
            say(f"{step.title}: reused, as nothing that it depends on has changed")
