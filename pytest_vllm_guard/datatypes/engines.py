"""The set-up that `guard_engine(setups=...)` takes."""

from pytest_vllm_guard.engine.setups import EngineSetup

__all__ = ["EngineSetup"]
