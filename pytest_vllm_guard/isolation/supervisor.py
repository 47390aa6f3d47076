"""Gives each isolated test a fork server and a test process, and replaces those that die."""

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
from pytest_vllm_guard.isolation.fork_server_handle import ForkServerHandle
from pytest_vllm_guard.isolation.identity import key_of
from pytest_vllm_guard.isolation.isolated_process_handle import IsolatedProcessHandle
from pytest_vllm_guard.isolation.progress import Progress
from pytest_vllm_guard.isolation.replay import RunningTest

PLACEMENT = pytest.StashKey[Placement]()

_INTERRUPT_SECONDS = 10.0


class Supervisor:
    def __init__(self, config: pytest.Config, environments: Environments) -> None:
        self.shared: Any = None
        """Each fork server with an environment of its own finds this JSON value in its role."""
        self._config = config
        self._environments = environments
        self._compile_limit: float = config.getoption("guard_compile_timeout")
        self._progress = Progress(config)
        self._fork_server: ForkServerHandle | None = None
        self._test_process: IsolatedProcessHandle | None = None
        self._occupation = contextlib.ExitStack()
        self._uncollectable: dict[Hashable, dict[Path, Explanation]] = defaultdict(dict)
        self._unbranchable: dict[Hashable, Explanation] = {}

    @functools.cached_property
    def _crash_recorder(self) -> CrashRecorder:
        return CrashRecorder.build(wanted=not self._config.getoption("guard_no_preload"))

    def start_early(self) -> None:
        """Starts the fork server for plain tests, so that it collects while the supervisor does."""
        self._start_fork_server(None, self._environments.variables(None))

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
            self._close_fork_server()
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
        self._close_fork_server()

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
        fork_server = self._fork_server_for(item, placement)
        if isinstance(fork_server, Explanation):
            test.fail(fork_server, {})
            return []
        if following and self._why_uncollectable(following):
            following = None
        if self._test_process is None:
            self._occupation.enter_context(self._environments.occupy(item, self._progress.say))
            self._test_process = IsolatedProcessHandle(fork_server)
        test_process = self._test_process
        clock = Clock(placement.default_timeout, self._compile_limit)
        cache = self._environments.compile_cache(item)
        if not Attempt(test, test_process, clock, self._progress, cache).run(following):
            fork_server.diagnosis.forget()
            self._drop_test_process()
        return test_process.leaks

    def _why_uncollectable(self, item: pytest.Item) -> Explanation | None:
        placement = item.stash[PLACEMENT]
        if placement.branch in self._unbranchable:
            return self._unbranchable[placement.branch]
        known = self._uncollectable[placement.environment]
        return next((why for path, why in known.items() if item.path.is_relative_to(path)), None)

    def _fork_server_for(
        self, item: pytest.Item, placement: Placement
    ) -> ForkServerHandle | Explanation:
        """A fork server that dies while it collects a file is started again without that file."""
        known = self._uncollectable[placement.environment]
        while not (why := self._why_uncollectable(item)):
            fork_server = self._fork_server
            if (
                not fork_server
                or fork_server.environment != placement.environment
                or fork_server.status is not None
            ):
                fork_server = self._start_fork_server(
                    placement.environment, self._environments.variables(item)
                )
            if fork_server.ready and fork_server.branch == placement.branch:
                return fork_server
            # Importing vLLM or FlashInfer may compile, so the start gets the compile limit.
            why = fork_server.await_start(key_of(item), placement.branch, self._compile_limit)
            known.update(fork_server.uncollected)
            if why is None:
                if hazard := fork_server.ready and fork_server.ready["fork_hazard"]:
                    self._progress.say(f"{hazard}, so each new process must start afresh")
            elif fork_server.has_branched:
                text = f"Harness error while preparing for this test. {why.text}"
                self._unbranchable[placement.branch] = Explanation.of_harness_error(text)
                self._close_fork_server()
            elif fork_server.uncollected:
                # pytest gives up if an argument names a test of such a file.
                self._close_fork_server()
            elif fork_server.collecting is None or fork_server.collecting in known:
                raise SetupError(f"the fork server for isolated tests did not start. {why.text}")
            else:
                known[fork_server.collecting] = why
                self._close_fork_server()
        return why

    def _start_fork_server(
        self, environment: Hashable, variables: dict[str, str]
    ) -> ForkServerHandle:
        self._close_fork_server()
        role = {
            "basetemp": pytest_internals.base_temp(self._config),
            "left_out": list(self._uncollectable[environment]),
            "shared": self.shared,
        }
        self._fork_server = ForkServerHandle(
            self._config, environment, variables, self._crash_recorder, role
        )
        return self._fork_server

    def _drop_test_process(self) -> None:
        test_process, self._test_process = self._test_process, None
        if test_process:
            test_process.wire.close()
        self._occupation.close()

    def _close_fork_server(self) -> None:
        fork_server, self._fork_server = self._fork_server, None
        is_idle = False
        try:
            if fork_server and fork_server.ready and fork_server.status is None:
                is_idle = not self._test_process or self._test_process.interrupt(_INTERRUPT_SECONDS)
        finally:
            if fork_server:
                fork_server.close(is_idle)
            self._drop_test_process()

    def _tear_down_plain_fixtures(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        """Tears down fixtures that an earlier, unisolated test kept for this one to share."""
        if pytest_internals.has_live_fixtures(item.session):
            call = pytest.CallInfo.from_call(
                lambda: pytest_internals.tear_down_fixtures(item.session, nextitem), "teardown"
            )
            if call.excinfo:
                report = pytest.TestReport.from_item_and_call(item, call)
                item.ihook.pytest_runtest_logreport(report=report)
