"""Builds one real vLLM attention layer, with vLLM's own configuration."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs

from pytest_vllm_guard.core.errors import NotChecked
from pytest_vllm_guard.core.probing import call_with_known, find, require
from pytest_vllm_guard.core.variables import changed_variables

LAYER_NAME = "model.layers.0.self_attn.attn"
# The layer gets keys and values multiplied by these factors, and scales that undo that exactly.
# With the default scales, a backend that dropped one would go unseen.
KEY_FACTOR, VALUE_FACTOR = 2.0, 4.0

_DECLINES = re.compile(r"is not valid for this configuration|is not supported by the .* backend on")
BACKEND_UTILS = "vllm.v1.attention.backends.utils"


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


@dataclass(frozen=True)
class Layer:
    settings: LayerSettings
    variables: dict[str, str | None]
    """Older releases take the choice of backend from these. None means unset."""
    config: Any
    module: Any
    spec: Any
    """This specifies the cache, with the page size that the kernels see."""
    layout: Any
    """This is vLLM's layout object, or None in releases that have none."""

    @property
    def quantises_queries(self) -> bool:
        is_offered = getattr(self.module, "query_quant", None) is not None
        return is_offered and getattr(self.module.impl, "supports_quant_query_input", True)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        with changed_variables(self.variables), set_current_vllm_config(self.config):
            yield

    def new_builder(self, device: torch.device) -> Any:
        builder = self.module.attn_backend.get_builder_cls()
        try:
            return builder(self.spec, [LAYER_NAME], self.config, device)
        except AssertionError as error:
            if "Please avoid this combination" not in str(error):
                raise
            raise NotChecked(f"vLLM will not start with this: {error}") from error

    def new_cache(self, pages: int, device: torch.device) -> torch.Tensor:
        """Allocates and views a cache as the model runner does, and binds it to the layer."""
        spec, backend = self.spec, self.module.attn_backend
        raw = torch.empty(spec.page_size_bytes * pages, dtype=torch.int8, device=device)
        if create_views := find("create_kv_cache_views", "vllm.v1.kv_cache_interface"):
            from vllm.v1.kv_cache_interface import KVCacheTensor, compute_layout_strides

            layer_stride, block_stride, *_ = compute_layout_strides(spec, pages, 1, self.layout)
            placement = KVCacheTensor(raw.numel(), [LAYER_NAME], layer_stride, block_stride)
            cache = create_views(raw, spec, pages, self.layout, placement)[0]
        else:
            shape = backend.get_kv_cache_shape(
                pages, spec.block_size, spec.num_kv_heads, spec.head_size
            )
            order = range(len(shape))
            with contextlib.suppress(NotImplementedError):
                order = backend.get_kv_cache_stride_order()
            stored = raw.view(spec.dtype).view([shape[axis] for axis in order])
            cache = stored.permute([order.index(axis) for axis in range(len(order))])
        self.module.kv_cache = [cache] if isinstance(self.module.kv_cache, list) else cache
        return cache


@functools.lru_cache(maxsize=1)
def layer_for(settings: LayerSettings, device: torch.device) -> Layer:
    options, variables = _choose_backend(settings.backend, settings.allow_trtllm)
    with changed_variables(variables):
        return _build_layer(settings, variables, _configure(settings, options), device)


def _build_layer(
    settings: LayerSettings, variables: dict[str, str | None], config: Any, device: torch.device
) -> Layer:
    attention = require("Attention", "vllm.model_executor.layers.attention", "vllm.attention.layer")
    window = settings.window
    with set_current_vllm_config(config):
        with default_dtype(settings.dtype), device:
            try:
                module = attention(
                    settings.query_heads,
                    settings.head_size,
                    settings.head_size**-0.5 / KEY_FACTOR,
                    settings.kv_heads,
                    cache_config=config.cache_config,
                    logits_soft_cap=settings.soft_cap,
                    per_layer_sliding_window=None if window is None else window + 1,
                    prefix=LAYER_NAME,
                )
            except ValueError as error:
                if not _DECLINES.search(str(error)):
                    raise
                reason = str(error).rpartition("Reason: ")[2]
                raise NotChecked(f"vLLM's {settings.backend} backend declines: {reason}") from error
        if settings.backend not in (chosen := module.attn_backend.get_name()):
            raise NotChecked(f"vLLM uses {chosen} here, whatever backend is asked for")
        if settings.fp8_cache:
            for side, factor in (("k", KEY_FACTOR), ("v", VALUE_FACTOR)):
                _set_scale(module, f"_{side}_scale", factor)
        return Layer(settings, variables, config, module, *_cache_format(module, config))


def _set_scale(module: Any, name: str, factor: float) -> None:
    """Sets a scale as loading a checkpoint does: on the GPU, and in each copy that vLLM keeps."""
    for each in (name, f"{name}_cpu"):
        if hasattr(module, each):
            getattr(module, each).fill_(factor)
    setattr(module, f"{name}_float", factor)


