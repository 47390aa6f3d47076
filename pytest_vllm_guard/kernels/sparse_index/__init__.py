"""Checks how sparse MLA turns each query's chosen positions into rows of the cache."""

from pytest_vllm_guard.kernels.protocol import Adapter, KernelFamily
from pytest_vllm_guard.kernels.sparse_index.case import SparseIndexCase

_VLLM = Adapter(f"{__name__}.vllm_calls", "vllm")

FAMILY = KernelFamily("sparse_index", SparseIndexCase, adapter=lambda _case: _VLLM)
