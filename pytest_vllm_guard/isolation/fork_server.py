"""The fork server: a second pytest that collects once, then forks test processes on request."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Generator
from pathlib import Path
from typing import Any, NoReturn

import psutil
import pytest

from pytest_vllm_guard.core.findings import Leak
from pytest_vllm_guard.isolation import (
    crash_recorder,
    fork_safety,
    identity,
    output,
    processes,
    pytest_internals,
    reaper,
)
from pytest_vllm_guard.isolation.contract import Environments
from pytest_vllm_guard.isolation.isolated_process import IsolatedProcess
from pytest_vllm_guard.isolation.stacks import one_line
from pytest_vllm_guard.isolation.wire import Wire

# Helpers such as multiprocessing's resource tracker leave just after their parent.
_LEAK_SECONDS = 0.5


def adjust_early_options(options: Any) -> None:
    """Adjusts the options that plugins read before pytest is configured."""
    if getattr(options, "capture", None) == "sys":
        options.capture = "fd"  # what is captured in memory would be lost in a crash
    options.cov_append = True  # the supervisor has erased the old coverage


def adjust_options(config: pytest.Config, role: dict[str, Any]) -> None:
    """Drops the options that are the supervisor's alone: xdist workers and report files."""
    adjust_early_options(config.option)
    vars(config.option).update(
        numprocesses=0,
        dist="no",
        distload=False,
        tx=[],
        xmlpath=None,
        htmlpath=None,
        report_log=None,
        log_file_mode="a",
        cacheclear=False,
        basetemp=None,
    )
    if role["workerinput"]:
        vars(config).update(workerinput=role["workerinput"], workeroutput={})


