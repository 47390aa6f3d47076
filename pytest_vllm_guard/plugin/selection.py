"""Gives each GPU test its GPUs and its cases."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
from collections.abc import Mapping, Sequence, Set
from typing import Any

import pytest

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.suites import SUITES, suites_root
from pytest_vllm_guard.datatypes.engines import EngineSetup
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.judgements import Deployment
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.hardware.machine import Machine, inspect_machine
from pytest_vllm_guard.hardware.profiles import GENERATIONS, HARDWARE_MARKERS, PROFILES
from pytest_vllm_guard.hardware.targets import Targets, choose_targets
from pytest_vllm_guard.isolation import pytest_internals
from pytest_vllm_guard.kernels.protocol import KernelCase
from pytest_vllm_guard.known_bugs import catalogue
from pytest_vllm_guard.plugin import fixtures, rehearse_fixture
from pytest_vllm_guard.plugin.deployment_selection import Deployments
from pytest_vllm_guard.plugin.engine_fixtures import ASKED, SETUP
from pytest_vllm_guard.plugin.engine_places import EnginePlaces
from pytest_vllm_guard.plugin.engine_selection import engine_fixture_of, setups_for
from pytest_vllm_guard.plugin.fixtures import (
    CASE,
    DEPLOYMENT,
    TARGET,
    exclusive_gpus,
    uses_fixture_of,
)
from pytest_vllm_guard.simulator.policy import policy

_TARGET_PARAMETER = "guard_target"
_SETUP_PARAMETER = "guard_setup"
_GPU_MARKERS = HARDWARE_MARKERS | {"guard_cases", "multi_gpu"}


class Selection:
    def __init__(self, config: pytest.Config, shared: dict[str, Any] | None) -> None:
        """`shared` is what the supervisor found, since a fork server may see a simulated GPU."""
        self._config = config
        self.machine = Machine.from_json(shared["machine"]) if shared else None
        """This is None until a GPU test has been collected."""
        self.deployments = Deployments(config, shared["deployments"] if shared else {})
        self.places = EnginePlaces(**shared["places"]) if shared and shared["places"] else None
        """This is None until an engine's test has been collected for a simulated GPU."""
        self._problem: SetupError | None = None
        self._misuse: SetupError | None = None
        self._named = names_in(config.getoption("markexpr"))
        self._applied: set[str] = set()
        self._has_gpu_tests = False

    def for_fork_servers(self) -> dict[str, Any] | None:
        if self.machine is None:
            return None
        return {
            "machine": dataclasses.asdict(self.machine),
            "deployments": self.deployments.for_fork_servers(),
            "places": self.places and dataclasses.asdict(self.places),
        }

    @functools.cached_property
    def _targets(self) -> Targets:
        self.machine = self.machine or inspect_machine()
        asked = gpus_asked_for(self._config.getoption("markexpr"))
        try:
            return choose_targets(self._config.getoption("guard_gpu"), asked, self.machine)
        except SetupError as error:
            # Raised from a collection hook, it would print a traceback for every file.
            self._problem = error
            return Targets(asked, None)

    def parametrize(self, metafunc: pytest.Metafunc) -> None:
        node = metafunc.definition
        if not _wants_gpu(node):
            return
        sweep, names = node.get_closest_marker("guard_cases"), [_TARGET_PARAMETER]
        if engine_fixture_of(node):
            names = [_SETUP_PARAMETER]
        elif sweep and "cases" not in sweep.kwargs:
            self._misuse = SetupError(f"{node.nodeid}: write the marker as guard_cases(cases=...)")
            return
        elif sweep:
            names.append("case")
        metafunc.fixturenames.append(names[0])
        values = functools.cache(functools.partial(self._values, node))
        pytest_internals.parametrize_in_front(
            metafunc, names, lambda own: values(frozenset(_hardware_marks(node, own)))
        )

    def _values(self, node: pytest.Item, marked: Set[str]) -> list[Any]:
        if engine_fixture_of(node):
            return [_param(name, setup) for name, setup in self._setups(node)]
        sweep = node.get_closest_marker("guard_cases")
        if sweep is None:
            return [_param(each.gpu_class, each) for each in self._targets.for_test(marked)]
        # Unlike a user's test, a shipped bug does not bring in a GPU that was not asked for.
        follows_marks = self._targets.asked or not _is_shipped_bug(node)
        return [
            _param(f"{target.gpu_class}-{name or case.id}", target, case)
            for target in self._targets.for_test(marked if follows_marks else set())
            for name, case in self._draw(sweep.kwargs["cases"], target)
        ]

    def _draw(
        self, source: Any, target: GpuTarget, deployed_on: GpuTarget | None = None
    ) -> list[tuple[str | None, Any]]:
        """Lists a marker's cases or set-ups, each with its name if it was given one."""
        if callable(source):
            option, named = self._config.getoption, inspect.signature(source).parameters
            options = {
                name: option(f"guard_{name}")
                for name in ("seed", "examples", "shards")
                if name in named
            }
            if "deployment" in named:
                options["deployment"] = self._deployment(deployed_on or target)
            source = source(target, option("guard_tier"), **options)
        return list(
            source.items() if isinstance(source, Mapping) else ((None, each) for each in source)
        )

    def _deployment(self, target: GpuTarget) -> Deployment:
        try:
            if not self._problem:
                return self.deployments.on(target)
        except SetupError as error:
            self._misuse = error
        return Deployment("")

    def _gpu_for(self, node: pytest.Item) -> GpuTarget:
        return self._targets.for_test(_hardware_marks(node))[0]

    def _engine_target(self, gpu: GpuTarget, setup: EngineSetup) -> GpuTarget:
        if not gpu.simulated:
            return gpu
        try:
            self.places = self.places or EnginePlaces.find(self._config, gpu)
        except SetupError as error:
            self._misuse, self.places = error, EnginePlaces(lack=str(error))
        return self.places.target(gpu, setup)

    def _setups(self, node: pytest.Item) -> list[tuple[str, EngineSetup | NotChecked]]:
        gpu = self._gpu_for(node)
        target = self._engine_target(gpu, EngineSetup())
        try:
            return setups_for(node, lambda source: self._draw(source, target, gpu))
        except SetupError as error:
            self._misuse = error
            return [("", EngineSetup())]

    def _assign_engine(self, item: pytest.Item) -> GpuTarget:
        setup = _parameter(item, _SETUP_PARAMETER)
        if not isinstance(setup, EngineSetup):
            drawn = (each for _, each in self._setups(item) if isinstance(each, EngineSetup))
            setup = next(drawn, EngineSetup())
        item.stash[SETUP] = setup
        gpu = item.stash[ASKED] = self._gpu_for(item)
        if gpu.simulated:  # an engine stands for whichever GPU class the run asked for
            for name in self._targets.asked:
                item.add_marker(name)
        elif setup.ranks > 1:
            item.add_marker(pytest.mark.multi_gpu(setup.ranks))
        return self._engine_target(gpu, setup)

    def _assign_rehearsal(self, item: pytest.Item, target: GpuTarget) -> None:
        if engine_fixture_of(item) or _uses_gpu_fixture(item):
            self._misuse = SetupError(
                f"{item.nodeid}: a rehearsal has the GPU to itself; "
                "use the other GPU and engine fixtures in another test"
            )
        try:
            if not rehearse_fixture.prepare(item):
                return
        except SetupError as error:
            self._misuse = error
            return
        item.stash[DEPLOYMENT] = deployment = self._deployment(target)
        if not target.simulated and (count := deployment.settings.get("gpus", 1)) > 1:
            item.add_marker(pytest.mark.multi_gpu(count))

    def assign(self, item: pytest.Item) -> None:
        """Gives the test its GPU. It runs before -m is applied, so -m sees that GPU's markers."""
        self._applied.update(mark.name for mark in item.iter_markers())
        if not (_wants_gpu(item) or policy().foreign):
            return
        self._has_gpu_tests = True
        marked = _hardware_marks(item)
        # A unittest case cannot be parametrized, so it gets one GPU.
        target = _parameter(item, _TARGET_PARAMETER)
        if not isinstance(target, GpuTarget):
            target = self._gpu_for(item)
        deployed_on = target
        if engine_fixture_of(item):
            target = self._assign_engine(item)
        bug = item.get_closest_marker("known_bug")
        if bug and not (bug.args and bug.args[0] in catalogue()):
            self._misuse = SetupError(
                f"{item.nodeid}: {bug.args} names no known bug; use one of {', '.join(catalogue())}"
            )
        if type(count := exclusive_gpus(item)) is not int or count < 0:
            self._misuse = SetupError(f"{item.nodeid}: multi_gpu's count must be a whole number")
            return
        item.stash[TARGET] = target
        if rehearse_fixture.rehearses(item):
            self._assign_rehearsal(item, target)
        elif _wants_deployment(item) and self._config.getoption("guard_deployment"):
            item.stash[DEPLOYMENT] = self._deployment(deployed_on)
        if isinstance(case := _parameter(item, "case"), KernelCase):
            item.stash[CASE] = case
        if reason := _unmet_need(item, target, marked):
            item.add_marker(pytest.mark.skip(reason=reason))
        elif target == deployed_on:
            for name in target.markers & HARDWARE_MARKERS:
                item.add_marker(name)

    def verify(self, selected: Sequence[pytest.Item]) -> None:
        if not self._has_gpu_tests:
            return
        if self._misuse:
            raise self._misuse
        if not self._config.getoption("guard_deployment"):
            for item in (e for e in selected if TARGET in e.stash and _wants_deployment(e)):
                raise SetupError(
                    f"{item.nodeid} needs --guard-deployment; give it your `vllm serve ...`"
                )
        registered = {re.split(r"[:(]", line)[0].strip() for line in self._config.getini("markers")}
        for name in self._named.keys() - registered - self._applied:
            raise SetupError(
                f"-m names {name!r}, which is no GPU class or marker; the classes are "
                f"{', '.join(PROFILES)}, and the generations {', '.join(GENERATIONS)}"
            )
        if self._problem and any(TARGET in item.stash for item in selected):
            raise self._problem


