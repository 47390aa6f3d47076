"""Gives each engine test its set-ups."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import pytest

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.datatypes.engines import EngineSetup
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.plugin import engine_fixtures
from pytest_vllm_guard.plugin.fixtures import uses_fixture_of


def engine_fixture_of(node: pytest.Item) -> str | None:
    names = engine_fixtures.DRIVER_OF_FIXTURE
    return next(
        (name for name in names if uses_fixture_of(engine_fixtures.__name__, name, node)), None
    )


def setups_for(
    node: pytest.Item, draw: Callable[[Any], list[tuple[str | None, Any]]]
) -> list[tuple[str, EngineSetup | NotChecked]]:
    """Returns each set-up with its id. `draw` expands the marker's `setups` into a list."""
    mark = node.get_closest_marker("guard_engine")
    settings = dict(mark.kwargs) if mark else {}
    driver = engine_fixtures.DRIVER_OF_FIXTURE[engine_fixture_of(node) or "engine"]
    setups: list[tuple[str, EngineSetup | NotChecked]] = []
    try:
        if mark and mark.args:
            raise SetupError("name each setting, as in guard_engine(token_budget=16)")
        source = settings.pop("setups", [EngineSetup()])
        EngineSetup.of(settings)
        for name, drawn in draw(source):
            if name and isinstance(drawn, NotChecked):
                setups.append((name, drawn))
                continue
            if not isinstance(drawn, EngineSetup):
                raise SetupError(f"setups has {drawn!r}; give it EngineSetup objects")
            setup = dataclasses.replace(
                drawn, **{**settings, **({"driver": driver} if driver else {})}
            )
            setup.check()
            if setup.driver == "server" and driver is None:
                raise SetupError("for a server, use the `server` fixture")
            setups.append((name or setup.id, setup))
    except SetupError as error:
        raise SetupError(f"{node.nodeid}: guard_engine: {error}") from None
    return list(dict.fromkeys(setups))
