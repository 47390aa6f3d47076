"""Lists the cases of multi-head latent attention."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.kernels.mla import MlaCase
from pytest_vllm_guard.kernels.sparse_index import SparseIndexCase

from .geometry import Batch, across_a_page, padded_decodes, usual_module

# Each backend has this size of page, by the major number of the compute capability.
_OWN_BACKENDS: dict[int, dict[Any, int]] = {
    9: {"FLASH_ATTN_MLA": 16, "FLASHMLA": 64},
    10: {"FLASHINFER_MLA": 32, "CUTLASS_MLA": 128},
}
_DECODES: tuple[Batch, ...] = (((1,), (1,)), ((1, 1, 1), (17, 64, 700)), ((1,), (131072,)))
_PREFILLS: tuple[Batch, ...] = (
    ((20,), (20,)),
    ((1, 33, 7), (40, 161, 7)),
    ((600,), (600,)),
    ((600,), (131072,)),
)


def _backends(gpu: GpuTarget) -> dict[Any, int]:
    return {"TRITON_MLA": 16, **_OWN_BACKENDS.get(gpu.capability[0], {})}


def _shapes(gpu: GpuTarget, tier: str) -> list[dict[str, Any]]:
    """DeepSeek's 128 heads on eight GPUs and on one, and the 20 wider ones of GLM-4.7-Flash."""
    usual = {"dtype": usual_module(gpu)["dtype"]}
    if tier == "quick":
        return [usual]
    wider = {"heads": 20, "key_size": 192, "value_size": 256}
    return [usual, usual | {"heads": 128}, usual | wider, {"dtype": "fp16"}, {"dtype": "fp8"}]


def _distinct(cases: Iterator[MlaCase]) -> list[MlaCase]:
    return list(dict.fromkeys(cases))


def on_flashinfer(gpu: GpuTarget, tier: str) -> list[MlaCase]:
    backends: tuple[Any, ...] = ("fa2", "fa3") if gpu.capability[0] == 9 else ("fa2",)
    pages, heads = ((1, 64), (16,)) if tier == "quick" else ((1, 16, 32, 64, 256), (7, 16, 128))
    return _distinct(
        MlaCase(backend, *batch, page_size, count, dtype=usual_module(gpu)["dtype"])
        for backend, page_size, count in itertools.product(backends, pages, heads)
        for batch in (*_DECODES, *_PREFILLS[:2], *across_a_page(page_size + 4)[:1])
    )


def on_cutlass(gpu: GpuTarget, tier: str) -> list[MlaCase]:
    """Its kernel takes a minute to compile. It splits the keys of a lone request among blocks."""
    if tier == "quick" or gpu.capability[0] != 10:
        return []
    batches = (*_DECODES, ((1,), (1500,)), ((1,) * 3, (127, 128, 129)))
    return [MlaCase("cutlass", *batch, page, 128) for page in (1, 64, 128) for batch in batches]


def decodes(gpu: GpuTarget, tier: str) -> list[MlaCase]:
    def of(backend: Any, page: int, shape: dict[str, Any]) -> Iterator[MlaCase]:
        for batch in (*_DECODES, across_a_page(page)[1]):
            yield MlaCase(backend, *batch, page, **shape)
        yield MlaCase(backend, (1,), (300,), page, page_order="high", **shape)
        yield MlaCase(backend, *padded_decodes(1), page, cuda_graph=True, **shape)
        yield MlaCase(backend, (3, 3), (40, 300), page, drafts=2, **shape)

    return _distinct(
        case
        for (backend, usual), shape in itertools.product(_backends(gpu).items(), _shapes(gpu, tier))
        for page in ((usual,) if tier == "quick" else sorted({usual, 128, 256}))
        for case in of(backend, page, shape)
    )


def prefills(gpu: GpuTarget, tier: str) -> list[MlaCase]:
    """All backends share the code for prefills, so they run on the one that every GPU has."""

    def of(shape: dict[str, Any]) -> Iterator[MlaCase]:
        for batch in (*_PREFILLS, across_a_page(16)[0]):
            yield MlaCase("TRITON_MLA", *batch, 16, **shape)
        # These contexts overflow the workspace, which holds eight of the longest.
        lengths = tuple(range(90, 102))
        yield MlaCase("TRITON_MLA", (3,) * 12, lengths, 16, max_model_len=112, **shape)

    return _distinct(case for shape in _shapes(gpu, tier) for case in of(shape))


def sparse_indices(gpu: GpuTarget, tier: str) -> list[SparseIndexCase]:
    """The contexts are shorter than the keys that a query may choose, as long, and longer."""
    mixed = ((1, 1, 3, 5), (1, 5000, 2049, 70))
    batches = (mixed,) if tier == "quick" else (mixed, ((1, 512), (131072, 131072)))
    shapes = ((64, 2048),) if tier == "quick" else ((32, 2048), (64, 2048), (256, 512))
    variants: tuple[dict[str, Any], ...] = (
        {"page_order": "high"},
        {"in_workspace": True},
        {"counted": True},
    )
    axes = itertools.product(batches, shapes, variants)
    return [SparseIndexCase(*batch, *shape, **each) for batch, shape, each in axes]
