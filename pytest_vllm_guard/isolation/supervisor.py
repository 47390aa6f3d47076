"""Hands isolated tests to an executor, enforces their limits and replays their reports."""

from __future__ import annotations

import tempfile
from typing import Any

import pytest

from pytest_vllm_guard.datatypes.errors import SetupError
from pytest_vllm_guard.isolation.clock import Clock
from pytest_vllm_guard.isolation.compilers import compiling
from pytest_vllm_guard.isolation.contract import Environments, Placement
from pytest_vllm_guard.isolation.deaths import Death, explain_status
from pytest_vllm_guard.isolation.handles import ExecutorHandle, HostHandle
from pytest_vllm_guard.isolation.progress import Progress
from pytest_vllm_guard.isolation.replay import RunningTest
from pytest_vllm_guard.isolation.wire import Message, Wire

PLACEMENT = pytest.StashKey[Placement]()

_TICK_SECONDS = 0.1
_RETIREMENT_SECONDS = 30.0


class Supervisor:
    def __init__(self, config: pytest.Config, environments: Environments, shared: Any) -> None:
        """`shared` is a JSON value that each host finds in its role."""
        self._config = config
        self._environments = environments
        self._shared = shared
        self._compile_limit: float = config.getoption("guard_compile_timeout")
        self._progress = Progress(config)
        self._host: HostHandle | None = None
        self._executor: ExecutorHandle | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        placement = item.stash.get(PLACEMENT, None)
        if placement is None:
            return None
        following = nextitem.stash.get(PLACEMENT, None) if nextitem else None
        keep = bool(
            placement.reuse
            and following
            and following.reuse
            and following.environment == placement.environment
        )
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        test = RunningTest(item, Clock(placement.default_timeout, self._compile_limit))
        try:
            self._run(self._executor_for(item, placement), test, nextitem if keep else None)
        except SetupError as error:
            test.fail(Death("harness", str(error), dump=None))
            item.session.shouldfail = str(error).partition("\n")[0]
        # A CUDA fault poisons its process, so only a clean result lets the executor stay.
        if not (test.clean and keep):
            self._retire_executor()
        self._tear_down_plain_fixtures(item, nextitem)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        return PLACEMENT in item.stash or None

    @pytest.hookimpl(tryfirst=True)
    def pytest_timeout_cancel_timer(self, item: pytest.Item) -> bool | None:
        return PLACEMENT in item.stash or None

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._close_host()

    def _executor_for(self, item: pytest.Item, placement: Placement) -> ExecutorHandle:
        host = self._host
        if not host or host.environment != placement.environment or host.wire.closed:
            host = self._start_host(item, placement)
        if self._executor is None:
            uncaptured = self._config.getoption("capture", "no") in ("no", "tee-sys")
            self._executor = ExecutorHandle(host, share_terminal=uncaptured)
        return self._executor

    def _start_host(self, item: pytest.Item, placement: Placement) -> HostHandle:
        self._close_host()
        variables = self._environments.variables(item)
        role = {"first_test": item.nodeid, "basetemp": self._basetemp(), "shared": self._shared}
        host = self._host = HostHandle(self._config, placement.environment, variables, role)
        # Importing a stack may itself compile, so the start has the compiler's limit.
        ready = host.wire.receive(self._compile_limit or None)
        if ready is None:
            reason = explain_status(host.exit_status())[1] if host.wire.closed else "Timeout"
            raise SetupError(f"the host of isolated tests did not start. {reason}\n{host.log()}")
        if ready["fork_hazard"]:
            self._progress.say(f"{ready['fork_hazard']}, so each new process must start afresh")
        return host

    def _basetemp(self) -> str:
        factory = getattr(self._config, "_tmp_path_factory", None)
        return str(factory.mktemp("guard")) if factory else tempfile.mkdtemp(prefix="guard")

    def _run(
        self, executor: ExecutorHandle, test: RunningTest, nextitem: pytest.Item | None
    ) -> None:
        executor.wire.send("run", test=test.item.nodeid, next=nextitem and nextitem.nodeid)
        test.clock.restart(test.clock.limit)
        while not test.done:
            if message := executor.wire.receive(_TICK_SECONDS):
                test.hear(message)
            due = message is None or test.clock.since_charged() > _TICK_SECONDS
            if due and not test.done and (death := self._check_on(executor, test)):
                test.fail(death)

    def _check_on(self, executor: ExecutorHandle, test: RunningTest) -> Death | None:
        if executor.wire.closed or executor.has_ended():
            for message in _remaining(executor.wire):
                test.hear(message)
            return executor.death()
        source = compiling(executor.pid, self._environments.compile_cache(test.item))
        test.clock.charge(compiling=source is not None)
        if source:
            self._progress.compiling(source, test.clock.compile_time)
        overrun = test.clock.overrun()
        return executor.stop("hang", overrun) if overrun else None

    def _retire_executor(self) -> None:
        executor, self._executor = self._executor, None
        if executor:
            executor.wire.close()
            if not executor.has_ended(_RETIREMENT_SECONDS):
                executor.stop("hang", "")
                self._progress.say("a process was stopped while it tore down its fixtures")
            executor.close()

    def _close_host(self) -> None:
        if self._executor:
            self._executor.close()
        if self._host:
            self._host.close()
        self._host = self._executor = None

    def _tear_down_plain_fixtures(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        """A plain test before this one kept the fixtures that it expected us to share."""
        state = item.session._setupstate
        if state.stack:
            call = pytest.CallInfo.from_call(lambda: state.teardown_exact(nextitem), "teardown")
            if call.excinfo:
                report = pytest.TestReport.from_item_and_call(item, call)
                item.ihook.pytest_runtest_logreport(report=report)


def _remaining(wire: Wire) -> list[Message]:
    return list(iter(lambda: wire.receive(0), None))
