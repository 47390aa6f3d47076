"""The test process, which runs the tests that the supervisor names."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import time
import traceback
import warnings
from typing import Any, NoReturn

import pytest

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.isolation import crash_recorder, output, pytest_internals
from pytest_vllm_guard.isolation.contract import Environments
from pytest_vllm_guard.isolation.processes import on_parents_death
from pytest_vllm_guard.isolation.report_channel import Forwarder
from pytest_vllm_guard.isolation.wire import WIRE_LOST_STATUS, Message, Wire

_COVERAGE_SECONDS = 1.0


class IsolatedProcess:
    """The fork server builds this once, so that each fork has less to do."""

    def __init__(
        self,
        session: pytest.Session,
        tests: dict[str, pytest.Item],
        environments: Environments,
        role: dict[str, Any],
    ) -> None:
        self._session = session
        self._tests = tests
        self._environments = environments
        self._role = role
        self._forwarder = Forwarder(session)
        self._prepared = False
        self._coverage_saved = 0.0

    def serve(self, connection: int) -> NoReturn:
        """Runs the tests that the supervisor names, until one fails or is the last."""
        status, wire = 1, Wire.inherited(connection)
        try:
            os.setsid()
            on_parents_death(signal.SIGKILL)
            atexit._clear()  # those handlers are the fork server's
            role = self._role
            if not role["preloaded"]:
                crash_recorder.watch_this_process(False, role["records"])
            redirection = output.Redirection(self._session.config, role["output"], role["terminal"])
            self._forwarder.connect(wire, redirection)
            self._coverage_saved = time.monotonic()
            with crash_recorder.recording_an_exit():
                while (order := wire.receive()) and self._obey(wire, order):
                    pass
                if self._prepared:  # a spare fork that ran no test has nothing to clean up
                    self._clean_up()
            status = 0
        except BaseException:
            if not wire.is_ours():
                os._exit(WIRE_LOST_STATUS)
            os.write(self._role["output"][1], traceback.format_exc().encode(errors="replace"))
        finally:
            # Never return: ending the session here would write its reports a second time.
            os._exit(status)

    def _obey(self, wire: Wire, order: Message) -> bool:
        """Runs one test, and returns whether this process may run another."""
        session, item = self._session, self._tests.get(order["test"])
        if item is None:
            wire.send("missing")
            return False
        try:
            if not self._prepared:
                self._environments.prepare_process(item)
                self._prepared = True
            session.testsfailed = order["failures"]  # for --maxfail
            self._forwarder.start_test(order)
            item.ihook.pytest_runtest_protocol(item=item, nextitem=self._tests.get(order["next"]))
        except SetupError as error:
            wire.send("unusable", reason=str(error))
        except pytest.exit.Exception as error:
            wire.send("exit", reason=error.msg, status=error.returncode)
        except KeyboardInterrupt:
            wire.send("interrupt")
        else:
            output.flush()
            # A CUDA fault poisons its process, so only a clean result lets it stay.
            stops = session.shouldstop or session.shouldfail
            stays = order["next"] is not None and self._forwarder.is_clean and not stops
            if stays and time.monotonic() - self._coverage_saved > _COVERAGE_SECONDS:
                self._save_coverage()
            wire.send("done", stays=stays, stop=session.shouldstop, fail=session.shouldfail)
            if stays and (following := self._tests.get(order["next"])):
                _ = following.location  # pytest caches this, so compute it while we wait
            return stays
        return False

    def _clean_up(self) -> None:
        """Does what pytest and Python would do at exit."""
        if capture := self._session.config.pluginmanager.get_plugin("capturemanager"):
            capture.resume_global_capture()
        pytest_internals.tear_down_fixtures(self._session, None)
        if multiprocessing := sys.modules.get("multiprocessing.process"):
            for child in multiprocessing.active_children():
                if child.daemon:
                    child.terminate()
            multiprocessing._children.clear()  # a leak is reported, not waited for
        self._save_coverage()
        atexit._run_exitfuncs()
        output.flush()

    def _save_coverage(self) -> None:
        with contextlib.suppress(AttributeError, KeyError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # coverage warns that this process imported little
            sys.modules["coverage"].Coverage.current().save()
        self._coverage_saved = time.monotonic()
