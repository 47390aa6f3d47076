"""The process that runs tests, and forwards what pytest says about them."""

from __future__ import annotations

import faulthandler
import os
import resource
import signal
import sys
import traceback
import warnings
from typing import Any, NoReturn

import pytest

from pytest_vllm_guard.datatypes.errors import SetupError
from pytest_vllm_guard.isolation.contract import Environments
from pytest_vllm_guard.isolation.processes import die_with_parent
from pytest_vllm_guard.isolation.wire import Message, Wire

# A real-time signal, since programs under test use SIGUSR1 and SIGUSR2.
DUMP_STACKS = signal.SIGRTMIN + 7


def serve(session: pytest.Session, environments: Environments, descriptors: list[int]) -> NoReturn:
    """Runs the tests that the supervisor names, until it hangs up."""
    status = 1
    try:
        connection, dump, *terminal = descriptors
        os.setsid()
        die_with_parent()
        # A core file of a process with torch in it takes seconds and most of a gigabyte.
        resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
        faulthandler.enable(dump)
        faulthandler.register(DUMP_STACKS, dump)
        for standard, descriptor in enumerate(terminal, start=1):
            os.dup2(descriptor, standard)
        _Executor(session, environments, Wire.inherited(connection)).serve()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        # Never return: ending the session here would write its reports and caches a second time.
        os._exit(status)


class _Executor:
    def __init__(self, session: pytest.Session, environments: Environments, wire: Wire) -> None:
        self._session = session
        self._environments = environments
        self._wire = wire
        self._prepared = False
        session.config.pluginmanager.register(self)

    def serve(self) -> None:
        items = {item.nodeid: item for item in self._session.items}
        while order := self._wire.receive():
            try:
                self._run(items, order)
            except SetupError as error:
                self._wire.send("unusable", reason=str(error))
            except pytest.exit.Exception as error:
                self._wire.send("exit", reason=error.msg, status=error.returncode)
            except KeyboardInterrupt:
                self._wire.send("interrupt")
            else:
                self._wire.send("done")
        # An executor that is retired after a failure still holds the next test's fixtures.
        self._session._setupstate.teardown_exact(None)

    def _run(self, items: dict[str, pytest.Item], order: Message) -> None:
        item = items.get(order["test"])
        if item is None:
            raise SetupError(
                f"{order['test']} was not collected a second time; "
                "isolation needs test ids that are the same in every process"
            )
        if not self._prepared:
            self._environments.prepare_executor(item)
            self._prepared = True
        try:
            item.ihook.pytest_runtest_protocol(item=item, nextitem=items.get(order["next"]))
        finally:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        config = self._session.config
        data = config.hook.pytest_report_to_serializable(config=config, report=report)
        self._wire.send("report", report=data)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        self._wire.send(
            "warning",
            text=str(warning_message.message),
            category=warning_message.category.__name__,
            filename=warning_message.filename,
            line=warning_message.lineno,
        )

    @pytest.hookimpl(tryfirst=True)
    def pytest_timeout_set_timer(self, settings: Any) -> bool:
        self._wire.send("limit", seconds=settings.timeout, call_only=settings.func_only)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_timeout_cancel_timer(self) -> bool:
        return True
