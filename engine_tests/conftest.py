"""Here these names are ours, whatever another plugin means by them."""

from pytest_vllm_guard.engine_fixtures import engine, server

__all__ = ["engine", "server"]
