"""Answers vLLM's questions about the machine."""

from __future__ import annotations

from typing import Any

from vllm.platforms.interface import Platform, PlatformEnum

from pytest_vllm_guard.simulator.cpu_platform.streams import MEMORY_BYTES

_DEFAULT_BLOCK_SIZE = 16


def _answer(value: Any = None) -> Any:
    return classmethod(lambda *_, **__: value)


class CpuPlatform(Platform):  # type: ignore[misc]
    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    simple_compile_backend = "eager"

    check_if_supports_dtype = _answer()
    check_runner_kv_caches_multi_layer = _answer()
    import_kernels = _answer()
    manual_seed_all = _answer()
    set_device = _answer()
    get_attn_backend_cls = _answer("vllm.v1.attention.backends.triton_attn.TritonAttentionBackend")
    get_current_memory_usage = _answer(0)
    get_device_name = _answer("pytest-vllm-guard's CPU platform")
    get_device_total_memory = _answer(MEMORY_BYTES)
    is_pin_memory_available = _answer(False)
    num_compute_units = _answer(1)

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        parallel, cache = vllm_config.parallel_config, vllm_config.cache_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = f"{__package__}.worker.CpuWorker"
        parallel.disable_custom_all_reduce = True
        cache.block_size = cache.block_size or _DEFAULT_BLOCK_SIZE
        vllm_config.compilation_config.custom_ops = ["none"]
