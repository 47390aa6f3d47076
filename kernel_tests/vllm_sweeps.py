"""Builds the cases that go through vLLM, which chooses the KV layout and the kernels itself."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from pytest_vllm_guard.datatypes.cases import AttentionCase
from pytest_vllm_guard.hardware.gpus import GpuTarget

from . import geometry
from .geometry import HEADS, PAGE_ORDERS, PAGE_SIZES, Batch
from .pairwise import cover_pairs
from .sweeps import decode_batches, make, prefill_batches, sweep

# vLLM 0.10.2 starts a cascade at 8 requests that share 256 tokens.
CASCADE_REQUESTS = (7, 8, 9)
CASCADE_PREFIXES = (240, 256, 272, 65536)

_BLOCK_SIZES = PAGE_SIZES[1:]
_MOST_REQUESTS = 32
_MOST_TOKENS = 8192


def backends(gpu: GpuTarget) -> tuple[str, ...]:
    """Before Hopper, vLLM has no TensorRT-LLM kernels to turn off."""
    return ("native", "default") if gpu.capability >= (9, 0) else ("default",)


def other_backends(gpu: GpuTarget) -> tuple[str, ...]:
    return ("triton", "flash_attn") if gpu.has_bf16 else ("triton",)


def shared_prefix_batch(requests: int, prefix: int, queries: int) -> Batch:
    return (queries,) * requests, (prefix + queries,) * requests


def _is_one_step(batch: Batch) -> bool:
    queries, keys = batch
    return 0 not in queries + keys and len(keys) <= _MOST_REQUESTS and sum(queries) <= _MOST_TOKENS


def _deployments(chosen: Sequence[str], gpu: GpuTarget, tier: str) -> Iterator[dict[str, Any]]:
    """Each configuration is slow to build, so the quick tier covers values and not pairs."""
    modules = geometry.modules(gpu, tier)
    if tier == "full":
        rows = list(cover_pairs({"module": modules, "heads": HEADS, "page_size": _BLOCK_SIZES}))
    else:
        rows = [
            {"module": module, "heads": heads, "page_size": page_size}
            for module, heads, page_size in zip(itertools.cycle(modules), HEADS, _BLOCK_SIZES)
        ]
    for backend, row in itertools.product(chosen, rows):
        fields = {"heads": row["heads"], "page_size": row["page_size"], **row["module"]}
        yield {"api": "vllm", "backend": backend, **fields}


def _gets_padding(deployment: dict[str, Any], tier: str) -> bool:
    return tier == "full" or deployment["heads"] == HEADS[0]


def _steps(chosen: Sequence[str], gpu: GpuTarget, tier: str) -> Iterator[AttentionCase]:
    batches = (*prefill_batches(tier), *decode_batches(tier), *geometry.SMALL_BATCHES)
    orders = itertools.cycle(PAGE_ORDERS)
    for deployment in _deployments(chosen, gpu, tier):
        for batch in filter(_is_one_step, batches):
            yield make(batch=batch, page_order=next(orders), **deployment)
        if _gets_padding(deployment, tier):
            yield make(batch=geometry.PADDED_ROWS, page_order="shuffled", **deployment)


@sweep
def steps(gpu: GpuTarget, tier: str) -> Iterator[AttentionCase]:
    return _steps(backends(gpu), gpu, tier)


@sweep
def other_steps(gpu: GpuTarget, tier: str) -> Iterator[AttentionCase]:
    return _steps(other_backends(gpu), gpu, tier)


@sweep
def hard_softmax(gpu: GpuTarget, tier: str) -> Iterator[AttentionCase]:
    options = {"page_order": "shuffled", **geometry.usual_module(gpu)}
    for backend in (*backends(gpu), *other_backends(gpu)):
        for logits, batch in itertools.product(geometry.LOGITS, geometry.SMALL_BATCHES[:2]):
            yield make("vllm", backend, batch, HEADS[0], logits=logits, **options)


@sweep
def sinks(gpu: GpuTarget, tier: str) -> Iterator[AttentionCase]:
    """Uses gpt-oss's heads. Only Triton's kernels take sinks on every GPU."""
    chosen = {9: ("triton", "flash_attn"), 10: ("triton", "default")}.get(gpu.capability[0])
    options = {**geometry.usual_module(gpu), "head_size": 64, "page_order": "shuffled"}
    batches = [((1, 1), (1, 145)), ((20, 1), (20, 33)), ((5,), (140,)), ((1,), (65536,))]
    pages = _BLOCK_SIZES if tier == "full" else _BLOCK_SIZES[:1]
    for backend, page, window in itertools.product(chosen or ("triton",), pages, (None, 127)):
        for batch in batches:
            fields = options | {"page_size": page, "window": window, "sinks": True}
            yield make("vllm", backend, batch, (8, 1), **fields)


@sweep
def layers_with_heads_of_their_own(gpu: GpuTarget, tier: str) -> Iterator[AttentionCase]:
    """The model's configuration names fewer heads than the layer has, or more."""
    options = {**geometry.usual_module(gpu), "page_order": "shuffled"}
    shapes = (((8, 2), 4),) if tier == "quick" else (((8, 2), 4), ((4, 2), 8), ((72, 8), 48))
    for backend in (*backends(gpu), *other_backends(gpu)):
        for (heads, named), batch in itertools.product(shapes, geometry.SMALL_BATCHES[:2]):
            yield make("vllm", backend, batch, heads, model_heads=named, **options)


