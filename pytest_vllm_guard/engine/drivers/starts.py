"""Starts an engine once for each set-up, and checks that our harness works on it."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import importlib.util
import os
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

from vllm import AsyncEngineArgs
from vllm.config import SpeculativeConfig

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.errors import HarnessError
from pytest_vllm_guard.core.findings import message_of
from pytest_vllm_guard.core.variables import changed_variables
from pytest_vllm_guard.datatypes.engines import EngineSetup
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.engine.drivers import descriptions, front_end
from pytest_vllm_guard.engine.drivers.engines import Driver, FreeDriver, SteppedDriver
from pytest_vllm_guard.engine.drivers.settings import (
    engine_arguments,
    engine_variables,
    with_its_own,
)
from pytest_vllm_guard.engine.judgements import Deployment
from pytest_vllm_guard.engine.oracles.known_model import TINY, KnownModel
from pytest_vllm_guard.engine.oracles.reference_model import Context
from pytest_vllm_guard.engine.oracles.tiny_models import WINDOW
from pytest_vllm_guard.engine.workloads.scenario import Scenario
from pytest_vllm_guard.hardware.gpus import CPU_PLATFORM, GpuTarget
from pytest_vllm_guard.hardware.shared_memory import largest_segment
from pytest_vllm_guard.simulator.cuda import log
from pytest_vllm_guard.simulator.ranks.switch import Switch

_RUNNERS = {"v1": "vllm.v1.worker.gpu_model_runner", "v2": "vllm.v1.worker.gpu.model_runner"}
_NEEDED_BY_EVERY_START = (
    *_RUNNERS.values(),
    "vllm.model_executor.models.llama",
    "vllm.model_executor.model_loader",
    "vllm.v1.core.sched.async_scheduler",
    "vllm.v1.executor.uniproc_executor",
)


class Engine(NamedTuple):
    driver: Driver
    model: KnownModel
    arguments: dict[str, Any]
    fault: CheckFailed | None
    """Its first request met this, which leaves the engine unfit to show it again."""


_started: dict[EngineSetup, Engine | Exception] = {}
_switches: list[Switch] = []


def import_early(target: GpuTarget) -> None:
    """This only saves time, so a module that a release lacks is passed over."""
    for module in filter(importlib.util.find_spec, _NEEDED_BY_EVERY_START):
        importlib.import_module(module)
    if target == CPU_PLATFORM:
        from pytest_vllm_guard.simulator.cpu_platform import worker  # noqa: F401


def engine_for(setup: EngineSetup, target: GpuTarget, deployment: Deployment | None) -> Engine:
    __tracebackhide__ = True
    if setup not in _started:
        try:
            with changed_variables(engine_variables(setup)):
                _started[setup] = _start(setup, target, deployment)
        except NotChecked as reason:
            _started[setup] = reason
        except Exception as error:
            cause = message_of(error)[:300].partition(" What happened")[0]
            _started[setup] = HarnessError(
                f"the smoke check failed on the {target}, so nothing is known of this vLLM: "
                f"{cause}\n\n{traceback.format_exc()}"
            )
    found = _started[setup]
    if isinstance(found, Exception):
        raise found
    return found


def stop_free_engines() -> None:
    for setup, engine in list(_started.items()):
        if isinstance(engine, Engine) and (setup.ranks > 1 or setup.driver != "stepped"):
            engine.driver.llm.shutdown()
            del _started[setup]


def check_features(setup: EngineSetup, target: GpuTarget) -> str | None:
    """Raises NotChecked as a start does. Returns why a lone worker can have no process."""
    with changed_variables(engine_variables(setup)):
        return _lack_of_shared_memory(
            _configure(setup, with_its_own(engine_arguments(setup, target), setup))
        )


def _configure(setup: EngineSetup, arguments: dict[str, Any]) -> Any:
    """Returns vLLM's configuration, or raises NotChecked if this release lacks a needed feature.

    Call it, and use the engine, under the set-up's `engine_variables`.
    """
    if front_end.StreamingInput is None:
        raise NotChecked("this vLLM has no streaming input; the engine suite needs 0.17.1")
    if setup.runner and not importlib.util.find_spec(_RUNNERS[setup.runner]):
        raise NotChecked(f"this vLLM has no {setup.runner.upper()} model runner")
    _require_arguments(setup)
    with _heeding_refusals():
        config = AsyncEngineArgs(**copy.deepcopy(arguments)).create_engine_config()
    if bool(config.scheduler_config.async_scheduling) != (setup.scheduling == "async"):
        raise NotChecked(f"this vLLM has no {setup.scheduling} scheduling with {setup.speculation}")
    if config.model_config.max_model_len != setup.max_model_len:
        raise NotChecked(f"vLLM lowers max_model_len to {config.model_config.max_model_len}")
    if setup.ranks > 1 and (lack := _lack_of_shared_memory(config)):
        raise NotChecked(lack)
    return config


def _require_arguments(setup: EngineSetup) -> None:
    for name in setup.arguments:
        outer, _, inner = name.partition(".")
        owner = SpeculativeConfig if outer == "speculative_config" else AsyncEngineArgs
        known = {each.name for each in dataclasses.fields(owner)}
        if (inner if owner is SpeculativeConfig else outer) not in known:
            raise NotChecked(f"this vLLM has no argument {name}")


def _lack_of_shared_memory(config: Any) -> str | None:
    segment = largest_segment(config)
    return segment.shortage() if segment and segment.is_enforced else None


@contextlib.contextmanager
def _heeding_refusals() -> Iterator[None]:
    """Only for our own set-ups. Where vLLM refuses a user's deployment, that is its verdict."""
    try:
        yield
    except (NotImplementedError, ValueError) as error:
        if refusal := seams.pattern("engine.refused_setup").search(str(error)):
            raise NotChecked(f"vLLM says: {refusal[0].strip()}") from error
        raise


