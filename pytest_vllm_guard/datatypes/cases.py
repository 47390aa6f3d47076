"""The case of the attention family."""

from pytest_vllm_guard.kernels.attention.case import AttentionCase

__all__ = ["AttentionCase"]
