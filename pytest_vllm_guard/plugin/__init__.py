"""Registers the plugin's markers and fixtures, and decides which hooks each process gets."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Generator
from types import ModuleType
from typing import Any

import pytest

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.hardware.gpus import CPU_PLATFORM, SIMULATED_CLASS_VARIABLE
from pytest_vllm_guard.hardware.profiles import GENERATIONS, PROFILES
from pytest_vllm_guard.isolation import fork_server, identity, reaper
from pytest_vllm_guard.isolation.contract import Placement
from pytest_vllm_guard.isolation.supervisor import PLACEMENT, Supervisor
from pytest_vllm_guard.plugin import engine_fixtures, fixtures, frozen_heap, rehearse_fixture
from pytest_vllm_guard.plugin.collection import SimulateOnImport, is_simulated_only_to_collect
from pytest_vllm_guard.plugin.deployment_selection import share_stream
from pytest_vllm_guard.plugin.engine_fixtures import SETUP
from pytest_vllm_guard.plugin.environments import GpuEnvironments, kernel_variables
from pytest_vllm_guard.plugin.fixtures import TARGET, exclusive_gpus
from pytest_vllm_guard.plugin.observer import Observer
from pytest_vllm_guard.plugin.options import MODES, add_options
from pytest_vllm_guard.plugin.outputs import Outputs
from pytest_vllm_guard.plugin.raised import RaisedErrors
from pytest_vllm_guard.plugin.recorder import Recorder
from pytest_vllm_guard.plugin.rehearse_fixture import rehearses
from pytest_vllm_guard.plugin.resume import SHELL, deselect_recorded
from pytest_vllm_guard.plugin.selection import Selection
from pytest_vllm_guard.plugin.verdicts import Judge
from pytest_vllm_guard.simulator.cuda import execution, log, runtime
from pytest_vllm_guard.simulator.environment import variables_outside
from pytest_vllm_guard.simulator.policy import policy

_FIXTURES = {
    fixtures: (*fixtures.GPU_FIXTURES, "guard_deployment", "seeded_randn", "workspace"),
    engine_fixtures: (
        "async_engine",
        "engine",
        "guard_running",
        "inject_fault",
        "search_scenarios",
        "server",
        "server_load",
        "start_server",
    ),
    rehearse_fixture: ("rehearse",),
}
_ROLE = pytest.StashKey[dict[str, Any]]()
_SELECTION = pytest.StashKey[Selection]()
_RUN = "guard_run"
_ENVIRONMENTS = pytest.StashKey[GpuEnvironments]()
_ON_IMPORT = pytest.StashKey[SimulateOnImport]()
_SUPERVISOR = pytest.StashKey[Supervisor]()
_MARKERS = {
    "guard(mode='fresh', default_timeout=None)": "run in a process that may crash or hang",
    "guard_cases(cases=...)": "give `case` each kernel case of a list, or of f(gpu, tier)",
    "guard_engine(setups=..., **settings)": "how the engine or server of this test is set up",
    "guard_rehearsal(tier='quick', deployment=None)": "in which runs this test rehearses",
    "known_bug(id)": "reproduces this known bug, which counts as fixed if the test passes",
    "multi_gpu(count=2)": "needs this many real GPUs",
    **{name: f"runs on an {profile.names[0]}" for name, profile in PROFILES.items()},
    **{name: f"runs on a GPU of the {name.title()} generation" for name in GENERATIONS},
}


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None]:
    early_config.stash[SHELL] = variables_outside()
    _heed_no_emulation(early_config, early_config.known_args_namespace)  # a conftest may launch
    if policy().foreign:
        frozen_heap.keep()
    if role := reaper.take_role():
        early_config.stash[_ROLE] = role
        fork_server.adjust_early_options(early_config.known_args_namespace)
        if SIMULATED_CLASS_VARIABLE in os.environ:  # a conftest may start CUDA
            runtime.allow_forks(True)
        return (yield)
    if policy().foreign:  # its tests report for themselves, and collection only probes
        log.start_afresh()
    options = early_config.known_args_namespace
    waiting = SimulateOnImport(getattr(options, "guard_gpu", "auto"), options.markexpr)
    early_config.stash[_ON_IMPORT] = waiting
    early_config.add_cleanup(waiting.stop)
    waiting.start()
    try:
        return (yield)
    except BaseException:  # a broken conftest ends the run before the recorder starts
        with contextlib.suppress(SetupError):
            outputs = Outputs.of(options, early_config.invocation_params.dir)
            outputs.clear(keeps_record=getattr(options, "guard_resume", False))
        raise


def _heed_no_emulation(config: pytest.Config, options: argparse.Namespace) -> None:
    if getattr(options, "guard_emulate", None) == 0 or execution.is_forbidden():
        until_the_end = contextlib.ExitStack()
        until_the_end.enter_context(execution.forbidden())
        config.add_cleanup(until_the_end.close)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    if role := config.stash.get(_ROLE, None):
        fork_server.adjust_options(config, role)
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    _heed_no_emulation(config, config.option)  # a conftest may have loaded us, or set the option
    for name, meaning in _MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    config.pluginmanager.register(_unclaimed_fixtures(config))
    role = config.stash.get(_ROLE, None)
    config.stash[_SELECTION] = Selection(config, role["shared"] if role else None)
    config.stash[_ENVIRONMENTS] = GpuEnvironments(getattr(config, "workerinput", {}).get(_RUN))
    if role:
        config.pluginmanager.register(fork_server.ForkServer(role, config.stash[_ENVIRONMENTS]))
    elif not hasattr(config, "workerinput"):
        try:
            share_stream(config)
            config.pluginmanager.register(Recorder(config))
        except SetupError as error:
            raise pytest.UsageError(str(error)) from None


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput[_RUN] = node.config.stash[_ENVIRONMENTS].run


def _unclaimed_fixtures(config: pytest.Config) -> ModuleType:
    """Installing us must not take over an `engine` or a `workspace` that another plugin gives."""
    plugins = [each for each in config.pluginmanager.get_plugins() if isinstance(each, ModuleType)]
    taken = {
        name
        for plugin in plugins
        for name, value in vars(plugin).items()
        if callable(value) and not plugin.__name__.endswith("conftest")
    }
    holder = ModuleType(f"{__name__}.fixtures")
    for module, names in _FIXTURES.items():
        vars(holder).update({name: getattr(module, name) for name in names if name not in taken})
    return holder


@pytest.hookimpl(wrapper=True)
def pytest_collection(session: pytest.Session) -> Generator[None, object, object]:
    config = session.config
    runs_no_test = config.getoption("collectonly") or config.pluginmanager.has_plugin("dsession")
    if config.getoption("guard") and not (
        runs_no_test or _ROLE in config.stash or _debugger(config)
    ):
        _supervisor(config).start_early()
    return (yield)


def _supervisor(config: pytest.Config) -> Supervisor:
    if _SUPERVISOR not in config.stash:
        config.stash[_SUPERVISOR] = Supervisor(config, config.stash[_ENVIRONMENTS])
        config.pluginmanager.register(config.stash[_SUPERVISOR])
    return config.stash[_SUPERVISOR]


def _debugger(config: pytest.Config) -> str | None:
    options = {"usepdb": "--pdb", "trace": "--trace"}
    return next((flag for name, flag in options.items() if config.getoption(name, False)), None)


@pytest.hookimpl(wrapper=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> Generator[None]:
    yield
    metafunc.config.stash[_SELECTION].parametrize(metafunc)


def pytest_itemcollected(item: pytest.Item) -> None:
    identity.remember(item)
    item.config.stash[_SELECTION].assign(item)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(
    session: pytest.Session, config: pytest.Config, items: list[pytest.Item]
) -> Generator[None]:
    if waiting := config.stash.get(_ON_IMPORT, None):
        waiting.stop()
    rehearse_fixture.deselect_idle(config, items)
    yield
    try:
        _prepare(config, items)
    except SetupError as error:
        if not hasattr(config, "workerinput"):
            raise pytest.UsageError(str(error)) from None
        # xdist would show a worker's usage error as a crash.
        items.clear()
        report = pytest.CollectReport("vllm-guard", "failed", str(error), [])
        session.ihook.pytest_collectreport(report=report)


def _prepare(config: pytest.Config, items: list[pytest.Item]) -> None:
    selection = config.stash[_SELECTION]
    selection.verify(items)
    if config.getoption("guard_resume") and _ROLE not in config.stash:
        deselect_recorded(config, items)
    if config.getoption("guard_json"):
        config.pluginmanager.register(RaisedErrors())
    gpu_tests = [item for item in items if TARGET in item.stash]
    if gpu_tests:
        config.pluginmanager.register(Observer(config))
        _put_alike_together(items)
    if _ROLE in config.stash or config.getoption("collectonly"):
        return
    placements = {item: placement for item in items if (placement := _placement(item))}
    machine = selection.machine
    if gpu_tests and machine:
        config.pluginmanager.register(Judge(config))
        if to_run := [item for item in gpu_tests if item in placements]:
            config.stash[_ENVIRONMENTS].prepare_run(to_run, machine, selection.places)
    if not placements:
        return
    if flag := _debugger(config):
        _run_without_isolation(config, gpu_tests, flag)
        return
    for item, placement in placements.items():
        item.stash[PLACEMENT] = placement
    _supervisor(config).shared = selection.for_fork_servers()


def _put_alike_together(items: list[pytest.Item]) -> None:
    """Groups tests, since each GPU needs its own fork server and each set-up its own engine."""

    def kind(item: pytest.Item) -> tuple[Any, ...]:
        return item.stash.get(TARGET, None), item.stash.get(SETUP, None), rehearses(item)

    kinds = dict.fromkeys(kind(item) for item in items if TARGET in item.stash)
    if len(kinds) > 1:
        order = {each: index for index, each in enumerate(kinds)}
        items.sort(
            key=lambda item: (rehearses(item), SETUP in item.stash, order.get(kind(item), -1))
        )


def _placement(item: pytest.Item) -> Placement | None:
    config = item.config
    mark = item.get_closest_marker("guard")
    target = item.stash.get(TARGET, None)
    if not (mark or target or config.getoption("guard")):
        return Placement(reuse=True) if is_simulated_only_to_collect() else None
    if target and item.get_closest_marker("skip"):
        return None  # it runs no code, and must not depend on a GPU that works
    options = mark.kwargs if mark else {}
    mode = config.getoption("guard_mode") or options.get(
        "mode", "reuse" if policy().foreign else "fresh"
    )
    if mode not in MODES:
        raise SetupError(f"{item.nodeid}: guard's mode is {mode!r}; use 'fresh' or 'reuse'")
    default_timeout = _default_timeout(item, options.get("default_timeout"))
    setup = item.stash.get(SETUP, None)
    # A fork of a started engine costs less than trusting one that has been used.
    is_forked = setup and target and setup.is_forked_on(target)
    environment = target and (
        target,
        exclusive_gpus(item),
        setup and (setup.ranks if setup.driver == "stepped" else 1),  # it has so many GPUs
        bool(kernel_variables(item)),
        rehearses(item),
    )
    return Placement(mode == "reuse" and not is_forked, environment, default_timeout, setup)


def _default_timeout(item: pytest.Item, seconds: Any) -> float | None:
    if not isinstance(seconds or 0, int | float):
        raise SetupError(f"{item.nodeid}: guard's default_timeout must be a number of seconds")
    mark = item.get_closest_marker("timeout")
    marked = (*mark.args, mark.kwargs.get("timeout"))[0] if mark else None
    if not seconds or 0 in (marked, item.config.getoption("timeout", None)):
        return None
    if rehearses(item):  # it may be long, and its own supervisor notices a hang
        return None
    return float(seconds) + engine_fixtures.extra_seconds(item)


def _run_without_isolation(config: pytest.Config, gpu_tests: list[pytest.Item], flag: str) -> None:
    if any(item.stash[TARGET].simulated for item in gpu_tests):
        raise SetupError(f"{flag} turns isolation off, which a simulated GPU needs; drop {flag}")
    warning = pytest.PytestWarning(f"{flag} turns vllm-guard's isolation off")
    config.issue_config_time_warning(warning, stacklevel=2)


def pytest_report_collectionfinish(config: pytest.Config, items: list[pytest.Item]) -> list[str]:
    targets = dict.fromkeys(item.stash[TARGET] for item in items if TARGET in item.stash)
    machine, places = config.stash[_SELECTION].machine, config.stash[_SELECTION].places
    notes = [machine.describe_lost()] if machine and machine.lost else []
    if places and places.lack and CPU_PLATFORM in targets:
        notes.append(f"no simulated GPU can compute an engine: {places.lack}")
    return [f"vllm-guard: {line}" for line in (*targets, *notes)]
