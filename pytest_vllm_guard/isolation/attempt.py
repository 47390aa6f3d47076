"""Follows one test process through one test: handles its messages and enforces the limits."""

from __future__ import annotations

import time
from pathlib import Path

import pytest

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.datatypes.errors import Symptom
from pytest_vllm_guard.isolation import pytest_internals
from pytest_vllm_guard.isolation.clock import Clock
from pytest_vllm_guard.isolation.compilers import compiling, is_downloading
from pytest_vllm_guard.isolation.deaths import Explanation
from pytest_vllm_guard.isolation.identity import key_of
from pytest_vllm_guard.isolation.isolated_process_handle import IsolatedProcessHandle
from pytest_vllm_guard.isolation.progress import Progress
from pytest_vllm_guard.isolation.replay import RunningTest, add_to_failure
from pytest_vllm_guard.isolation.wire import Message

_TICK_SECONDS = 0.1
_LONGEST_TICK_SECONDS = 0.5  # each tick reads the table of processes
_EXIT_SECONDS = 30.0
_MISSING = (
    "This test was not collected a second time; "
    "isolation needs test ids that are the same in every process"
)


class Attempt:
    def __init__(
        self,
        test: RunningTest,
        test_process: IsolatedProcessHandle,
        clock: Clock,
        progress: Progress,
        compile_cache: Path | None,
    ) -> None:
        self._test = test
        self._test_process = test_process
        self._clock = clock
        self._progress = progress
        self._compile_cache = compile_cache
        self._fork_server = test_process.fork_server
        self._process_stays: bool | None = None
        self._tick = _TICK_SECONDS

    def run(self, following: pytest.Item | None) -> bool:
        """Returns whether the test process stays alive for the following test."""
        test, wire = self._test, self._test_process.wire
        started = time.monotonic_ns()
        wire.send(
            "run",
            test=key_of(test.item),
            next=following and key_of(following),
            failures=test.item.session.testsfailed,
            junit=pytest_internals.writes_junit(test.item.config),
            **test.earlier_deaths(),
        )
        self._fork_server.diagnosis.start_test(started)
        if following:
            _ = following.location  # pytest caches this, so compute it while we wait
        while self._process_stays is None:
            if message := wire.receive(self._tick):
                self._hear(message)
            due = message is None or self._clock.since_charged() > self._tick
            if due and self._process_stays is None and (why := self._check()):
                test.fail(why, self._fork_server.output.take())
                return False
        if not self._process_stays:
            self._see_it_out()
        return self._process_stays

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
            test.is_over, self._process_stays = True, message["stays"]
            session = test.item.session
            session.shouldstop = session.shouldstop or message["stop"]
            # --maxfail goes by our own count, as a known bug's failure becomes an xfail only here.
            if not str(message["fail"]).startswith("stopping after"):
                session.shouldfail = session.shouldfail or message["fail"]
        elif kind == "limit":
            self._clock.set_limit(message["seconds"], message["call_only"])
        elif kind == "warning":
            test.warn(message)
        elif kind == "junit":
            test.add_to_junit(message)
        elif kind == "terminal":
            self._progress.pass_on(message["text"])
        elif kind == "rerun":
            test.decide_rerun(message["granted"])
        elif kind == "missing":
            test.fail(Explanation.of_harness_error(_MISSING), {})
            self._process_stays = False
        elif kind == "unusable":
            raise SetupError(message["reason"])
        elif kind == "exit":
            self._test_process.has_ended(_EXIT_SECONDS)
            pytest.exit(message["reason"], message["status"])
        elif kind == "interrupt":
            self._test_process.has_ended(_EXIT_SECONDS)
            raise KeyboardInterrupt

    def _look_below(self, report: pytest.TestReport) -> None:
        test_process = self._test_process
        if why := self._fork_server.diagnosis.explain_failure(
            test_process.pid, test_process.descendants()
        ):
            add_to_failure(report, why)
        self._clock.skip()
        test_process.wire.send("resume")

    def _check(self) -> Explanation | None:
        test_process = self._test_process
        if test_process.wire.closed or test_process.has_ended():
            while self._process_stays is None and (message := test_process.wire.receive(0)):
                self._hear(message)
            return test_process.death() if self._process_stays is None else None
        below = test_process.descendants()
        self._fork_server.diagnosis.note(below)
        self._fork_server.output.drop_middles()
        source = compiling(test_process.pid, below, self._compile_cache)
        waits = source is not None or is_downloading(test_process.pid, below)
        self._clock.charge(compiling=waits)
        self._tick = min(1.1 * self._tick, _LONGEST_TICK_SECONDS)
        if waits:
            activity = f"compiling {source}" if source else "downloading a kernel"
            self._progress.waiting(activity, self._clock.compile_time)
        overrun = self._clock.overrun()
        return test_process.stop("hang", overrun) if overrun else None

    def _see_it_out(self) -> None:
        """Waits for the process to exit: its last fixtures and exit handlers may crash or hang."""
        test_process, limit = self._test_process, max(self._clock.limit or 0, _EXIT_SECONDS)
        why = None
        if not test_process.has_ended(limit):
            text = f"Timeout: the process did not exit within {limit:g} s"
            why = test_process.stop("hang", Symptom(text, "timeout.exit"))
        elif test_process.status:
            why = test_process.death()
        output = self._fork_server.output.take()
        if why:
            self._test.fail(why, output, may_rerun=False)
