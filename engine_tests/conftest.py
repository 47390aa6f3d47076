# Importing these fixtures here overrides any that another plugin has under the same names.
from pytest_vllm_guard.plugin.engine_fixtures import engine, server
from pytest_vllm_guard.plugin.rehearse_fixture import rehearse
from pytest_vllm_guard.plugin.suite_hooks import (
    pytest_collection_modifyitems,
    pytest_ignore_collect,
)

__all__ = ["engine", "pytest_collection_modifyitems", "pytest_ignore_collect", "rehearse", "server"]
