"""Follows one executor through one test: hears its messages, and enforces the limits."""

from __future__ import annotations

import time
from pathlib import Path

import pytest

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.isolation import reports
from pytest_vllm_guard.isolation.clock import Clock
from pytest_vllm_guard.isolation.compilers import compiling
from pytest_vllm_guard.isolation.deaths import Explanation
from pytest_vllm_guard.isolation.executor_handle import ExecutorHandle
from pytest_vllm_guard.isolation.identity import key_of
from pytest_vllm_guard.isolation.progress import Progress
from pytest_vllm_guard.isolation.replay import RunningTest
from pytest_vllm_guard.isolation.wire import Message

_TICK_SECONDS = 0.1
_EXIT_SECONDS = 30.0
_MISSING = (
    "This test was not collected a second time; "
    "isolation needs test ids that are the same in every process"
)


class Attempt:
    def __init__(
        self,
        test: RunningTest,
        executor: ExecutorHandle,
        clock: Clock,
        progress: Progress,
        compile_cache: Path | None,
    ) -> None:
        self._test = test
        self._executor = executor
        self._clock = clock
        self._progress = progress
        self._compile_cache = compile_cache
        self._host = executor.host
        self._executor_stays: bool | None = None

    def run(self, following: pytest.Item | None) -> bool:
        """Returns whether the executor lives on, for the following test."""
        test, wire = self._test, self._executor.wire
        started = time.monotonic_ns()
        wire.send(
            "run",
            test=key_of(test.item),
            next=following and key_of(following),
            failures=test.item.session.testsfailed,
            **test.earlier_deaths(),
        )
        self._host.diagnosis.start_test(started)
        if following:
            _ = following.location  # pytest works it out once: better now, while we wait
        while self._executor_stays is None:
            if message := wire.receive(_TICK_SECONDS):
                self._hear(message)
            due = message is None or self._clock.since_charged() > _TICK_SECONDS
            if due and self._executor_stays is None and (why := self._check()):
                test.fail(why, self._host.output.take())
                return False
        if not self._executor_stays:
            self._see_it_out()
        return self._executor_stays

    def _hear(self, message: Message) -> None:
        test, kind = self._test, message["kind"]
        if kind == "phase":
            test.enter_phase(message)
            self._clock.enter_phase(message["when"], message["failed"])
        elif kind == "report":
            report = test.unpack(message["report"])
            if message["waits"]:
                self._look_below(report)
            test.log(report)
        elif kind == "done":
            test.is_over, self._executor_stays = True, message["stays"]
            session = test.item.session
            session.shouldstop = session.shouldstop or message["stop"]
            # --maxfail goes by our own count, as a known bug's failure becomes an xfail only here.
            if not str(message["fail"]).startswith("stopping after"):
                session.shouldfail = session.shouldfail or message["fail"]
        elif kind == "limit":
            self._clock.set_limit(message["seconds"], message["call_only"])
        elif kind == "warning":
            test.warn(message)
        elif kind == "terminal":
            self._progress.pass_on(message["text"])
        elif kind == "rerun":
            test.decide_rerun(message["granted"])
        elif kind == "missing":
            test.fail(Explanation.of_harness_error(_MISSING), {})
            self._executor_stays = False
        elif kind == "unusable":
            raise SetupError(message["reason"])
        elif kind == "exit":
            self._executor.has_ended(_EXIT_SECONDS)
            pytest.exit(message["reason"], message["status"])
        elif kind == "interrupt":
            self._executor.has_ended(_EXIT_SECONDS)
            raise KeyboardInterrupt

    def _look_below(self, report: pytest.TestReport) -> None:
        executor = self._executor
        if why := self._host.diagnosis.explain_failure(executor.pid, executor.descendants()):
            reports.add_to_failure(report, why)
        self._clock.skip()
        executor.wire.send("resume")

    def _check(self) -> Explanation | None:
        executor = self._executor
        if executor.wire.closed or executor.has_ended():
            while self._executor_stays is None and (message := executor.wire.receive(0)):
                self._hear(message)
            return executor.death() if self._executor_stays is None else None
        below = executor.descendants()
        self._host.diagnosis.note(below)
        self._host.output.drop_middles()
        source = compiling(executor.pid, below, self._compile_cache)
        self._clock.charge(compiling=source is not None)
        if source:
            self._progress.compiling(source, self._clock.compile_time)
        overrun = self._clock.overrun()
        return executor.stop("hang", overrun) if overrun else None

    def _see_it_out(self) -> None:
        """Its last fixtures and exit handlers may yet crash or hang."""
        executor, limit = self._executor, max(self._clock.limit or 0, _EXIT_SECONDS)
        why = None
        if not executor.has_ended(limit):
            why = executor.stop("hang", f"Timeout: the process did not exit within {limit:g} s")
        elif executor.status:
            why = executor.death()
        output = self._host.output.take()
        if why:
            self._test.fail(why, output, may_rerun=False)
