"""Runs vLLM's GPU worker without its device steps. vLLM's CPU worker refuses speculation."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any
from unittest import mock

import torch
import xgrammar
from triton.runtime.interpreter import InterpretedFunction
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.attention.backends import triton_attn
from vllm.v1.worker import gpu_worker, utils

from pytest_vllm_guard.simulator.cpu_platform import attention, streams
from pytest_vllm_guard.simulator.triton import interpreter

_DEFAULT_KV_BYTES = 32 << 20
_LOOPS_OVER_THE_VOCABULARY = ("_topk_log_softmax_kernel", "_ranks_kernel")

streams.install()
interpreter.prepare_for_cpu_tensors()
triton_attn.unified_attention = attention.attend
triton_attn.triton_reshape_and_cache_flash = attention.write_cache
_apply_bitmask = xgrammar.apply_token_bitmask_inplace


def _apply_bitmask_to_rows(*tensors: torch.Tensor, indices: Any = None, **options: Any) -> None:
    """xgrammar's GPU kernel takes the rows as a tensor, but its CPU kernel needs a list."""
    rows = indices.tolist() if isinstance(indices, torch.Tensor) else indices
    _apply_bitmask(*tensors, indices=rows, **options)


xgrammar.apply_token_bitmask_inplace = _apply_bitmask_to_rows
_interpret = InterpretedFunction.run


def _interpret_in_wide_blocks(kernel: Any, *arguments: Any, **options: Any) -> Any:
    """The interpreter's time goes by blocks, and a real model's vocabulary has many."""
    if kernel.fn.__name__ in _LOOPS_OVER_THE_VOCABULARY:
        size = dict(zip(kernel.arg_names, arguments, strict=False)).get("vocab_size", 0)
        options["BLOCK_SIZE"] = max(options["BLOCK_SIZE"], 1 << size.bit_length())
    return _interpret(kernel, *arguments, **options)


InterpretedFunction.run = _interpret_in_wide_blocks


class CpuWorker(gpu_worker.Worker):  # type: ignore[misc]
    def init_device(self) -> None:
        self.device = torch.device("cpu")
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        _share_host_memory()
        if hasattr(self, "_init_workspace_and_model_runner"):
            self._init_workspace_and_model_runner()
            return
        gpu_worker.init_workspace_manager(self.device, 1)
        name = (
            "gpu.model_runner" if getattr(self, "use_v2_model_runner", True) else "gpu_model_runner"
        )
        runner = importlib.import_module(f"vllm.v1.worker.{name}").GPUModelRunner
        self.model_runner = runner(self.vllm_config, self.device)

    def _maybe_get_memory_pool_context(self, tag: str) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def determine_available_memory(self) -> int:
        return self.cache_config.kv_cache_memory_bytes or _DEFAULT_KV_BYTES

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        # Some releases let a draft model's layers share numbers with the target's only on
        # platforms that they know.
        known = mock.Mock(wraps=getattr(utils, "current_platform", None), is_cpu=lambda: True)
        with mock.patch.object(utils, "current_platform", known, create=True):
            super().initialize_from_config(kv_cache_config)

    def compile_or_warm_up_model(self) -> Any:
        times = getattr(gpu_worker, "CompilationTimes", None)
        return times(0.0, 0.0) if times else 0.0


def _share_host_memory() -> None:
    """The V2 runner's first releases insist on pinned memory that the device can address."""
    buffers: Any = importlib.import_module("vllm.v1.worker.gpu.buffer_utils")
    if hasattr(buffers, "NonUvaBuffer"):
        return

    def allocate(buffer: Any, size: Any, dtype: torch.dtype) -> None:
        buffer.cpu = buffer.uva = torch.zeros(size, dtype=dtype)
        buffer.np = buffer.cpu.numpy()

    buffers.UvaBuffer.__init__ = allocate