def _configure(settings: LayerSettings, backend_options: dict[str, Any]) -> Any:
    options = {
        "skip_tokenizer_init": True,
        "dtype": _name_of(settings.dtype),
        "kv_cache_dtype": "fp8" if settings.fp8_cache else "auto",
        "block_size": settings.block_size,
        "max_model_len": settings.context_length,
        "max_num_seqs": settings.most_requests,
        "max_num_batched_tokens": settings.most_tokens,
        "swap_space": 0,
        "disable_cascade_attn": False,
        "enforce_eager": not settings.cuda_graph,
        **backend_options,
    }
    compilation = require("CompilationConfig", "vllm.config")
    if settings.backend == "TRITON_ATTN":
        # A query is quantised by vLLM's torch code, as in a compiled model, and not by a binary.
        options["compilation_config"] = compilation(custom_ops=["none"])
    elif settings.cuda_graph:
        options["compilation_config"] = compilation(cudagraph_mode="FULL_DECODE_ONLY")
    _register_model()
    with tempfile.TemporaryDirectory() as model:
        Path(model, "config.json").write_text(json.dumps(_model_config(settings)))
        return call_with_known(EngineArgs, model=model, **options).create_engine_config()


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _model_config(settings: LayerSettings) -> dict[str, Any]:
    """Returns the config.json of a model that has the size of one rank's share."""
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "torch_dtype": _name_of(settings.dtype),  # without it, vLLM asks the hub
        "num_hidden_layers": 1,
        "num_attention_heads": settings.query_heads,
        "num_key_value_heads": settings.kv_heads,
        "head_dim": settings.head_size,
        "hidden_size": settings.query_heads * settings.head_size,
        "max_position_embeddings": settings.context_length,
    }


@functools.cache
def _register_model() -> None:
    """Registers the class itself. Given only its name, vLLM starts a process to inspect it."""
    from vllm import ModelRegistry
    from vllm.model_executor.models.llama import LlamaForCausalLM

    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)


def _choose_backend(
    backend: str, allow_trtllm: bool
) -> tuple[dict[str, Any], dict[str, str | None]]:
    """Returns the engine's options and the variables. A release takes one or the other."""
    # vLLM remembers these choices for the life of a process, as a server has one deployment.
    for name in ("vllm.utils.flashinfer", "vllm.attention.selector", "vllm.v1.attention.selector"):
        for value in vars(sys.modules[name]).values() if name in sys.modules else ():
            if isinstance(value, functools._lru_cache_wrapper):
                value.cache_clear()
    if "attention_config" in {field.name for field in dataclasses.fields(EngineArgs)}:
        config = require("AttentionConfig", "vllm.config")
        trtllm = None if allow_trtllm else False
        return {"attention_config": config(backend=backend, use_trtllm_attention=trtllm)}, {}
    names = getattr(find("_Backend", "vllm.platforms.interface"), "__members__", ())
    # While there were two engines, some backends had a name for each.
    is_suffixed = backend not in names and f"{backend}_VLLM_V1" in names
    return {}, {
        "VLLM_ATTENTION_BACKEND": f"{backend}_VLLM_V1" if is_suffixed else backend,
        "VLLM_USE_TRTLLM_ATTENTION": None if allow_trtllm else "0",
    }


def _cache_format(module: Any, config: Any) -> tuple[Any, Any]:
    backend, described = module.attn_backend, cache_description(module, config)
    layout = resolve_layout(config, [backend], [described])
    spec = getattr(described, "spec", described)
    return dataclasses.replace(spec, block_size=_kernel_page_size(spec, backend)), layout


def cache_description(module: Any, config: Any) -> Any:
    """Returns the layer's KV cache specification, or an object that holds it."""
    for method in ("get_kv_cache_config", "get_kv_cache_spec"):
        if hasattr(module, method):
            return getattr(module, method)(config)
    if not hasattr(module, "head_size"):
        raise NotChecked(f"this vLLM does not say how much {type(module).__name__} keeps")
    kind = "SlidingWindowSpec" if module.sliding_window else "FullAttentionSpec"
    return call_with_known(
        require(kind, "vllm.v1.kv_cache_interface"),
        block_size=config.cache_config.block_size,
        num_kv_heads=module.num_kv_heads,
        head_size=module.head_size,
        dtype=torch.uint8 if module.kv_cache_dtype.startswith("fp8") else module.dtype,
        sliding_window=module.sliding_window,
        use_mla=config.model_config.use_mla,
    )


def resolve_layout(config: Any, backends: list[Any], described: list[Any]) -> Any:
    """Returns vLLM's layout object, or None in releases that have none."""
    resolve = find("resolve_kv_cache_layout", BACKEND_UTILS)
    if resolve is None:
        return None
    supported = require("get_supported_kv_cache_layouts", BACKEND_UTILS)(backends)
    return resolve(config, [[each.name for each in supported]], described)


def _kernel_page_size(spec: Any, backend: Any) -> int:
    """The runner splits a block that is larger than the backend's kernels take."""
    select = find("select_common_block_size", "vllm.v1.worker.utils")
    if select is None:
        runner = require("GPUModelRunner", "vllm.v1.worker.gpu_model_runner")
        select = getattr(runner, "select_common_block_size", None)
    if select is None:
        return int(spec.block_size)
    group = call_with_known(
        require("AttentionGroup", "vllm.v1.worker.utils"),
        backend=backend,
        layer_names=[LAYER_NAME],
        kv_cache_spec=spec,
        kv_cache_group_id=0,
    )
    return int(
        call_with_known(
            select, kv_manager_block_size=spec.block_size, backends=[backend], attn_groups=[group]
        )
    )


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)
