"""Translates an EngineSetup into vLLM's arguments and variables, without importing vLLM."""

from __future__ import annotations

import json
from typing import Any

from pytest_vllm_guard.datatypes.engines import BLOCK_SIZE, EngineSetup
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.oracles.tiny_models import folder_of
from pytest_vllm_guard.hardware.gpus import CPU_PLATFORM, GpuTarget

_KV_BYTES = 32 << 20
_GPU_SHARE = 0.1
_OF_A_MINIATURE = {"generation_config": "vllm"}


def is_exact(setup: EngineSetup, target: GpuTarget) -> bool:
    """Says whether the engine runs in float32, and so must give the reference's tokens.

    A server on a real GPU runs the default backend and data type instead, as in production.
    """
    return setup.driver != "server" or (target.simulated and not setup.fp8)


def engine_arguments(setup: EngineSetup, target: GpuTarget) -> dict[str, Any]:
    """A miniature adds its own model to these."""
    if target == CPU_PLATFORM and (setup.cuda_graphs or setup.fp8 or setup.is_miniature):
        raise NotChecked("the CPU platform has no CUDA graphs, fp8 or miniatures")
    arguments: dict[str, Any] = {
        **(_OF_A_MINIATURE if setup.is_miniature else _of_the_tiny_model(setup, target)),
        "enforce_eager": not setup.cuda_graphs,
        "async_scheduling": setup.scheduling == "async",
        "speculative_config": _speculation(setup),
        "max_num_batched_tokens": setup.token_budget,
        "max_num_seqs": setup.max_requests,
        "max_model_len": setup.max_model_len,
        "enable_prefix_caching": setup.prefix_caching,
        "kv_cache_memory_bytes": _KV_BYTES,
        "num_gpu_blocks_override": setup.kv_blocks,
        "tensor_parallel_size": setup.tensor_parallel,
        "pipeline_parallel_size": setup.pipeline_parallel if setup.pipeline_parallel > 1 else None,
        # Even one worker gets a process of its own, so that a fault can be put there.
        "distributed_executor_backend": "mp" if setup.driver == "server" else None,
        "kv_cache_dtype": "fp8" if setup.fp8 else None,
    }
    if target != CPU_PLATFORM:
        arguments["gpu_memory_utilization"] = _GPU_SHARE
    return {name: value for name, value in arguments.items() if value is not None}


def with_its_own(arguments: dict[str, Any], setup: EngineSetup) -> dict[str, Any]:
    """A name with a dot, such as `speculative_config.method`, changes one field of an argument."""
    for name, value in setup.arguments.items():
        name, _, inner = name.partition(".")
        arguments = arguments | {
            name: {**arguments.get(name, {}), inner: value} if inner else value
        }
    return arguments


def _of_the_tiny_model(setup: EngineSetup, target: GpuTarget) -> dict[str, Any]:
    name = "mtp" if setup.speculation == "mtp" else "windowed" if setup.windowed else "target"
    arguments: dict[str, Any] = {
        "model": str(folder_of(name)),
        "dtype": "bfloat16" if target.has_bf16 else "half",
        "block_size": BLOCK_SIZE,
    }
    if name != "target":  # transformers chooses a tokenizer's class by the model beside it
        arguments["tokenizer"] = str(folder_of("target"))
    if is_exact(setup, target):
        arguments["dtype"] = "float32"
        arguments["attention_backend"] = None if target == CPU_PLATFORM else "TRITON_ATTN"
    return arguments


def _speculation(setup: EngineSetup) -> dict[str, Any] | None:
    kind = setup.speculation
    if kind is None:
        return None
    method: dict[str, Any] = {"method": kind}
    if kind == "ngram":
        method |= {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
    elif kind != "mtp":
        method = {
            "method": kind if kind == "eagle" else "draft_model",
            "model": str(folder_of(kind)),
        }
    return {**method, "num_speculative_tokens": setup.drafts}


def serve_arguments(setup: EngineSetup, target: GpuTarget, has_workers: bool = True) -> list[str]:
    """Returns the arguments that follow `vllm serve`. With no workers, the core runs the model."""
    arguments = with_its_own(engine_arguments(setup, target), setup)
    if not has_workers:
        arguments["distributed_executor_backend"] = "uni"
    words = [arguments.pop("model")]
    for name, value in arguments.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return words


def engine_variables(setup: EngineSetup) -> dict[str, str]:
    variables = {
        "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION": str(int(not setup.random_ids)),
        "TRITON_F32_DEFAULT": "ieee",  # not TF32, whose error is above the tolerance
    }
    if setup.runner:
        variables["VLLM_USE_V2_MODEL_RUNNER"] = str(int(setup.runner == "v2"))
    return variables
