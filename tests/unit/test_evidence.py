"""The evidence of a result follows from where it ran and what became of its outputs."""

from types import SimpleNamespace

import pytest

from pytest_vllm_guard.datatypes.engines import EngineSetup
from pytest_vllm_guard.hardware.gpus import CPU_PLATFORM, GpuTarget
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.plugin import engine_fixtures, verdicts
from pytest_vllm_guard.plugin.fixtures import TARGET
from pytest_vllm_guard.plugin.observer import Observation

REAL = GpuTarget("h100", "NVIDIA H100", (9, 0), 81559, simulated=False)
SIMULATED = PROFILES["h100"].simulated()


@pytest.mark.parametrize(
    ("target", "fixture", "own_model", "is_emulated", "expected"),
    [
        (REAL, "gpu", None, False, "hardware"),
        (SIMULATED, "gpu", None, False, "host-only"),
        (SIMULATED, "gpu", None, True, "emulated"),
        (REAL, "engine", None, False, "hardware"),
        (REAL, "server", None, False, "served"),
        (REAL, "server", "a model", False, "served"),
        (REAL, "start_server", None, False, "served"),
        (CPU_PLATFORM, "engine", None, False, "cpu-engine"),
        (CPU_PLATFORM, "server", None, False, "cpu-engine"),
        (CPU_PLATFORM, "server", "a model", False, "host-only"),
        (CPU_PLATFORM, "start_server", None, False, "host-only"),
    ],
)
def test_each_place_and_fixture(monkeypatch, target, fixture, own_model, is_emulated, expected):
    item = SimpleNamespace(stash={TARGET: target})
    item.config = SimpleNamespace(getoption={"guard_serve": own_model}.get)
    if fixture != "gpu":
        driver = engine_fixtures.DRIVER_OF_FIXTURE[fixture] or "stepped"
        item.stash[engine_fixtures.SETUP] = EngineSetup(driver=driver)
    monkeypatch.setattr(engine_fixtures, "uses_fixture_of", lambda _, name, __: name == fixture)
    monkeypatch.setattr(verdicts, "rehearses", lambda _: False)
    assert verdicts._evidence(item, Observation(is_emulated=is_emulated)).name == expected
