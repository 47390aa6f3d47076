# Here these names are ours, whatever another plugin means by them.
from pytest_vllm_guard.plugin.engine_fixtures import engine, server
from pytest_vllm_guard.plugin.suite_hooks import pytest_ignore_collect

__all__ = ["engine", "pytest_ignore_collect", "server"]
