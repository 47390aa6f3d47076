from pytest_vllm_guard.plugin.suite_hooks import (
    pytest_collection_modifyitems,
    pytest_ignore_collect,
)

__all__ = ["pytest_collection_modifyitems", "pytest_ignore_collect"]
