"""Has vLLM make the configuration of a server that could run a case."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import CompilationConfig

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.variables import changed_variables
from pytest_vllm_guard.datatypes.cases import DEFAULT_WORKSPACE_MIB, VLLM_BACKENDS
from pytest_vllm_guard.kernels.attention.inputs import Inputs
from pytest_vllm_guard.kernels.vllm_server import engine_config, engine_variables

_USUAL_CONTEXT = 1 << 17
_USUAL_REQUESTS = 32
_USUAL_TOKENS = 8192


@dataclass(frozen=True)
class LayerSettings:
    """The part of a case that a server fixes when it starts."""

    backend: str
    query_heads: int
    kv_heads: int
    head_size: int
    dtype: torch.dtype
    fp8_cache: bool
    block_size: int
    context_length: int
    most_requests: int
    most_tokens: int
    window: int | None
    soft_cap: float | None
    cuda_graph: bool
    allow_trtllm: bool
    drafts: int
    workspace_mib: int
    sinks: bool
    model_heads: int | None


def settings_for(inputs: Inputs) -> LayerSettings:
    case = inputs.case
    most_tokens = case.token_budget or max(_USUAL_TOKENS, sum(case.query_lens))
    return LayerSettings(
        VLLM_BACKENDS[case.backend],
        case.query_heads,
        case.kv_heads,
        case.head_size,
        inputs.output_dtype,
        fp8_cache=case.dtype == "fp8",
        block_size=case.page_size,
        context_length=max(_USUAL_CONTEXT, *case.kv_lens),
        most_requests=max(min(_USUAL_REQUESTS, most_tokens), len(case.kv_lens)),
        most_tokens=most_tokens,
        window=case.window,
        soft_cap=case.soft_cap,
        cuda_graph=case.cuda_graph,
        allow_trtllm=case.backend == "default",
        drafts=case.drafts,
        workspace_mib=case.workspace_mib,
        sinks=case.sinks,
        model_heads=case.model_heads,
    )


def configure(
    settings: LayerSettings, model: dict[str, Any] | None = None
) -> tuple[Any, dict[str, str | None]]:
    """Returns the configuration, and the variables that go with it. None means unset.

    `model` has the fields of config.json in which the model differs from a Llama.
    """
    options, variables = _choose_backend(settings.backend, settings.allow_trtllm)
    # Otherwise vLLM probes FlashInfer's repository for each layer, and takes FA2 if that fails.
    variables |= {"VLLM_HAS_FLASHINFER_CUBIN": "1", **engine_variables()}
    if settings.workspace_mib != DEFAULT_WORKSPACE_MIB:
        variables["VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE"] = str(settings.workspace_mib << 20)
    with changed_variables(variables):
        config = engine_config(
            _llama(settings) | (model or {}),
            settings.dtype,
            settings.drafts,
            kv_cache_dtype="fp8" if settings.fp8_cache else "auto",
            block_size=settings.block_size,
            max_model_len=settings.context_length,
            max_num_seqs=settings.most_requests,
            max_num_batched_tokens=settings.most_tokens,
            disable_cascade_attn=False,
            enforce_eager=not settings.cuda_graph,
            **_compilation_options(settings),
            **options,
        )
    return config, variables


def _compilation_options(settings: LayerSettings) -> dict[str, Any]:
    if settings.backend.startswith("TRITON"):
        # A query is quantised by vLLM's torch code, as in a compiled model, and not by a binary.
        return {"compilation_config": CompilationConfig(custom_ops=["none"])}
    if settings.cuda_graph:
        return {"compilation_config": CompilationConfig(cudagraph_mode="FULL_DECODE_ONLY")}
    return {}


def _llama(settings: LayerSettings) -> dict[str, Any]:
    query_heads = settings.model_heads or settings.query_heads
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "num_attention_heads": query_heads,
        "num_key_value_heads": settings.kv_heads,
        "head_dim": settings.head_size,
        "hidden_size": query_heads * settings.head_size,
        "max_position_embeddings": settings.context_length,
    }


def _choose_backend(
    backend: str, allow_trtllm: bool
) -> tuple[dict[str, Any], dict[str, str | None]]:
    """Returns the engine's options and the variables. A release takes one or the other."""
    # vLLM remembers these choices for the life of a process, as a server has one deployment.
    for name in ("vllm.utils.flashinfer", "vllm.attention.selector", "vllm.v1.attention.selector"):
        for value in vars(sys.modules[name]).values() if name in sys.modules else ():
            if hasattr(type(value), "cache_clear"):
                value.cache_clear()
    if config := seams.find("kernels.attention_options"):
        trtllm = None if allow_trtllm else False
        return {"attention_config": config(backend=backend, use_trtllm_attention=trtllm)}, {}
    names = getattr(seams.find("kernels.backend_names"), "__members__", ())
    # While there were two engines, some backends had a name for each.
    is_suffixed = backend not in names and f"{backend}_VLLM_V1" in names
    return {}, {
        "VLLM_ATTENTION_BACKEND": f"{backend}_VLLM_V1" if is_suffixed else backend,
        "VLLM_USE_TRTLLM_ATTENTION": None if allow_trtllm else "0",
    }
