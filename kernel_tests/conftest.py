from pytest_vllm_guard.plugin.suite_hooks import pytest_ignore_collect

__all__ = ["pytest_ignore_collect"]