def _start(setup: EngineSetup, target: GpuTarget, deployment: Deployment | None) -> Engine:
    if setup.is_miniature:
        from pytest_vllm_guard.engine.drivers.miniatures import Miniature

        miniature = Miniature(descriptions.of(setup, deployment), setup, target)
        config = _configure(setup, arguments := with_its_own(miniature.arguments, setup))
        model = miniature.known(config)
    else:
        config = _configure(
            setup, arguments := with_its_own(engine_arguments(setup, target), setup)
        )
        context = functools.partial(Context, WINDOW if setup.windowed else None)
        model = dataclasses.replace(TINY, new_context=context)
    if (mode := config.model_config.logprobs_mode).endswith("logits"):
        raise NotChecked(f"the reference has no logprobs_mode {mode}")
    model = dataclasses.replace(model, reports_processed=mode.startswith("processed"))
    if is_simulated := target.place == "simulated-gpu":
        log.start_afresh()
        if setup.ranks > 1:
            _prepare_ranks()
    with _heeding_refusals():
        is_stepped = setup.driver == "stepped"
        driver: Driver = SteppedDriver(config, is_simulated) if is_stepped else FreeDriver(config)
    try:
        fault = _smoke_check(Scenario(setup, driver, model, target))
    except BaseException:
        with contextlib.suppress(Exception):
            driver.llm.shutdown()
        raise
    finally:
        driver.end()
    return Engine(driver, model, arguments, fault)


def _prepare_ranks() -> None:
    """The switch lasts as long as this process. A spawned worker would import vLLM again."""
    _switches.append(Switch(0))
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    seams.replace("server.spawning_workers", lambda: None)


def _smoke_check(smoke: Scenario) -> CheckFailed | None:
    """The tiny model with no drafter checks our harness. Other set-ups' faults are vLLM's."""
    setup = smoke.setup
    try:
        smoke.add("smoke", setup.drafts + 2, max_tokens=3)  # it must not look like a step of drafts
        smoke.finish()
    except CheckFailed as failure:
        is_wrong = failure.check in ("tokens", "logprobs")
        if failure.check == "leak" or (
            is_wrong and (setup.speculation or setup.is_miniature or setup.arguments)
        ):
            return None  # each test will meet it again
        if not (setup.is_miniature or setup.arguments):
            raise
        return failure
    return None
