"""Gives each isolated test a host and an executor, and replaces those that die."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import pytest

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.findings import Leak
from pytest_vllm_guard.isolation import pytest_internals
from pytest_vllm_guard.isolation.attempt import Attempt
from pytest_vllm_guard.isolation.clock import Clock
from pytest_vllm_guard.isolation.contract import Environments, Placement
from pytest_vllm_guard.isolation.crash_recorder import CrashRecorder
from pytest_vllm_guard.isolation.deaths import Explanation
from pytest_vllm_guard.isolation.executor_handle import ExecutorHandle
from pytest_vllm_guard.isolation.host_handle import HostHandle
from pytest_vllm_guard.isolation.identity import key_of
from pytest_vllm_guard.isolation.progress import Progress
from pytest_vllm_guard.isolation.replay import RunningTest

PLACEMENT = pytest.StashKey[Placement]()

_INTERRUPT_SECONDS = 10.0


class Supervisor:
    def __init__(self, config: pytest.Config, environments: Environments) -> None:
        self.shared: Any = None
        """A JSON value that each host with an environment of its own finds in its role."""
        self._config = config
        self._environments = environments
        self._compile_limit: float = config.getoption("guard_compile_timeout")
        self._progress = Progress(config)
        self._host: HostHandle | None = None
        self._executor: ExecutorHandle | None = None
        self._occupation = contextlib.ExitStack()
        self._uncollectable: dict[Hashable, dict[Path, Explanation]] = defaultdict(dict)
        self._unbranchable: dict[Hashable, Explanation] = {}

    @functools.cached_property
    def _crash_recorder(self) -> CrashRecorder:
        return CrashRecorder.build(wanted=not self._config.getoption("guard_no_preload"))

    def start_early(self) -> None:
        """Starts the host of tests that need no environment, to collect while we do."""
        self._start_host(None, self._environments.variables(None))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        placement = item.stash.get(PLACEMENT, None)
        if placement is None:
            return None
        test, leaks = RunningTest(item), []
        test.hooks.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        following = nextitem if self._may_share_a_process(item, nextitem) else None
        try:
            while not test.is_over:  # again only if pytest-rerunfailures may want another attempt
                leaks += self._attempt(test, placement, following)
        except SetupError as error:
            test.fail(Explanation.of_harness_error(str(error)), {}, may_rerun=False)
            item.session.shouldfail = str(error).partition("\n")[0]
            self._close_host()
        test.finish(leaks)
        self._tear_down_plain_fixtures(item, nextitem)
        test.hooks.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        return PLACEMENT in item.stash or None

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_cancel_timer(self, item: pytest.Item) -> bool | None:
        return PLACEMENT in item.stash or None

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._close_host()

    def _may_share_a_process(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        ours, theirs = item.stash[PLACEMENT], nextitem and nextitem.stash.get(PLACEMENT, None)
        if not (ours.reuse and theirs and theirs.reuse and theirs.environment == ours.environment):
            return False
        return theirs.branch == ours.branch and not self._environments.is_awaited(item)

    def _attempt(
        self, test: RunningTest, placement: Placement, following: pytest.Item | None
    ) -> list[Leak]:
        """Returns the processes that were left behind."""
        item = test.item
        host = self._host_for(item, placement)
        if isinstance(host, Explanation):
            test.fail(host, {})
            return []
        if following and self._why_uncollectable(following):
            following = None
        if self._executor is None:
            self._occupation.enter_context(self._environments.occupy(item, self._progress.say))
            self._executor = ExecutorHandle(host)
        executor = self._executor
        clock = Clock(placement.default_timeout, self._compile_limit)
        cache = self._environments.compile_cache(item)
        if not Attempt(test, executor, clock, self._progress, cache).run(following):
            host.diagnosis.forget()
            self._drop_executor()
        return executor.leaks

    def _why_uncollectable(self, item: pytest.Item) -> Explanation | None:
        placement = item.stash[PLACEMENT]
        if placement.branch in self._unbranchable:
            return self._unbranchable[placement.branch]
        known = self._uncollectable[placement.environment]
        return next((why for path, why in known.items() if item.path.is_relative_to(path)), None)

    def _host_for(self, item: pytest.Item, placement: Placement) -> HostHandle | Explanation:
        """A host that dies while it collects a file is started again without that file."""
        known = self._uncollectable[placement.environment]
        while not (why := self._why_uncollectable(item)):
            host = self._host
            if not host or host.environment != placement.environment or host.status is not None:
                host = self._start_host(placement.environment, self._environments.variables(item))
            if host.ready and host.branch == placement.branch:
                return host
            # Importing a stack may itself compile, so the start has the compiler's limit.
            why = host.await_start(key_of(item), placement.branch, self._compile_limit)
            known.update(host.uncollected)
            if why is None:
                if hazard := host.ready and host.ready["fork_hazard"]:
                    self._progress.say(f"{hazard}, so each new process must start afresh")
            elif host.has_branched:
                text = f"Harness error while preparing for this test. {why.text}"
                self._unbranchable[placement.branch] = Explanation.of_harness_error(text)
                self._close_host()
            elif host.uncollected:  # pytest gives up if an argument names a test of such a file
                self._close_host()
            elif host.collecting is None or host.collecting in known:
                raise SetupError(f"the host of isolated tests did not start. {why.text}")
            else:
                known[host.collecting] = why
                self._close_host()
        return why

    def _start_host(self, environment: Hashable, variables: dict[str, str]) -> HostHandle:
        self._close_host()
        role = {
            "basetemp": pytest_internals.base_temp(self._config),
            "left_out": list(self._uncollectable[environment]),
            "shared": self.shared,
        }
        self._host = HostHandle(self._config, environment, variables, self._crash_recorder, role)
        return self._host

    def _drop_executor(self) -> None:
        executor, self._executor = self._executor, None
        if executor:
            executor.wire.close()
        self._occupation.close()

    def _close_host(self) -> None:
        host, self._host = self._host, None
        is_idle = False
        try:
            if host and host.ready and host.status is None:
                is_idle = not self._executor or self._executor.interrupt(_INTERRUPT_SECONDS)
        finally:
            if host:
                host.close(is_idle)
            self._drop_executor()

    def _tear_down_plain_fixtures(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        """A plain test before this one kept the fixtures that it expected us to share."""
        if pytest_internals.has_live_fixtures(item.session):
            call = pytest.CallInfo.from_call(
                lambda: pytest_internals.tear_down_fixtures(item.session, nextitem), "teardown"
            )
            if call.excinfo:
                report = pytest.TestReport.from_item_and_call(item, call)
                item.ihook.pytest_runtest_logreport(report=report)
