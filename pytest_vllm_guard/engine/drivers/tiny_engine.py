"""Starts an engine once for each set-up, and checks that our harness works on it."""

from __future__ import annotations

import contextlib
import traceback

from pytest_vllm_guard.core.errors import HarnessError
from pytest_vllm_guard.core.findings import message_of
from pytest_vllm_guard.core.variables import changed_variables
from pytest_vllm_guard.datatypes.engines import EngineSetup
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.engine.drivers import front_end
from pytest_vllm_guard.engine.drivers.engines import Driver, FreeDriver, SteppedDriver
from pytest_vllm_guard.engine.drivers.settings import engine_variables
from pytest_vllm_guard.engine.workloads.scenario import Scenario
from pytest_vllm_guard.hardware.gpus import GpuTarget

_started: dict[EngineSetup, Driver | Exception] = {}


def import_for_cpu_platform() -> None:
    front_end.import_what_starts_need()
    from pytest_vllm_guard.simulator.cpu_platform import worker  # noqa: F401


def driver_for(setup: EngineSetup, target: GpuTarget) -> Driver:
    __tracebackhide__ = True
    if setup not in _started:
        try:
            with changed_variables(engine_variables(setup)):
                _started[setup] = _start(setup, target)
        except NotChecked as reason:
            _started[setup] = reason
        except Exception as error:
            cause = message_of(error)[:300].partition(" What happened")[0]
            _started[setup] = HarnessError(
                f"the smoke check failed on the {target.name}, so nothing is known of this vLLM: "
                f"{cause}\n\n{traceback.format_exc()}"
            )
    found = _started[setup]
    if isinstance(found, Exception):
        raise found
    return found


def stop_free_engines() -> None:
    for setup, driver in list(_started.items()):
        if isinstance(driver, FreeDriver):
            driver.llm.shutdown()
            del _started[setup]


def _start(setup: EngineSetup, target: GpuTarget) -> Driver:
    config = front_end.configure(setup, target)
    with front_end.heeding_refusals():
        driver: Driver = SteppedDriver(config) if setup.driver == "stepped" else FreeDriver(config)
    try:
        _smoke_check(Scenario(setup, driver))
    except BaseException:
        with contextlib.suppress(Exception):
            driver.llm.shutdown()
        raise
    finally:
        driver.end()
    return driver


def _smoke_check(smoke: Scenario) -> None:
    try:
        smoke.add("smoke", 3, max_tokens=3)
        smoke.finish()
    except CheckFailed as failure:
        # A leak, or wrong tokens under speculation, is vLLM's fault, and each test will report it.
        # Engines with no drafter already check the platform's arithmetic.
        if failure.check != "leak" and not (failure.check == "tokens" and smoke.setup.speculation):
            raise
