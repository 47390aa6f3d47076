"""Gathers what is known of how a deployment fails on the new stack."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.engine.judgements import Deployment
from pytest_vllm_guard.engine.manifest import Failure
from pytest_vllm_guard.report.record import CHECK_PREFIX, Result, RunRecord
from pytest_vllm_guard.seams.kernel_roles import Part, role_of
from pytest_vllm_guard.upgrade.attempts import Outcome, Sought, failures_in
from pytest_vllm_guard.upgrade.way_round.options import Options, name_of_any

_FRAME = re.compile(r'File "(?![^"]*pytest_vllm_guard/)(?:[^"]*-packages/)?(.*)", line \S+ in (.*)')
_INNERMOST = 3
_OF_A_REJECTION = ("unknown_flag", "unknown_variable", "bad_value")


@dataclass(frozen=True)
class Breakage:
    command: ServeCommand
    old: RunRecord
    new: RunRecord
    """These two are the records of its rehearsals."""

    @functools.cached_property
    def failures(self) -> list[Sought]:
        return [each for each in failures_in(self.new) if each.result.outcome == "failed"]

    @property
    def sought(self) -> Sought:
        """A rehearsal goes on without a flag that vLLM rejects, so any other failure is first."""
        return min(self.failures, key=lambda each: _is_a_rejection(each.result))

    @property
    def result(self) -> Result:
        return self.sought.result

    @property
    def finding(self) -> Finding:
        assert self.result.finding
        return self.result.finding

    @property
    def deployment(self) -> Deployment:
        assert self.new.deployment
        return self.new.deployment

    @functools.cached_property
    def given(self) -> Options:
        return Options.of(self.command, self.deployment.flags, self.deployment.flag_defaults)

    @property
    def rejected(self) -> list[str]:
        """Names the flags and variables that the new release does not take."""
        results = (each.result for each in self.failures if _is_a_rejection(each.result))
        subjects = (each.id.removeprefix(CHECK_PREFIX) for each in results)
        return list(map(name_of_any, subjects))

    @property
    def is_only_rejected(self) -> bool:
        return _is_a_rejection(self.result)

    @property
    def is_of_vllm(self) -> bool:
        """A refusal is the deployment's own fault, unless the old release took it."""
        result = self.result
        if result.is_of_check and self.finding.code:
            return False
        is_a_refusal = result.is_of_check or result.family == "kv_cache_too_small"
        return not is_a_refusal or self.sought.judge(self.old).outcome is Outcome.PASSES

    @property
    def accepted(self) -> Options:
        """The rehearsal ran with these."""
        return self.given.without(self.rejected)

    @property
    def failure(self) -> Failure | None:
        """This is what ended an act, if something did."""
        small = self.deployment.miniature
        runs = filter(None, (self.deployment.rehearsal, small.run if small else None))
        return next(filter(None, (each.failure for each in runs)), None)

    @property
    def stage(self) -> str:
        return self.failure.stage if self.failure else self.sought.last_stage

    @functools.cached_property
    def frames(self) -> list[str]:
        """Lists the stack's files and functions, the innermost first, but for our own."""
        frames = [" ".join(each) for each in _FRAME.findall(self.result.detail or "")]
        return frames if self.finding.kind in ("crash", "hang") else frames[::-1]

    @functools.cached_property
    def part(self) -> Part:
        """Says to which part of the model the kernel at fault belongs, or else its callers."""
        finding = self.finding
        quoted = (e.values.get(key, "") for e in finding.symptoms for key in ("kernel", "call"))
        names = (*quoted, finding.function, finding.library, *self.frames)
        return next((part for each in names if (part := role_of(each).part) != "other"), "other")

    def names(self, option: str) -> bool:
        """Whether vLLM's own error names this flag or variable, or the code that failed does."""
        words = _words_in(option)
        pattern = re.escape(option) if len(words) == 1 else "[-_]".join(words)  # `port` is everyday
        summary = "" if self.finding.code else self.finding.summary
        if re.search(rf"(?<!\w){pattern}\b", summary, re.IGNORECASE):
            return True
        own = {*words} - {"vllm", "enable", "use", "config"}
        return bool(own) and any(own <= {*_words_in(each)} for each in self.frames[:_INNERMOST])


def _words_in(name: str) -> list[str]:
    return re.findall("[a-z0-9]+", name.lower())


def _is_a_rejection(result: Result) -> bool:
    return bool(result.is_of_check and result.finding and result.finding.code in _OF_A_REJECTION)
