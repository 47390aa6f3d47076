"""Prepares isolation's processes for the GPU that their tests use."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import os
import sys
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pytest

from pytest_vllm_guard import kernels, seams
from pytest_vllm_guard.core import installed
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.findings import message_of, origin_of
from pytest_vllm_guard.datatypes.engines import PROCESS_VARIABLES
from pytest_vllm_guard.hardware import kernel_repository, memory
from pytest_vllm_guard.hardware.driver import compatibility_variables
from pytest_vllm_guard.hardware.gpus import CPU_PLATFORM, GpuTarget
from pytest_vllm_guard.hardware.machine import Machine
from pytest_vllm_guard.hardware.toolkit import find_toolkit
from pytest_vllm_guard.hardware.variables import (
    common_variables,
    real_variables,
    real_workspace,
    toolkit_for,
)
from pytest_vllm_guard.hardware.worker_gpus import GpuShare
from pytest_vllm_guard.isolation.processes import ask_a_fork
from pytest_vllm_guard.kernels.registry import family_of
from pytest_vllm_guard.plugin import early_builds, gpu_process
from pytest_vllm_guard.plugin.collection import is_simulated_only_to_collect
from pytest_vllm_guard.plugin.engine_fixtures import SETUP
from pytest_vllm_guard.plugin.engine_places import EnginePlaces, source_of
from pytest_vllm_guard.plugin.fixtures import CASE, DEPLOYMENT, TARGET, exclusive_gpus
from pytest_vllm_guard.plugin.rehearse_fixture import rehearses
from pytest_vllm_guard.simulator import cpu_platform
from pytest_vllm_guard.simulator.build.executor import build_executor
from pytest_vllm_guard.simulator.cuda import execution, log
from pytest_vllm_guard.simulator.environment import (
    count_variables,
    simulated_variables,
    variables_outside,
)
from pytest_vllm_guard.simulator.policy import MINIATURE, SERVER
from pytest_vllm_guard.simulator.sources import SOURCE_VARIABLE


class GpuEnvironments:
    """Implements isolation's `Environments`."""

    def __init__(self, run: str | None) -> None:
        self._variables: dict[tuple[GpuTarget, int], dict[str, str]] = {}
        self._machine = Machine()
        self._share: GpuShare | None = None
        self.run = run or uuid.uuid4().hex
        """All workers of one run have the same name for it."""

    def prepare_run(
        self, items: Sequence[pytest.Item], machine: Machine, places: EnginePlaces | None
    ) -> None:
        """Finds and builds what GPU tests need, so that anything missing stops the run early."""
        self._machine = machine
        if any(map(_uses_real_gpu, items)) and hasattr(items[0].config, "workerinput"):
            self._share = GpuShare(machine.uuids)
        cases = [item.stash[CASE] for item in items if CASE in item.stash]
        required = ["torch"]
        required += [name for case in cases if (f := family_of(case)) for name in f.requires]
        required += ["vllm" for item in items if SETUP in item.stash or rehearses(item)]
        for module in dict.fromkeys(required):
            installed.require_installed(module)
        compiles = "flashinfer" in required and not installed.is_installed("flashinfer_jit_cache")
        for place in dict.fromkeys(map(_place_of, filter(_is_on_target, items))):
            target, ranks = place
            if target == CPU_PLATFORM:
                variables = {**common_variables(), **cpu_platform.variables()}
            elif target.simulated and ranks and places:
                variables = simulated_variables(target, SERVER if ranks > 1 else MINIATURE)
                variables |= {SOURCE_VARIABLE: places.csrc, **count_variables(ranks)}
            elif target.simulated:
                source = source_of(items[0].config)
                if any(map(_needs_source, items)):
                    source = EnginePlaces.find(items[0].config, target).csrc or source
                variables = simulated_variables(target) | {SOURCE_VARIABLE: source}
                if cases and not execution.is_forbidden():
                    build_executor()
            else:
                toolkit = find_toolkit(target.capability) if compiles else toolkit_for(target)
                variables = real_variables(target, toolkit) | _driver_variables(items)
            self._variables[place] = variables

    def variables(self, item: pytest.Item | None) -> dict[str, str]:
        is_plain = item is None or TARGET not in item.stash
        stays = is_plain and not is_simulated_only_to_collect()
        inherited = os.environ if stays else variables_outside()
        return {**inherited, **(self._added_variables(item) if item else {})}

    def _added_variables(self, item: pytest.Item) -> dict[str, str]:
        variables = self._variables[_place_of(item)] if _is_on_target(item) else {}
        variables = {**kernel_variables(item), **variables}
        if TARGET in item.stash:
            variables[kernel_repository.RUN_VARIABLE] = self.run
        if SETUP in item.stash:
            variables = {**variables, **PROCESS_VARIABLES}
        if _uses_real_gpu(item):
            is_shared_out = self._share and len(self._machine.uuids) > 1
            return variables | self._machine.selecting(self._gpus_of(item) if is_shared_out else ())
        return variables

    def _gpus_of(self, item: pytest.Item) -> Sequence[str]:
        count = exclusive_gpus(item) or 1
        return self._share.gpus(count) if self._share else self._machine.uuids[:count]

    @contextlib.contextmanager
    def occupy(self, item: pytest.Item, say: Callable[[str], None]) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            if _uses_real_gpu(item):
                gpus, exclusive = self._gpus_of(item), bool(exclusive_gpus(item))
                if self._share:
                    waiting = functools.partial(say, f"{item.name} waits for another test's GPU")
                    held.enter_context(self._share.use(len(gpus), exclusive, waiting))
                if exclusive or not (self._share and self._share.has_company()):
                    held.enter_context(memory.giving_back(gpus, say))
            yield

    def is_awaited(self, item: pytest.Item) -> bool:
        return self._share is not None and _uses_real_gpu(item) and self._share.is_awaited()

    def compile_cache(self, item: pytest.Item) -> Path | None:
        variables = self._variables.get(_place_of(item)) if TARGET in item.stash else None
        if variables is None or item.stash[TARGET] == CPU_PLATFORM:
            return None
        return Path(variables.get("FLASHINFER_WORKSPACE_BASE") or real_workspace())

    def prepare_fork_server(self, item: pytest.Item) -> None:
        target = item.stash.get(TARGET, None)
        if target is None or rehearses(item):
            return
        seams.table()  # or each test would parse it
        _import_early("msgspec")  # for the attachments of each report
        if SETUP in item.stash:
            if target.simulated:
                with _as_a_head_start():
                    from pytest_vllm_guard.engine.drivers.starts import import_early

                    import_early(target)
            return
        _drop_log_capture_if_unused(item)
        cases = (each.stash[CASE] for each in item.session.items if CASE in each.stash)
        adapters = {family.adapter(case) for case in cases if (family := family_of(case))}
        for module in [f"{kernels.__name__}.checks", *sorted(each.module for each in adapters)]:
            # Some FlashInfer releases start CUDA on import, and a real driver cannot then fork.
            if not target.simulated and ask_a_fork(functools.partial(_import_hazard, module)):
                break
            _import_early(module)
        if target.simulated:
            _warm_up()
        if target.simulated and not hasattr(item.config, "workerinput"):
            early_builds.start(item)

    def prepare_branch(self, item: pytest.Item) -> None:
        setup, target = item.stash[SETUP], item.stash[TARGET]
        if setup.is_forked_on(target):
            with _as_a_head_start():
                from pytest_vllm_guard.engine.drivers.starts import engine_for

                engine_for(setup, target, item.stash.get(DEPLOYMENT, None))

    def fork_hazard(self) -> str | None:
        return gpu_process.fork_hazard()

    def prepare_process(self, item: pytest.Item) -> None:
        target = item.stash.get(TARGET, None)
        if SETUP in item.stash:  # an engine starts CUDA itself, or must be able to fork
            if target and target.place == "simulated-gpu":
                log.start_afresh()
        elif target and not rehearses(item):
            try:
                gpu_process.start(target)
            except SetupError:
                raise
            except Exception as error:  # no test has begun, so this says nothing of vLLM
                why = f"{message_of(error)} (at {origin_of(error)})"
                raise SetupError(f"the {target} could not be made ready: {why}") from error


