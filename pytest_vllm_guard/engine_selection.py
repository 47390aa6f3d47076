"""Gives each engine test its set-ups."""

from __future__ import annotations

import dataclasses

import pytest

from pytest_vllm_guard import engine_fixtures
from pytest_vllm_guard.datatypes.engines import EngineSetup
from pytest_vllm_guard.datatypes.errors import SetupError
from pytest_vllm_guard.datatypes.gpus import GpuTarget
from pytest_vllm_guard.fixtures import uses_fixture_of


def engine_fixture_of(node: pytest.Item) -> str | None:
    names = engine_fixtures.DRIVER_OF_FIXTURE
    return next(
        (name for name in names if uses_fixture_of(engine_fixtures.__name__, name, node)), None
    )


def setups_for(node: pytest.Item, target: GpuTarget) -> list[EngineSetup]:
    mark = node.get_closest_marker("guard_engine")
    settings = dict(mark.kwargs) if mark else {}
    driver = engine_fixtures.DRIVER_OF_FIXTURE[engine_fixture_of(node) or "engine"]
    try:
        if mark and mark.args:
            raise SetupError("name each setting, as in guard_engine(token_budget=16)")
        source = settings.pop("setups", [EngineSetup()])
        EngineSetup.of(settings)
        listed = source(target, node.config.getoption("guard_tier")) if callable(source) else source
        setups = []
        for setup in listed:
            if not isinstance(setup, EngineSetup):
                raise SetupError(f"setups has {setup!r}; give it EngineSetup objects")
            setups.append(
                dataclasses.replace(setup, **{**settings, **({"driver": driver} if driver else {})})
            )
            setups[-1].check()
            if setups[-1].driver == "server" and driver is None:
                raise SetupError("for a server, use the `server` fixture")
    except SetupError as error:
        raise SetupError(f"{node.nodeid}: guard_engine: {error}") from None
    return list(dict.fromkeys(setups))
