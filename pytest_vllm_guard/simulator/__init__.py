"""Provides a simulated GPU, and a CPU platform for vLLM's engine.

`activate` is the one way onto the GPU. Nothing outside this package hooks torch, Triton or CUDA.
"""

from pytest_vllm_guard.simulator.activation import activate

__all__ = ["activate"]
