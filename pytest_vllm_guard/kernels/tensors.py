"""Draws a case's inputs on the CPU, where a reference can use them and no kernel changes them."""

from __future__ import annotations

from typing import Any

import torch

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.kernels.gpu import Gpu
from pytest_vllm_guard.kernels.seeds import seed_for


def torch_type(name: str, gpu: Gpu) -> torch.dtype:
    if name == "bf16" and not gpu.target.has_bf16:
        raise NotChecked("this GPU has no bf16")
    return {"bf16": torch.bfloat16, "fp16": torch.float16}[name]


def generator_for(name: str) -> torch.Generator:
    return torch.Generator().manual_seed(seed_for(name))


def draw(name: str, *shape: int, dtype: torch.dtype, scale: float = 1) -> torch.Tensor:
    """Returns the same normally distributed values whenever it is given the same name."""
    return (torch.randn(shape, generator=generator_for(name)) * scale).to(dtype)


def drawn_on(
    gpu: Gpu, name: str, *shape: int, dtype: torch.dtype, scale: float = 1
) -> torch.Tensor:
    """Returns what `draw` does on the GPU, or only room for that if no kernel will read it."""
    if gpu.runs_kernels:
        return draw(name, *shape, dtype=dtype, scale=scale).to(gpu.device)
    return torch.empty(shape, dtype=dtype, device=gpu.device)


class PrintingLayouts(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Within this, a tensor on the GPU prints its layout in place of its values."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__repr__ and (tensor := args[0]).is_cuda:
            return f"tensor(shape={tuple(tensor.shape)}, strides={tensor.stride()}, {tensor.dtype})"
        return function(*args, **kwargs or {})