def gpus_asked_for(expression: str) -> set[str]:
    """Returns the GPU classes and generations that a -m expression wants."""
    return {name for name, wanted in names_in(expression).items() if wanted} & HARDWARE_MARKERS


def names_in(expression: str) -> dict[str, bool]:
    """Maps each marker in a -m expression to whether it is wanted rather than ruled out."""
    names: dict[str, bool] = {}
    groups = [False]  # whether each open bracket is negated
    negated = False
    without_arguments = re.sub(r"(?<=\w)\([^()]*=[^()]*\)", "", expression)
    for token in re.findall(r"[()]|[^\s()]+", without_arguments):
        if token == "not":
            negated = not negated
            continue
        if token == "(":
            groups.append(groups[-1] != negated)
        elif token == ")":
            groups = groups[:-1] or [False]
        elif token not in ("and", "or"):
            names[token] = names.get(token, False) or groups[-1] == negated
        negated = False
    return names


def _param(name: str, *values: object) -> Any:
    last = values[-1]
    marks = [pytest.mark.skip(reason=str(last))] if isinstance(last, NotChecked) else []
    return pytest.param(*values, id=name, marks=marks)


def _wants_deployment(item: pytest.Item) -> bool:
    if SETUP in item.stash and item.stash[SETUP].model == "deployment":
        return True
    if item.config.getoption("guard_deployment"):
        marks = (
            mark for name in ("guard_cases", "guard_engine") for mark in item.iter_markers(name)
        )
        sources = (value for mark in marks for value in mark.kwargs.values() if callable(value))
        if any("deployment" in inspect.signature(each).parameters for each in sources):
            return True
    return uses_fixture_of(fixtures.__name__, "guard_deployment", item)