class ForkServer:
    def __init__(self, role: dict[str, Any], environments: Environments) -> None:
        self._role = role
        self._environments = environments
        # A pytest that was started afresh as one test process has no fork server's wire.
        self._wire = None if "test_process" in role else Wire.inherited(role["wire"])
        self._threads: list[threading.Thread] = []
        self._variables = dict(os.environ)

    def _tell(self, kind: str, **fields: Any) -> None:
        if self._wire:
            self._wire.send(kind, **fields)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> Generator[None]:
        config = session.config
        crash_recorder.watch_this_process(self._role["preloaded"], self._role["records"])
        pytest_internals.share_base_temp(config, self._role["basetemp"])
        config.args[:] = [
            argument
            for argument in config.args
            if not self._is_left_out(config.invocation_params.dir / argument.partition("::")[0])
        ]
        yield
        self._threads = threading.enumerate()

    def _is_left_out(self, path: Path) -> bool:
        """Says whether an earlier fork server died while it collected this path."""
        return any(Path(os.path.normpath(path)).is_relative_to(p) for p in self._role["left_out"])

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> pytest.CollectReport | None:
        if isinstance(collector, pytest.Session):
            return None
        if self._is_left_out(collector.path):
            return pytest.CollectReport(collector.nodeid, "passed", None, [])
        self._tell("collecting", path=collector.path)
        return None

    def pytest_exception_interact(self, node: Any, report: Any) -> None:
        if isinstance(report, pytest.CollectReport):
            self._tell("uncollected", path=node.path, text=output.clip(report.longreprtext))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> NoReturn:
        tests = identity.tests_by_key(session)
        session.testsfailed, session.shouldfail = 0, False
        output.stop_buffering()
        test_process = IsolatedProcess(session, tests, self._environments, self._role)
        if self._wire is None:
            test_process.serve(self._role["test_process"])
        self._tell("collecting", path=None)
        if order := self._wire.receive():
            # This comes before our own imports, which are known to be safe.
            hazard = fork_safety.thread_hazard(self._threads)
            if first := tests.get(order["test"]):
                self._environments.prepare_fork_server(first)
            while order and order["branch"]:
                self._branch(session.config, tests.get(order["test"]), test_process, hazard)
                order = self._wire.receive()
            if order:
                self._serve(session.config, self._wire, test_process, hazard)
        pytest_internals.unconfigure(session.config)
        atexit._run_exitfuncs()
        os._exit(0)

    def _branch(
        self,
        config: pytest.Config,
        first: pytest.Item | None,
        test_process: IsolatedProcess,
        hazard: str | None,
    ) -> None:
        """Forks a branch, which takes our place on the wire until it is told to leave."""
        assert self._wire
        fork_safety.prepare()
        if (pid := fork_safety.fork()) == 0:
            status = 1
            try:
                processes.on_parents_death(signal.SIGKILL)
                crash_recorder.watch_this_process(self._role["preloaded"], self._role["records"])
                self._wire.adopt()
                self._wire.send("born", pid=os.getpid())
                if first and not hazard:
                    self._environments.prepare_branch(first)
                self._serve(config, self._wire, test_process, hazard)
                processes.end_descendants()
                status = 0
            except BaseException:
                traceback.print_exc(file=sys.__stderr__)
            finally:
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        self._wire.send("fork_server_ended" if status else "branch_ended", status=status)

    def _serve(
        self, config: pytest.Config, wire: Wire, test_process: IsolatedProcess, hazard: str | None
    ) -> None:
        fork_safety.prepare()
        processes.adopt_orphans()
        hazard = hazard or processes.ask_a_fork(self._environments.fork_hazard)
        # Processes that a conftest started serve every test, so they are not leaks.
        spared = [process.pid for process in processes.descendants(os.getpid())]
        wire.send("ready", fork_hazard=hazard)

        def fork() -> tuple[int, socket.socket]:
            supervisors_end, process_end = socket.socketpair()
            if (pid := fork_safety.fork()) == 0:
                wire.close()
                supervisors_end.close()
                if hazard:
                    self._become_new_pytest(config, process_end.detach())
                test_process.serve(process_end.detach())
            process_end.close()
            return pid, supervisors_end

        waiting = None
        while (order := wire.receive()) and order["kind"] == "start":
            pid, connection = waiting if waiting and processes.is_child(waiting[0]) else fork()
            earlier = set(psutil.pids())
            with connection:
                wire.send("forked", [connection.fileno()], pid=pid)
            # Forking is half the cost of a short test, so the next test process is made meanwhile.
            waiting = None if hazard else fork()
            idle = [*spared, waiting[0]] if waiting else spared
            wire.send("idle", pids=idle)
            wire.send("ended", **_see_out(pid, idle, earlier))

    def _become_new_pytest(self, config: pytest.Config, connection: int) -> NoReturn:
        for descriptor in (connection, *self._role["output"], *self._role["terminal"]):
            os.set_inheritable(descriptor, True)
        role = json.dumps({**self._role, "wire": None, "test_process": connection})
        os.chdir(config.invocation_params.dir)
        variables = {**self._variables, reaper.ROLE_VARIABLE: role}
        os.execve(sys.executable, reaper.command("run_pytest"), variables)


def _see_out(test_process: int, spared: list[int], earlier: set[int]) -> dict[str, Any]:
    """Waits for a test process, and ends the processes that it leaves behind.

    `earlier` holds the pids that existed before it ran.
    """
    while (ended := os.wait())[0] != test_process:  # reap orphans too, or they would seem alive
        pass
    status, leaks = os.waitstatus_to_exitcode(ended[1]), []
    if set(psutil.pids()) - earlier - set(spared):  # far cheaper than reading the tree
        leaked = processes.await_descendants(_LEAK_SECONDS, spared) if status == 0 else []
        leaks = [_describe_leak(process) for process in leaked]
        processes.end_descendants(spared)
    return {"status": status, "leaks": leaks}


def _describe_leak(process: psutil.Process) -> Leak:
    test = None
    with contextlib.suppress(psutil.Error):
        test = process.environ().get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0] or None
    return {"pid": process.pid, "command": one_line(processes.command_of(process)), "test": test}
