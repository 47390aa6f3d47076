"""Looks for a way round on an upgrade's new stack, and keeps the results in its folder."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

from pytest_vllm_guard.core.outputs import RECORD, Output
from pytest_vllm_guard.deployment.held_files import hold
from pytest_vllm_guard.hardware.targets import gpu_options
from pytest_vllm_guard.report.record import RunRecord
from pytest_vllm_guard.report.way_round import INTERRUPTED, WayRound
from pytest_vllm_guard.upgrade.attempts import Attempt, Trial
from pytest_vllm_guard.upgrade.plan import Plan
from pytest_vllm_guard.upgrade.results_folder import TRIAL, ResultsFolder
from pytest_vllm_guard.upgrade.steps import Running, say
from pytest_vllm_guard.upgrade.way_round import bug_report
from pytest_vllm_guard.upgrade.way_round.breakage import Breakage
from pytest_vllm_guard.upgrade.way_round.options import Options
from pytest_vllm_guard.upgrade.way_round.search import OutOfTime, Search

_LEAST_SILENCE = 60.0


@dataclass(frozen=True)
class Bounds:
    tries: int = 8
    minutes: float = 20.0


def look_for_a_way_round(plan: Plan, bounds: Bounds) -> None:
    """Does nothing unless the new stack's rehearsal failed, to whose record it adds."""
    old, new = (plan.steps(side)[0] for side in ("old", "new"))
    if not (plan.command and (record := new.record()) and record.complete):
        return
    broken = Breakage(plan.command, old.record() or RunRecord.begin([], plan.tier), record)
    if not broken.failures:
        return

    def save(found: WayRound) -> None:
        replace(record, way_round=found).write(new.path)

    trials = _Trials(plan, broken, time.monotonic() + 60 * bounds.minutes)
    search = Search(
        broken, trials.rehearse, bounds.tries, lambda e: save(replace(e, limit=INTERRUPTED)), say
    )
    search.run()
    if broken.is_of_vllm:
        options = [*gpu_options(plan.gpu, "--gpu"), *trials.ranks]
        options += ["--trust-code"] if plan.command.trusts_code else []
        output = ResultsFolder(plan.folder).bug_report
        output.write(bug_report.render(search, options))
        search.found.bug_report = output.path.name
    save(search.found)


@dataclass(frozen=True)
class _Trials:
    plan: Plan
    broken: Breakage
    deadline: float

    @property
    def ranks(self) -> list[str]:
        return [f"--ranks={self.plan.ranks}"] if self.plan.ranks != "few" else []

    def rehearse(self, options: Options, title: str, is_whole: bool) -> Attempt:
        self.look([])
        plan, stack = self.plan, self.plan.stacks["new"]
        # It may have secrets, which must be on no disk and in no list of processes.
        command = hold(msgspec.json.encode(options.in_place_of(self.broken.command)).decode())
        words = [f"--changed-command={command}", *self.ranks, *self._patience()]
        words += [f"--only={plan.only}"] if plan.only and is_whole else []
        record = Output(plan.folder / f"new-{TRIAL}.json", RECORD)
        title = f"new ({stack.version}) {title}"
        trial = Trial(title, stack, plan.gpu, [*words, *plan.deployment], record.path)
        record.remove_stale()
        try:
            return trial.attempt(self.broken.sought, is_whole, self)
        finally:
            record.remove_stale()

    def _patience(self) -> list[str]:
        """Each try that hangs again would take ten minutes. The old stack shows what is needed."""
        if self.broken.finding.kind != "hang":
            return []
        longest = max((each.seconds for each in self.broken.old.results), default=0)
        return [f"--timeout={max(_LEAST_SILENCE, 2 * longest):.0f}"]

    def look(self, running: Sequence[Running]) -> str:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise OutOfTime
        return f"at most {max(left / 60, 1):.0f} min left"

    def note_end(self, ended: Running) -> None:
        pass
