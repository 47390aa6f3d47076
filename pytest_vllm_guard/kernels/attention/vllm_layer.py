"""Builds one real vLLM attention layer, with vLLM's own configuration."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.v1 import kv_cache_interface as caches

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.variables import changed_variables
from pytest_vllm_guard.datatypes.cases import sink_logits
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.kernels.attention.vllm_config import LayerSettings, configure
from pytest_vllm_guard.kernels.vllm_server import default_dtype
from pytest_vllm_guard.seams.signatures import call_with_known

LAYER_NAME = "model.layers.0.self_attn.attn"
# The layer gets keys and values multiplied by these factors, and scales that undo that exactly.
# With the default scales, a backend that dropped one would go unseen.
KEY_FACTOR, VALUE_FACTOR = 2.0, 4.0


@dataclass(frozen=True)
class Layer:
    settings: LayerSettings
    variables: dict[str, str | None]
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
            if not seams.pattern("kernels.refused_pages").search(str(error)):
                raise
            raise NotChecked(f"vLLM will not start with this: {error}") from error

    def new_cache(self, pages: int, device: torch.device) -> torch.Tensor:
        """Allocates and views a cache as the model runner does, and binds it to the layer."""
        spec, backend = self.spec, self.module.attn_backend
        raw = torch.empty(spec.page_size_bytes * pages, dtype=torch.int8, device=device)
        if (cache := view_by_layout(raw, spec, self.layout)) is None:
            shape = backend.get_kv_cache_shape(
                pages, spec.block_size, spec.num_kv_heads, spec.head_size
            )
            order = range(len(shape))
            with contextlib.suppress(NotImplementedError):
                order = backend.get_kv_cache_stride_order()
            stored = raw.view(spec.dtype).view([shape[axis] for axis in order])
            cache = stored.permute([order.index(axis) for axis in range(len(order))])
        if "bind_kv_cache" in vars(type(self.module)):
            self.module.bind_kv_cache(cache)
        else:
            self.module.kv_cache = [cache] if isinstance(self.module.kv_cache, list) else cache
        return cache


def view_by_layout(raw: torch.Tensor, spec: Any, layout: Any) -> torch.Tensor | None:
    """Shapes the bytes of one layer's cache, unless this release leaves that to the backend."""
    if not (create_views := seams.find("kernels.cache_views")):
        return None
    pages = raw.numel() // spec.page_size_bytes
    layer_stride, block_stride, *_ = caches.compute_layout_strides(spec, pages, 1, layout)
    placement = caches.KVCacheTensor(raw.numel(), [LAYER_NAME], layer_stride, block_stride)
    view: torch.Tensor = create_views(raw, spec, pages, layout, placement)[0]
    return view


@functools.lru_cache(maxsize=1)
def layer_for(settings: LayerSettings, device: torch.device) -> Layer:
    config, variables = configure(settings)
    window = settings.window
    with changed_variables(variables), set_current_vllm_config(config):
        with default_dtype(settings.dtype), device:
            sinks = torch.tensor(sink_logits(settings.query_heads)) if settings.sinks else None
            with explaining_declines(settings.backend):
                module = seams.get("kernels.attention")(
                    settings.query_heads,
                    settings.head_size,
                    settings.head_size**-0.5 / KEY_FACTOR,
                    settings.kv_heads,
                    cache_config=config.cache_config,
                    logits_soft_cap=settings.soft_cap,
                    per_layer_sliding_window=None if window is None else window + 1,
                    prefix=LAYER_NAME,
                    **({} if sinks is None else {"sinks": sinks}),
                )
        if settings.backend not in (chosen := module.attn_backend.get_name()):
            raise NotChecked(f"vLLM uses {chosen} here, whatever backend is asked for")
        if settings.sinks:  # a backend may convert them once they are loaded
            call_with_known(
                module.process_weights_after_loading, "act_dtype", act_dtype=settings.dtype
            )
        if settings.fp8_cache:
            for side, factor in (("k", KEY_FACTOR), ("v", VALUE_FACTOR)):
                set_scale(module, f"_{side}_scale", factor)
        return Layer(settings, variables, config, module, *cache_format(module, config))


@contextlib.contextmanager
def explaining_declines(backend: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        declines = ("kernels.invalid_backend", "kernels.no_fp8_here")
        if not any(seams.pattern(each).search(str(error)) for each in declines):
            raise
        reason = str(error).rpartition("Reason: ")[2]
        raise NotChecked(f"vLLM's {backend} backend declines: {reason}") from error


def set_scale(module: Any, name: str, factor: float) -> None:
    """Sets a scale as loading a checkpoint does: on the GPU, and in each copy that vLLM keeps."""
    for each in (name, f"{name}_cpu"):
        if hasattr(module, each):
            getattr(module, each).fill_(factor)
    seams.replace("kernels.loaded_scales", factor, on=module, name=f"{name}_float")


def cache_format(module: Any, config: Any) -> tuple[Any, Any]:
    backend, described = module.attn_backend, cache_description(module, config)
    layout = resolve_layout(config, [backend], [described])
    return with_kernel_pages(described, backend), layout


def with_kernel_pages(described: Any, backend: Any) -> Any:
    spec = getattr(described, "spec", described)
    return dataclasses.replace(spec, block_size=_kernel_page_size(spec, backend))


def cache_description(module: Any, config: Any) -> Any:
    """Returns the layer's KV cache specification, or an object that holds it."""
    for method in ("get_kv_cache_config", "get_kv_cache_spec"):
        if hasattr(module, method):
            return getattr(module, method)(config)
    if not hasattr(module, "head_size"):
        raise NotChecked(f"this vLLM does not say how much {type(module).__name__} keeps")
    return call_with_known(
        caches.SlidingWindowSpec if module.sliding_window else caches.FullAttentionSpec,
        "use_mla",
        block_size=config.cache_config.block_size,
        num_kv_heads=module.num_kv_heads,
        head_size=module.head_size,
        dtype=torch.uint8 if module.kv_cache_dtype.startswith("fp8") else module.dtype,
        sliding_window=module.sliding_window,
        use_mla=config.model_config.use_mla,
    )


def resolve_layout(config: Any, backends: list[Any], described: list[Any]) -> Any:
    """Returns vLLM's layout object, or None in releases that have none."""
    if not (resolve := seams.find("kernels.cache_layout")):
        return None
    supported = seams.get("kernels.cache_layouts")(backends)
    return resolve(config, [[each.name for each in supported]], described)


def _kernel_page_size(spec: Any, backend: Any) -> int:
    """The runner splits a block that is larger than the backend's kernels take."""
    if not (select := seams.find("kernels.page_size")):
        return int(spec.block_size)
    group = seams.get("kernels.attention_group")(
        backend=backend,
        layer_names=[LAYER_NAME],
        kv_cache_spec=spec,
        kv_cache_group_id=0,
    )
    return int(
        call_with_known(
            select,
            "backends",
            "attn_groups",
            kv_manager_block_size=spec.block_size,
            backends=[backend],
            attn_groups=[group],
        )
    )
