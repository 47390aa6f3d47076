"""Tries changes until one passes, and takes away what the failure does not need."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from pytest_vllm_guard.core.text import in_a_row
from pytest_vllm_guard.engine.manifest import LOAD
from pytest_vllm_guard.report import way_round
from pytest_vllm_guard.report.record import RunRecord
from pytest_vllm_guard.report.way_round import Tried, WayRound
from pytest_vllm_guard.upgrade.attempts import Attempt, Outcome
from pytest_vllm_guard.upgrade.way_round import changes, passing
from pytest_vllm_guard.upgrade.way_round.breakage import Breakage
from pytest_vllm_guard.upgrade.way_round.changes import Change
from pytest_vllm_guard.upgrade.way_round.options import Options, name_of, name_of_any

Rehearse = Callable[[Options, str, bool], Attempt]
"""It rehearses these options under this title: whole, or else only as far as the failure."""

# Without these a start is slower, or often fails for lack of memory.
_OF_THE_SIZE = ("--max-model-len", "--enforce-eager")


class OutOfTime(BaseException):
    """A rehearsal raises this once the search has had its time."""


@dataclass
class Search:
    broken: Breakage
    rehearse: Rehearse
    most: int
    """It tries so many changes, and as many removals."""
    save: Callable[[WayRound], None]
    """It is told of each result, so that an interrupted search loses none."""
    say: Callable[[str], None]

    def __post_init__(self) -> None:
        self.found = WayRound(old_kv_tokens=self.broken.old.kv_tokens)
        self.smallest = self.broken.accepted
        """These options were seen to fail in the same way."""
        self.is_smallest = False
        """Each of them was seen to be needed."""
        self._earlier = self.broken.new.way_round or WayRound()
        self._triggers: set[str] = set()
        self._made = [self.broken.given]

    def run(self) -> None:
        broken = self.broken
        if not self.most or broken.stage.endswith(LOAD):
            self.found.limit = way_round.OF_TIMING if self.most else way_round.OFF
            return
        try:
            self._try_each(changes.suited_to(broken))
            if broken.is_of_vllm:
                self._shrink()
            self._try_each(changes.last_resorts(broken, self.smallest.names))
        except OutOfTime:
            self.found.limit = way_round.OUT_OF_TIME

    def _try_each(self, proposed: list[Change]) -> None:
        """The last try is kept for a removal that has been seen to get past the failure."""
        hopeful = [each for each in proposed if self._triggers & {*each.removes}]
        for change in proposed:
            hopeful = [each for each in hopeful if each != change]
            options = change.made_to(self.broken.accepted)
            is_idle = options.is_like(self.broken.accepted) and not self.broken.is_only_rejected
            if self.found.found or is_idle or any(map(options.is_like, self._made)):
                continue
            is_kept = bool(hopeful) and not self._triggers & {*change.removes}
            if len(self.found.changes) + is_kept >= self.most:
                self.found.limit = way_round.OUT_OF_TRIES
                continue
            self._made.append(options)
            tried = Tried(*options.difference_from(self.broken.given))
            self.found.changes.append(
                _recalled(tried, self._earlier.changes) or self._try(tried, options, change)
            )
            self.save(self.found)
            if found := self.found.found:
                self.say(f"A way round: {found}")

    def _try(self, tried: Tried, options: Options, change: Change) -> Tried:
        """A whole rehearsal ends at a failure of the full size, so only a miniature is screened."""
        title, broken = f"a way round ({tried})", self.broken
        attempt = Attempt(Outcome.PASSES)
        if broken.sought.act == "miniature":
            attempt = self.rehearse(options, title, False)
        if attempt.outcome is Outcome.PASSES:
            attempt = passing.judge_whole(self.rehearse(options, title, True), broken, change.part)
        tried.outcome, tried.why = attempt.outcome.value, attempt.why
        if attempt.outcome is Outcome.PASSES and attempt.record:
            gone = [each for each in broken.rejected if each not in change.renames]
            lost = f"the effect of {in_a_row(gone)}" if gone else ""
            tried.drops = ", and ".join(filter(None, (change.drops, lost)))
            self._describe(tried, attempt.record, change)
        return tried

    def _describe(self, tried: Tried, record: RunRecord, change: Change) -> None:
        assert record.deployment
        tried.kv_tokens = record.kv_tokens
        tried.compared = passing.compared_in(record)
        tried.gaps = passing.gaps_in(record, change.part)
        before, now = self.broken.deployment.settings, record.deployment.settings
        tried.settings = {k: str(v) for k, v in now.items() if before.get(k, v) != v}

    def _shrink(self) -> None:
        """Most flags are idle, so they go together. A group that cannot go is halved."""
        broken, names = self.broken, self.smallest.names
        likely = (*changes.suspects_of(broken), *filter(changes.is_a_feature, names), *_OF_THE_SIZE)
        others = [each for each in names if each not in likely]
        of_the_server = {*map(name_of, broken.deployment.unexercised)}
        others.sort(key=lambda each: each not in of_the_server)
        needed = {
            name_of_any(each.removed[0])
            for each in self.found.changes
            if len(each.removed) == 1 and not each.added and each.outcome != Outcome.SAME.value
        }
        singles = ([each] for each in names if each in likely and each not in needed)
        groups = [*filter(None, (others, *singles))]
        while groups and len(self.found.removals) < self.most:
            group = groups.pop(0)
            outcome = self._outcome_with(fewer := self.smallest.without(group))
            if outcome is Outcome.SAME:
                self.smallest = fewer
            elif outcome is Outcome.PASSES and len(group) == 1:
                self._triggers.update(group)
            elif half := len(group) // 2:
                groups[:0] = group[:half], group[half:]
        self.is_smallest = not groups

    def _outcome_with(self, options: Options) -> Outcome:
        tried = Tried(*options.difference_from(self.broken.accepted))
        if earlier := _recalled(tried, self._earlier.removals):
            tried = earlier
        else:
            gone = ", ".join(options.difference_from(self.smallest)[0])
            attempt = self.rehearse(options, f"the smallest command (without {gone})", False)
            tried.outcome, tried.why = attempt.outcome.value, attempt.why
        self.found.removals.append(tried)
        self.save(self.found)
        return Outcome(tried.outcome)


def _recalled(tried: Tried, earlier: list[Tried]) -> Tried | None:
    return next((e for e in earlier if (e.removed, e.added) == (tried.removed, tried.added)), None)
