"""Turns a resolved deployment's attention into cases.

They are named by their role, so that they pair up across releases whose defaults differ.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from pytest_vllm_guard.datatypes.cases import (
    DEFAULT_WORKSPACE_MIB,
    VLLM_BACKENDS,
)
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.judgements import Deployment, LayerKind
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.kernels.mla import MlaCase
from pytest_vllm_guard.kernels.protocol import KernelCase
from pytest_vllm_guard.kernels.recurrent import RecurrentCase
from pytest_vllm_guard.kernels.sparse_mla import SparseMlaCase

from .geometry import LOGITS, PADDED_ROWS, Batch, padded_decodes
from .sweeps import make

Cases = dict[str, KernelCase | NotChecked]
Roles = Iterator[tuple[str, KernelCase]]

_BACKENDS = {name: backend for backend, name in VLLM_BACKENDS.items() if backend != "native"}
DATA_TYPES: dict[str, Any] = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "fp8": "fp8",
    "fp8_e4m3": "fp8",
    "fp8_ds_mla": "fp8",
}
_SMALLEST_CASCADE, _SHORTEST_TOP_K = 256, 512


def steps(gpu: GpuTarget, tier: str, deployment: Deployment) -> Cases:
    found = _through_vllm(gpu, deployment) | _on_flashinfer(deployment)
    return found or {"unresolved": NotChecked("the deployment's attention was not resolved")}


def _through_vllm(gpu: GpuTarget, deployment: Deployment) -> Cases:
    settings = deployment.settings
    cases: Cases = {}
    for name, kind in _kinds(deployment):
        if reason := _gap(kind, settings):
            cases[name] = NotChecked(f"the deployment has {reason}, which no sweep covers")
            continue
        sweep = _SWEEPS.get(kind.form, _recurrent)
        cases |= {f"{name}-{role}": case for role, case in sweep(kind, deployment, gpu)}
    return cases


def _attention(kind: LayerKind, deployment: Deployment, gpu: GpuTarget) -> Roles:
    settings, backend = deployment.settings, _BACKENDS[kind.backend]
    if (
        kind.backend == "FLASHINFER"
        and gpu.capability >= (9, 0)
        and not settings["trtllm_attention"]
    ):
        backend = "native"
    fields = _fields(kind, deployment) | {"drafts": settings["speculative_tokens"]}
    fields["sinks"] = kind.has_only_sinks
    heads = settings.get("model_heads")
    if heads and heads != kind.query_heads and heads % kind.kv_heads == 0:
        fields["model_heads"] = heads
    for role, batch, options in _steps(settings):
        yield role, make("vllm", backend, batch, **fields, **options)


def _latent(kind: LayerKind, deployment: Deployment, _gpu: GpuTarget) -> Roles:
    settings = deployment.settings
    fields: dict[str, Any] = {
        "page_size": settings["block_size"],
        "heads": kind.query_heads,
        "key_size": kind.key_size,
        "value_size": kind.value_size,
        "dtype": DATA_TYPES[settings["kv_cache_dtype"]],
        "drafts": settings["speculative_tokens"],
        "max_model_len": settings["max_model_len"],
    }
    backend: Any = kind.backend
    for role, batch, options in _steps(settings):
        if options.keys() <= {"cuda_graph"}:  # MLA has no cascade, and we stress no logits in it
            yield role, MlaCase(backend, *batch, **fields, **options)


def _recurrent(kind: LayerKind, deployment: Deployment, _gpu: GpuTarget) -> Roles:
    """The delta net's prefill also runs on Triton, which unlike the CuTe DSL can be emulated."""
    settings = deployment.settings
    layer: Any = kind.form
    chunk = min(settings["max_num_batched_tokens"], settings["max_model_len"] // 2)
    requests = min(settings["max_num_seqs"], 3)
    fields: dict[str, Any] = {
        "drafts": settings["speculative_tokens"],
        "key_heads": kind.kv_heads,
        "value_heads": kind.query_heads,
        "key_size": kind.key_size,
        "value_size": kind.value_size,
        "dtype": DATA_TYPES.get(settings["dtype"], "bf16"),
    }
    decoding, mixed = ((),) * requests, ((min(chunk, 66), 1), ())[:requests]
    yield "decodes", RecurrentCase(layer, decoding, decodes=3, **fields)
    yield "prompt_beside_a_decode", RecurrentCase(layer, mixed, decodes=1, **fields)
    yield "prompt_alone", RecurrentCase(layer, mixed[:1], decodes=1, **fields)
    yield "longest_chunks", RecurrentCase(layer, ((chunk, chunk - 1),), decodes=1, **fields)
    if layer != "mamba2":
        yield "triton-prompt", RecurrentCase(layer, mixed, decodes=1, backend="triton", **fields)
    if "FULL" in settings["cuda_graphs"]:
        yield "padded_graph", RecurrentCase(layer, decoding, padding=1, **fields)


def _sparse(kind: LayerKind, deployment: Deployment, _gpu: GpuTarget) -> Roles:
    """A shorter list of keys lets an indexer leave some out of a context that can be emulated."""
    settings = deployment.settings
    design: Any = kind.form
    make = functools.partial(
        SparseMlaCase,
        design,
        kind.backend,
        heads=kind.query_heads,
        index_heads=kind.index_heads,
        top_k=kind.top_k,
        compression=kind.compression,
        page_size=settings["block_size"],
        dtype=DATA_TYPES[settings["kv_cache_dtype"]],
        drafts=settings["speculative_tokens"],
        max_model_len=settings["max_model_len"],
        token_budget=settings["max_num_batched_tokens"],
    )
    for role, batch, options in _steps(settings):
        if not options and 0 not in batch[1]:
            yield role, make(*batch)
    keys = (_SHORTEST_TOP_K + 40) * kind.compression
    if make((1,), (1,)).has_indexer and keys <= settings["max_model_len"]:
        for role, queries in (("decode", 1 + settings["speculative_tokens"]), ("prefill", 20)):
            yield f"choosing_{role}", make((queries,), (keys,), top_k=_SHORTEST_TOP_K)


_SWEEPS = {"": _attention, "mla": _latent, "v32": _sparse, "v4": _sparse}


def _on_flashinfer(deployment: Deployment) -> Cases:
    """Adds cases on FA2, which vLLM falls back on and which, unlike trtllm-gen, can be emulated."""
    settings = deployment.settings
    cases: Cases = {}
    for name, kind in _kinds(deployment):
        if kind.backend != "FLASHINFER" or not kind.is_plain or _gap(kind, settings):
            continue
        fields = _fields(kind, deployment) | {"layout": settings["kv_cache_layout"]}
        for role, batch, options in _steps(settings):
            # FA2 stands in from Hopper on, where vLLM gives it drafts as an unpadded prefill.
            api = "batch_decode" if max(batch[0]) == 1 else "paged_prefill"
            if api == "paged_prefill" and 0 in batch[1]:
                continue
            cases[f"{name}-fa2-{role}"] = make(
                api, "fa2", batch, like_vllm=True, **fields, **options
            )
    return cases


def _kinds(deployment: Deployment) -> Iterator[tuple[str, LayerKind]]:
    seen: list[str] = []
    for kind in deployment.layers if "block_size" in deployment.settings else ():
        if kind.form == "part":
            continue
        name = kind.name.replace(" ", "_").replace("-", "_")
        yield f"{name}{seen.count(name) or ''}", kind
        seen.append(name)


def _gap(kind: LayerKind, settings: dict[str, Any]) -> str | None:
    if not kind.can_be_swept:
        return kind.name
    if kind.backend not in _BACKENDS and not kind.form:
        return f"the {kind.backend} backend"
    if settings["kv_cache_dtype"] not in DATA_TYPES:
        return f"a KV cache of {settings['kv_cache_dtype']}"
    return None


def _fields(kind: LayerKind, deployment: Deployment) -> dict[str, Any]:
    settings = deployment.settings
    workspace = deployment.variables.get("VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE")
    return {
        "heads": (kind.query_heads, kind.kv_heads),
        "head_size": kind.head_size,
        "window": kind.window,
        "soft_cap": kind.soft_cap,
        "dtype": DATA_TYPES[settings["kv_cache_dtype"]],
        "page_size": settings["block_size"],
        "page_order": "shuffled",
        "token_budget": settings["max_num_batched_tokens"],
        "workspace_mib": int(workspace) >> 20 if workspace else DEFAULT_WORKSPACE_MIB,
    }


def _steps(settings: dict[str, Any]) -> Iterator[tuple[str, Batch, dict[str, Any]]]:
    """Yields the steps that fit within the deployment's limits."""
    for role, batch, options in _all_steps(settings):
        queries, keys = batch
        if (
            len(keys) <= settings["max_num_seqs"]
            and sum(queries) <= settings["max_num_batched_tokens"]
            and max(keys) <= settings["max_model_len"]
        ):
            yield role, batch, options


def _all_steps(settings: dict[str, Any]) -> Iterator[tuple[str, Batch, dict[str, Any]]]:
    longest, page = settings["max_model_len"], settings["block_size"]
    chunk = min(settings["max_num_batched_tokens"], longest)
    requests = min(settings["max_num_seqs"], settings["max_num_batched_tokens"])
    crowd = tuple(1 + (index * 389) % min(longest, 1500) for index in range(requests))
    edges = (page - 1, page, page + 1, 2 * page + 1)

    yield "first_chunk", ((chunk,), (chunk,)), {}
    yield "last_chunk", ((chunk,), (longest,)), {}
    yield "short_last_chunk", ((min(17, chunk),), (longest,)), {}
    yield "longest_decode", ((1,), (longest,)), {}
    yield "most_decodes", ((1,) * requests, crowd), {}
    if (rest := chunk - requests + 1) > 0:
        yield "fullest_step", ((1,) * (requests - 1) + (rest,), (*crowd[1:], chunk)), {}
    for index, keys in enumerate(edges):
        yield f"decode_at_page_edge{index}", ((1,), (keys,)), {}
        yield f"prefill_at_page_edge{index}", ((min(keys, 20),), (keys,)), {}
    for logits in LOGITS if not settings["kv_cache_dtype"].startswith("fp8") else ():
        yield f"{logits}_logits", ((5,), (2 * page + 5,)), {"logits": logits}
    if drafts := settings["speculative_tokens"]:
        yield "drafts", ((1 + drafts,) * 2, (40 + drafts, 300)), {}
        yield "drafts_at_the_longest", ((1 + drafts,), (longest,)), {}
        yield "drafts_beside_a_prefill", ((1 + drafts, 1, 20 + drafts), (300, 40, 20 + drafts)), {}
    if "PIECEWISE" in settings["cuda_graphs"]:
        yield "padded_rows", PADDED_ROWS, {}
    if "FULL" in settings["cuda_graphs"]:
        yield "graph_decode", ((1,) * 4, (257, 264, 271, 278)), {"cuda_graph": True}
        yield "padded_graph", padded_decodes(1 + drafts), {"cuda_graph": True}
    if settings["prefix_caching"] and settings["cascade_attention"]:
        for role, prefix in (("short", _SMALLEST_CASCADE), ("long", longest // 2)):
            yield f"{role}_shared_prefix", ((64,) * 8, (prefix + 64,) * 8), {"shared": True}