def _parameter(item: pytest.Item, name: str) -> object:
    callspec = getattr(item, "callspec", None)
    return callspec.params.get(name) if callspec else None


def _hardware_marks(node: pytest.Item, of_parameters: Sequence[pytest.Mark] = ()) -> set[str]:
    return {mark.name for mark in (*node.iter_markers(), *of_parameters)} & HARDWARE_MARKERS


def _is_shipped_bug(node: pytest.Item) -> bool:
    """A user's own file may lie in a suite's folder too."""
    return node.path.resolve() == suites_root().resolve() / SUITES["kernel"] / "test_known_bugs.py"


def _wants_gpu(node: pytest.Item) -> bool:
    if any(mark.name in _GPU_MARKERS for mark in node.iter_markers()):
        return True
    return (
        bool(engine_fixture_of(node)) or _uses_gpu_fixture(node) or rehearse_fixture.rehearses(node)
    )


def _uses_gpu_fixture(node: pytest.Item) -> bool:
    return any(uses_fixture_of(fixtures.__name__, name, node) for name in fixtures.GPU_FIXTURES)


def _unmet_need(item: pytest.Item, target: GpuTarget, marked: set[str]) -> str | None:
    if marked and SETUP in item.stash and target.simulated and not marked & target.markers:
        return f"needs a real {' or '.join(sorted(marked))}"
    if marked and not marked & target.markers:
        return f"needs {' or '.join(sorted(marked))}, not an {target.name}"
    if needed := exclusive_gpus(item):
        if target.simulated:
            return f"needs {needed} real GPUs"
        if target.count < needed:
            return f"needs {needed} GPUs; this machine has {target.count}"
    return None
