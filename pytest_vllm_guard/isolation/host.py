"""The second pytest, which collects once and then makes an executor whenever it is asked."""

from __future__ import annotations

import io
import json
import os
import signal
import sys
from typing import Any, NoReturn

import pytest

from pytest_vllm_guard.isolation import executor
from pytest_vllm_guard.isolation.contract import Environments
from pytest_vllm_guard.isolation.processes import adopt_orphans, ask_a_fork, end_descendants
from pytest_vllm_guard.isolation.wire import Wire, wait_for

ROLE_VARIABLE = "VLLM_GUARD_ROLE"
PYTEST_COMMAND = (sys.executable, "-c", "import sys, pytest; sys.exit(pytest.main())")


def take_role() -> dict[str, Any] | None:
    """What the supervisor told this process, kept from any pytest that a test may start."""
    text = os.environ.pop(ROLE_VARIABLE, None)
    if text is None:
        return None
    role: dict[str, Any] = json.loads(text)
    sys.path[:] = role["path"]
    return role


def keep_to_one_process(config: pytest.Config, role: dict[str, Any]) -> None:
    """Drops the options that belong to the supervisor alone."""
    vars(config.option).update(
        numprocesses=0,
        dist="no",
        distload=False,
        tx=[],
        xmlpath=None,
        cacheclear=False,
        maxfail=0,
        basetemp=role["basetemp"],
    )


class Host:
    def __init__(self, role: dict[str, Any], environments: Environments) -> None:
        self._role = role
        self._environments = environments
        self._starting_environment = dict(os.environ)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        # The supervisor prints. Plugins expect a reporter, so it stays and writes nowhere.
        if reporter := session.config.pluginmanager.get_plugin("terminalreporter"):
            reporter._tw._file = _Discard()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            print(report.longreprtext, file=sys.stderr, flush=True)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> NoReturn:
        if "executor" in self._role:
            executor.serve(session, self._environments, self._role["executor"])
        wire = Wire.inherited(self._role["wire"])
        adopt_orphans()
        if factory := getattr(session.config, "_tmp_path_factory", None):
            factory.getbasetemp()  # it empties the folder, which no executor may do again
        for item in session.items:
            if item.nodeid == self._role["first_test"]:
                self._environments.prepare_host(item)
        hazard = ask_a_fork(self._environments.fork_hazard)
        wire.send("ready", fork_hazard=hazard)
        while wire.receive():
            self._run_executor(session, wire, spawn=hazard is not None)
        os._exit(0)

    def _run_executor(self, session: pytest.Session, wire: Wire, spawn: bool) -> None:
        descriptors = wire.take_descriptors()
        _take_output(session.config)
        if (pid := os.fork()) == 0:
            wire.close()
            if spawn:
                self._become_new_pytest(session.config, descriptors)
            executor.serve(session, self._environments, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        wire.send("started", pid=pid)
        status = _wait(pid, wire)
        end_descendants()
        wire.send("ended", status=status, output=_take_output(session.config))

    def _become_new_pytest(self, config: pytest.Config, descriptors: list[int]) -> NoReturn:
        for descriptor in descriptors:
            os.set_inheritable(descriptor, True)
        basetemp = f"{self._role['basetemp']}/{os.getpid()}"
        role = json.dumps({**self._role, "executor": descriptors, "basetemp": basetemp})
        os.chdir(config.invocation_params.dir)
        os.execve(
            sys.executable,
            [*PYTEST_COMMAND, *config.invocation_params.args],
            {**self._starting_environment, ROLE_VARIABLE: role},
        )


def _wait(pid: int, supervisor: Wire) -> int:
    """The executor's status. It is killed if the supervisor goes away."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    previous = signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(writer)
    try:
        while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
            wait_for([reader, supervisor.fileno()], None)
            supervisor.receive(timeout=0)
            if supervisor.closed:
                os.kill(pid, signal.SIGKILL)
                return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            if wait_for([reader], 0):
                os.read(reader, 1024)
        return os.waitstatus_to_exitcode(ended[1])
    finally:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, previous)
        os.close(reader)
        os.close(writer)


def _take_output(config: pytest.Config) -> tuple[str, str]:
    """A forked executor captures into the host's files, so its last output outlives it."""
    capture = config.pluginmanager.get_plugin("capturemanager")
    if capture is None:
        return "", ""
    output = capture.read_global_capture()
    return output.out, output.err


class _Discard(io.StringIO):
    def write(self, text: str) -> int:
        return len(text)
