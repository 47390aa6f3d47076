"""Builds the attention block of vLLM's own model, with its indexer and each of its caches."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.variables import changed_variables
from pytest_vllm_guard.datatypes import model_configs
from pytest_vllm_guard.datatypes.cases import DEFAULT_WORKSPACE_MIB
from pytest_vllm_guard.kernels.attention.vllm_config import LayerSettings, configure
from pytest_vllm_guard.kernels.attention.vllm_layer import (
    cache_description,
    explaining_declines,
    resolve_layout,
    view_by_layout,
    with_kernel_pages,
)
from pytest_vllm_guard.kernels.sparse_mla import (
    ROPE_SIZE,
    SparseMlaCase,
)
from pytest_vllm_guard.kernels.sparse_mla.reference import EPSILON, RANK, THETA, Weights
from pytest_vllm_guard.kernels.tensors import draw
from pytest_vllm_guard.kernels.vllm_server import become_the_only_rank, default_dtype, register
from pytest_vllm_guard.seams.signatures import call_with_known

HIDDEN_SIZE, DTYPE = 256, torch.bfloat16
_USUAL_REQUESTS = 8


class Cache(NamedTuple):
    """Describes one of the block's parts that keeps something for each token."""

    name: str
    module: Any
    spec: Any


@dataclass(frozen=True)
class Block:
    config: Any
    variables: dict[str, str | None]
    module: Any
    weights: Weights
    caches: list[Cache]
    layout: Any

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        with changed_variables(self.variables), set_current_vllm_config(self.config):
            yield

    @property
    def chosen_keys(self) -> torch.Tensor:
        """The indexer lists each query's keys here, by their places in the request."""
        found: torch.Tensor = self.module.indexer.topk_indices_buffer
        return found

    def bind(self, cache: Cache, pages: int, device: torch.device) -> None:
        spec, module = cache.spec, cache.module
        raw = torch.zeros(spec.page_size_bytes * pages, dtype=torch.int8, device=device)
        if (view := view_by_layout(raw, spec, self.layout)) is None:
            rows = getattr(spec, "storage_block_size", spec.block_size)
            shape = module.get_attn_backend().get_kv_cache_shape(
                pages, rows, 1, spec.head_size, cache_dtype_str=self.config.cache_config.cache_dtype
            )
            padded = raw.view(spec.dtype).view(pages, -1)
            view = padded[:, : torch.Size(shape[1:]).numel()].unflatten(1, shape[1:])
        if hasattr(module, "bind_kv_cache"):
            module.bind_kv_cache(view)
        else:
            module.kv_cache = [view] if isinstance(module.kv_cache, list) else view

    def builder(self, cache: Cache, table_width: int, device: torch.device) -> Any:
        kind = cache.module.get_attn_backend().get_builder_cls()
        needs_width = getattr(kind, "requires_block_table_width", False)
        width = {"block_table_width": table_width} if needs_width else {}
        return kind(cache.spec, [cache.name], self.config, device, **width)

    def __call__(self, positions: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        """Returns what the output's projection is given."""
        taken = []

        def take(rows: torch.Tensor, *_: Any) -> Any:
            taken.append(rows)
            return rows

        owner, name = self.module, "_o_proj"
        if not hasattr(owner, name):
            owner, name = owner.o_proj, "forward"
        with seams.replace("kernels.sparse_output", take, on=owner, name=name):
            extra = {"llama_4_scaling": None}
            call_with_known(
                self.module.forward, *extra, positions=positions, hidden_states=hidden, **extra
            )
        return taken[0]


def block_for(case: SparseMlaCase, device: torch.device) -> Block:
    requests = min(max(_USUAL_REQUESTS, len(case.kv_lens)), case.token_budget)
    return _build(dataclasses.replace(case, query_lens=(1,), kv_lens=(1,)), requests, device)


@functools.lru_cache(maxsize=1)
def _build(case: SparseMlaCase, requests: int, device: torch.device) -> Block:
    settings = LayerSettings(
        *(case.backend, case.heads, 1, ROPE_SIZE, DTYPE),
        fp8_cache=case.dtype == "fp8",
        block_size=case.page_size,
        context_length=case.max_model_len,
        most_requests=requests,
        most_tokens=case.token_budget,
        window=None,
        soft_cap=None,
        cuda_graph=False,
        allow_trtllm=True,
        drafts=case.drafts,
        workspace_mib=DEFAULT_WORKSPACE_MIB,
        sinks=False,
        model_heads=None,
    )
    register(*_model(case)["architectures"])  # a release without it lacks its backend too
    with explaining_declines(case.backend):
        config, variables = configure(settings, _model(case))
    with changed_variables(variables), set_current_vllm_config(config):
        become_the_only_rank(device)
        with default_dtype(DTYPE), device, explaining_declines(case.backend):
            (layer,) = initialize_model(config).model.layers
        module = getattr(layer, "self_attn", None) or layer.attn
        weights = _fill(module, case.heads)
        with default_dtype(DTYPE):
            process_weights_after_loading(module, config.model_config, device)
        parts = config.compilation_config.static_forward_context.items()
        keeping = {name: each for name, each in parts if hasattr(each, "get_attn_backend")}
        described = {name: cache_description(each, config) for name, each in keeping.items()}
        described = {name: each for name, each in described.items() if each}
        backends = [keeping[name].get_attn_backend() for name in described]
        layout = resolve_layout(config, backends, list(described.values()))
        caches = [
            Cache(name, keeping[name], with_kernel_pages(each, backend))
            for (name, each), backend in zip(described.items(), backends, strict=True)
        ]
    return Block(config, variables, module, weights, caches, layout)


def _fill(module: Any, heads: int) -> Weights:
    weights = Weights()
    for name, parameter in module.named_parameters():
        if "scale" in name or "o_proj" in name or name.startswith("wo_"):
            continue
        values = draw(name, *parameter.shape, dtype=torch.float32)
        if name.endswith("norm.weight"):
            values = 1 + values / 8
        elif name.endswith("weight"):
            values /= parameter.shape[-1] ** 0.5
        elif name.endswith("attn_sink"):
            values = 2 + values
            values[heads:] = -torch.inf  # as the padded heads have in a server
        parameter.data.copy_(values := values.to(parameter.dtype))
        weights[name] = values.float()
    return weights


def _model(case: SparseMlaCase) -> dict[str, Any]:
    own: dict[str, Any] = {
        "num_hidden_layers": 1,
        "hidden_size": HIDDEN_SIZE,
        "num_attention_heads": case.heads,
        "max_position_embeddings": case.max_model_len,
        "q_lora_rank": RANK,
        "rms_norm_eps": EPSILON,
        "rope_theta": THETA,
        "index_n_heads": case.index_heads,
        "index_topk": case.top_k,
    }
    if case.design == "v32":
        return model_configs.SPARSE_MLA | own | {"num_key_value_heads": case.heads}
    ratios = [case.compression if case.compression > 1 else 0]
    own |= {"compress_ratios": ratios, "compress_rope_theta": THETA}
    return model_configs.COMPRESSED_MLA | own