@sweep
def graph_decodes(gpu: GpuTarget, tier: str) -> Iterator[AttentionCase]:
    """Uses batch sizes that vLLM captures. The model runner pads all others up to those."""
    options = {"cuda_graph": True, "page_order": "shuffled"}
    for deployment in _deployments(backends(gpu), gpu, tier):
        for requests, keys in ((1, 65536), (4, 257), (16, 1000)):
            batch = ((1,) * requests, tuple(keys + 7 * index for index in range(requests)))
            yield make(batch=batch, **options, **deployment)
    for deployment in _deployments((*backends(gpu), *other_backends(gpu)), gpu, tier):
        if _gets_padding(deployment, tier):
            yield make(batch=geometry.padded_decodes(1), **options, **deployment)


@sweep
def drafts(gpu: GpuTarget, tier: str) -> Iterator[AttentionCase]:
    """vLLM's builder decides which of these requests its decode kernel gets."""
    rows = [{"module": geometry.usual_module(gpu), "heads": HEADS[0], "drafts": 3}]
    if tier == "full":
        axes = {"module": geometry.modules(gpu, "quick"), "heads": HEADS, "drafts": (1, 3, 8)}
        rows += cover_pairs(axes)
    # Triton has one kernel for both, which is slow to emulate.
    others = [each for each in other_backends(gpu) if tier == "full" or each != "triton"]
    chosen = (*backends(gpu), *others)
    for backend, row in itertools.product(chosen, rows):
        full = 1 + row["drafts"]
        options = {"drafts": row["drafts"], "page_size": 32, "cuda_graph": True, **row["module"]}
        for batch in (
            ((full,) * 2, (40, 300)),
            ((full, full - 1, 1), (40, 70, 33)),  # some requests have fewer drafts, or none
            ((full, full, 20), (40, 70, 20)),
            geometry.padded_decodes(full),
        ):
            yield make("vllm", backend, batch, row["heads"], page_order="shuffled", **options)


@sweep
def large_pages(gpu: GpuTarget, tier: str) -> Iterator[AttentionCase]:
    """vLLM splits a block that is larger than the pages which the backend's kernels take."""
    sizes = geometry.LARGE_PAGE_SIZES
    rows = [{"module": geometry.usual_module(gpu), "heads": HEADS[0], "page_size": 512}]
    if tier == "full":
        axes = {"module": geometry.modules(gpu, "quick"), "heads": HEADS, "page_size": sizes}
        rows += cover_pairs(axes)
    chosen = ("default", *(other_backends(gpu) if tier == "full" else ()))
    for backend, row in itertools.product(chosen, rows):
        options = {"page_size": row["page_size"], "page_order": "shuffled", **row["module"]}
        for batch in geometry.across_a_page(row["page_size"]):
            yield make("vllm", backend, batch, row["heads"], **options)


@sweep
def shared_prefixes(gpu: GpuTarget, tier: str) -> Iterator[AttentionCase]:
    options = {"shared": True, "page_order": "shuffled", **geometry.usual_module(gpu)}
    all_heads = HEADS if tier == "full" else (HEADS[0], HEADS[2])
    for backend, heads in itertools.product(backends(gpu), all_heads):
        for shape in itertools.product(CASCADE_REQUESTS, CASCADE_PREFIXES, (1, 64)):
            yield make("vllm", backend, shared_prefix_batch(*shape), heads, **options)
    if "flash_attn" in other_backends(gpu):  # it takes a cascade only for many or long requests
        for shape in ((8, 256, 1), (8, 272, 16), (32, 4096, 1), (8, 65536, 64)):
            yield make("vllm", "flash_attn", shared_prefix_batch(*shape), HEADS[0], **options)
