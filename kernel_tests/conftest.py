"""Here this name is ours, whatever another plugin means by it."""

from pytest_vllm_guard.fixtures import gpu

__all__ = ["gpu"]