def kernel_variables(item: pytest.Item) -> dict[str, str]:
    """Returns a swept deployment's variables, which may choose a layout or a workspace's size."""
    is_its_model = SETUP in item.stash and item.stash[SETUP].model == "deployment"
    is_swept = DEPLOYMENT in item.stash and (CASE in item.stash or is_its_model)
    return item.stash[DEPLOYMENT].variables if is_swept else {}


def _needs_source(item: pytest.Item) -> bool:
    """Only a deployment's sweep is worth the download."""
    family = family_of(item.stash.get(CASE, None)) if DEPLOYMENT in item.stash else None
    return family is not None and family.needs_source(item.stash[CASE])


def _place_of(item: pytest.Item) -> tuple[GpuTarget, int]:
    """An engine needs another policy of the simulated GPU than a kernel does, and one a rank."""
    return item.stash[TARGET], item.stash[SETUP].ranks if SETUP in item.stash else 0


def _driver_variables(items: Sequence[pytest.Item]) -> dict[str, str]:
    """The shell or the deployment may ask for forward compatibility, which all tests then need."""
    deployed = next(
        (item.stash[DEPLOYMENT].variables for item in items if DEPLOYMENT in item.stash), {}
    )
    return compatibility_variables({**os.environ, **deployed})


def _is_on_target(item: pytest.Item) -> bool:
    """A rehearsal's simulated GPU is in the engine's process, and not in the test's."""
    return TARGET in item.stash and not (rehearses(item) and item.stash[TARGET].simulated)


def _uses_real_gpu(item: pytest.Item) -> bool:
    return TARGET in item.stash and not item.stash[TARGET].simulated


def _drop_log_capture_if_unused(item: pytest.Item) -> None:
    """Drops pytest's log capture, which takes a sixth of a case's time among torch's loggers.

    Their text is captured anyway.
    """
    config = item.config
    ours = [
        each for each in item.session.items if each.stash.get(TARGET, None) == item.stash[TARGET]
    ]
    only_sweeps = all(
        CASE in each.stash and "caplog" not in vars(each)["fixturenames"] for each in ours
    )
    settings = ("log_cli", "log_cli_level", "log_file", "log_level")
    plugin = config.pluginmanager.get_plugin("logging-plugin")
    if (
        plugin
        and only_sweeps
        and not any(config.getoption(s, None) or config.getini(s) for s in settings)
    ):
        config.pluginmanager.unregister(plugin)


@contextlib.contextmanager
def _as_a_head_start() -> Iterator[None]:
    """Ignores errors in early work. A test that needs the work will meet them again."""
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _import_early(module: str) -> None:
    with _as_a_head_start():
        importlib.import_module(module)


def _warm_up() -> None:
    """Each failure, a known bug's too, is followed by a new process, which would repeat this."""
    if server := sys.modules.get(f"{kernels.__name__}.vllm_server"):
        with _as_a_head_start():
            from pytest_vllm_guard.simulator.contracts import every_contract

            every_contract()
            server.warm_up()
    inspect.getmodule(compile("", "nowhere", "exec"))  # it lists all files, for pytest's tracebacks


def _import_hazard(module: str) -> str | None:
    _import_early(module)
    return ask_a_fork(gpu_process.fork_hazard)
