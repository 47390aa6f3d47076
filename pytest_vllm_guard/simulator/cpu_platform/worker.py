"""Runs vLLM's GPU worker without its device steps. vLLM's CPU worker refuses speculation."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker import gpu_worker

from pytest_vllm_guard import seams
from pytest_vllm_guard.simulator.cpu_platform import attention, interpreter, streams

_DEFAULT_KV_BYTES = 32 << 20


def _listing_rows(apply: Callable[..., None], *given: Any, indices: Any = None, **kw: Any) -> None:
    """xgrammar's GPU kernel takes the rows as a tensor, but its CPU kernel needs a list."""
    rows = indices.tolist() if isinstance(indices, torch.Tensor) else indices
    apply(*given, indices=rows, **kw)


streams.install()
interpreter.install()
seams.replace("cpu.attention", attention.attend)
seams.replace("cpu.cache_write", attention.write_cache)
seams.around("cpu.bitmask", _listing_rows)


class CpuWorker(gpu_worker.Worker):  # type: ignore[misc]
    def init_device(self) -> None:
        seams.note_use("cpu.start")
        self.device = torch.device("cpu")
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        if not seams.find("cpu.plain_buffers"):
            seams.replace("cpu.shared_buffers", _allocate_on_the_host)
        if make_runner := seams.find("cpu.runner_maker"):
            make_runner(self)
            return
        gpu_worker.init_workspace_manager(self.device, 1)
        is_v2 = getattr(self, "use_v2_model_runner", True)
        runner = seams.get("cpu.v2_runner") if is_v2 else seams.get("cpu.v1_runner")
        self.model_runner = runner(self.vllm_config, self.device)

    def _maybe_get_memory_pool_context(self, tag: str) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def determine_available_memory(self) -> int:
        seams.note_use("cpu.profiling")
        return self.cache_config.kv_cache_memory_bytes or _DEFAULT_KV_BYTES

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        # Some releases let a draft model's layers share numbers with the target's only on
        # platforms that they know.
        with seams.patch("cpu.known", lambda real: mock.Mock(wraps=real, is_cpu=lambda: True)):
            super().initialize_from_config(kv_cache_config)

    def compile_or_warm_up_model(self) -> Any:
        seams.note_use("cpu.warm_up")
        times = seams.find("cpu.times")
        return times(0.0, 0.0) if times else 0.0


def _allocate_on_the_host(buffer: Any, size: Any, dtype: torch.dtype) -> None:
    """The V2 runner's first releases insist on pinned memory that the device can address."""
    buffer.cpu = buffer.uva = torch.zeros(size, dtype=dtype)
    buffer.np = buffer.cpu.numpy()
