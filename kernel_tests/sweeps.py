"""Builds the cases of each sweep, for a GPU and a tier."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pytest_vllm_guard.datatypes.cases import UNPAGED_APIS, Api, AttentionCase
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.kernels.attention.flashinfer_support import (
    TRTLLM_SMALL_PAGES,
    decode_backends,
    is_supported,
    prefill_backends,
)

from . import geometry
from .geometry import HEADS, LAYOUTS, LENGTHS, PAGE_ORDERS, PAGE_SIZES, TILES, Batch, either_side
from .pairwise import cover_pairs

Sweep = Callable[..., Iterable[AttentionCase]]


def sweep(generate: Sweep) -> Sweep:
    """Makes a sweep drop repeated cases, and those that the backend does not support."""

    @functools.wraps(generate)
    def cases(gpu: GpuTarget, tier: str, **options: Any) -> list[AttentionCase]:
        drawn = dict.fromkeys(generate(gpu, tier, **options))
        return [case for case in drawn if is_supported(case, gpu)]

    return cases


def make(
    api: Api, backend: str, batch: Batch, heads: tuple[int, int], shared: bool = False, **rest: Any
) -> AttentionCase:
    """Builds a case. With `shared`, requests share the longest prefix that all have computed."""
    if shared and (prefix := _longest_prefix(batch)):
        rest["shared_prefix"] = prefix
    return AttentionCase(api, backend, *batch, query_heads=heads[0], kv_heads=heads[1], **rest)


@functools.cache
def _longest_prefix(batch: Batch) -> int:
    computed = min(keys - queries for queries, keys in zip(*batch, strict=True))
    return max(computed, 0) if len(batch[0]) > 1 else 0


def combine(
    api: Api, backends: Iterable[str], gpu: GpuTarget, tier: str, **axes: Any
) -> Iterator[AttentionCase]:
    """Covers every pair of the axes' values for each backend, or each module in the full tier."""
    axes = {"heads": HEADS, "layout": LAYOUTS, **axes}
    if api not in UNPAGED_APIS:
        axes = {"page_size": PAGE_SIZES, "page_order": PAGE_ORDERS, "shared": (False, True), **axes}
    for backend in backends:
        modules = modules_for(api, backend, gpu, tier)
        for group in [[module] for module in modules] if tier == "full" else [modules]:

            def build(row: dict[str, Any], backend: str = backend) -> AttentionCase:
                fields = {**row, **row["module"]}
                del fields["module"]
                return make(api, backend, **fields)

            rows = cover_pairs({**axes, "module": group}, _possible_rows(build, axes, gpu))
            yield from sorted(map(build, rows), key=_module_order)


def _possible_rows(
    build: Callable[[dict[str, Any]], AttentionCase], axes: Iterable[str], gpu: GpuTarget
) -> Callable[[dict[str, Any]], bool]:
    """Most rows that are tried are impossible. Support never depends on a row's requests."""
    settings = [name for name in axes if name not in ("batch", "shared", "page_order")]
    answers: dict[tuple[Any, ...], bool] = {}

    def is_possible(row: dict[str, Any]) -> bool:
        if (key := (id(row["module"]), *map(row.get, settings))) not in answers:
            case = build(row)
            # Allowing more would draw other rows, and so change the ids of old cases.
            is_large = case.backend == "trtllm-gen" and case.page_size not in TRTLLM_SMALL_PAGES
            answers[key] = is_supported(case, gpu) and not is_large
        return answers[key] and not (row.get("shared") and not _longest_prefix(row["batch"]))

    return is_possible


def modules_for(api: Api, backend: str, gpu: GpuTarget, tier: str) -> list[dict[str, Any]]:
    """Lists a backend's modules. If it lacks a window or a soft cap, that setting is dropped."""
    modules = []
    for module in geometry.modules(gpu, tier):
        plain = make(api, backend, ((1,), (1,)), HEADS[0], **module)
        choices: list[dict[str, Any]] = [{}, {"soft_cap": None}, {"window": None}]
        for dropped in choices:
            if is_supported(dataclasses.replace(plain, **dropped), gpu):
                modules.append({**module, **dropped})
                break
    return modules


def _module_order(case: AttentionCase) -> tuple[Any, ...]:
    return case.dtype, case.head_size, case.window or 0, case.soft_cap or 0


def prefill_batches(tier: str) -> tuple[Batch, ...]:
    return geometry.PREFILL_BATCHES + (geometry.LONGEST_PREFILL_BATCHES if tier == "full" else ())


def decode_batches(tier: str) -> list[Batch]:
    contexts = [*geometry.DECODE_CONTEXTS, *([(geometry.LONGEST,)] if tier == "full" else [])]
    return [((1,) * len(lengths), lengths) for lengths in contexts]


@sweep
def lengths(gpu: GpuTarget, tier: str) -> Iterator[AttentionCase]:
    contexts = (*LENGTHS, *([geometry.LONGEST] if tier == "full" else []))
    module = geometry.usual_module(gpu)
    for backend in prefill_backends(gpu):
        grid = itertools.product(contexts, (1, 17, 512), PAGE_SIZES, HEADS)
        for keys, queries, page_size, heads in grid:
            batch = ((min(queries, keys),), (keys,))
            yield make("paged_prefill", backend, batch, heads, page_size=page_size, **module)
        for tokens, heads in itertools.product(contexts[3:], HEADS[:2]):
            yield make("paged_prefill", backend, ((tokens,), (tokens,)), heads, **module)


@sweep
def edges(gpu: GpuTarget, tier: str) -> Iterator[AttentionCase]:
    module = geometry.usual_module(gpu)
    for backend in prefill_backends(gpu):
        heads_in_turn = itertools.cycle(HEADS)
        for page_size in PAGE_SIZES:
            for keys in either_side(page_size, 2 * page_size, *TILES):
                for queries in (1, keys):
                    batch = ((queries,), (keys,))
                    heads = next(heads_in_turn)
                    yield make(
                        "paged_prefill", backend, batch, heads, page_size=page_size, **module
                    )
        # FA2 packs the query heads of a group into its tiles, which moves their edges.
        for heads in HEADS:
            group = heads[0] // heads[1]
            for queries in either_side(*TILES, *(tile // group for tile in TILES)):
                yield make("paged_prefill", backend, ((queries,), (1000,)), heads, **module)


@sweep
def large_pages(gpu: GpuTarget, tier: str) -> Iterator[AttentionCase]:
    modules = geometry.modules(gpu, "quick")[: None if tier == "full" else 1]
    all_heads = HEADS if tier == "full" else HEADS[:1]
    for page_size, module, heads in itertools.product(
        geometry.LARGE_PAGE_SIZES, modules, all_heads
    ):
        prefill, decode = geometry.across_a_page(page_size)
        options = {"page_size": page_size, "page_order": "shuffled", **module}
        for backend in prefill_backends(gpu):
            yield make("paged_prefill", backend, prefill, heads, **options)
        for backend in decode_backends(gpu):
            if backend != "cuda-core":  # vLLM always decodes on tensor cores
                yield make("batch_decode", backend, decode, heads, **options)


@sweep
def like_vllm(gpu: GpuTarget, tier: str) -> Iterator[AttentionCase]:
    """Unlike the cases through vLLM, these reach FA2 in both layouts and with an fp8 cache."""
    prefill, decode = geometry.SMALL_BATCHES[:2]
    for module, layout in itertools.product(geometry.modules(gpu, tier), LAYOUTS):
        options = {"like_vllm": True, "layout": layout, "page_order": "shuffled", **module}
        yield make("paged_prefill", "fa2", prefill, (4, 2), **options)
        yield make("batch_decode", "fa2", decode, (4, 2), **options)


@sweep
def paged_prefill(gpu: GpuTarget, tier: str) -> Iterator[AttentionCase]:
    axes = {"batch": prefill_batches(tier), "cuda_graph": (False, True)}
    return combine("paged_prefill", prefill_backends(gpu), gpu, tier, **axes)


@sweep
def ragged_prefill(gpu: GpuTarget, tier: str) -> Iterator[AttentionCase]:
    axes = {"batch": prefill_batches(tier), "cuda_graph": (False, True)}
    return combine("ragged_prefill", prefill_backends(gpu), gpu, tier, **axes)


@sweep
def cutlass_prefill(gpu: GpuTarget, tier: str) -> Iterator[AttentionCase]:
    """Its kernel takes a minute to compile. A block has 256 queries, and takes 128 keys a time."""
    if tier == "quick" or gpu.capability[0] != 10:
        return
    edges = (((127, 129), (127, 129)), ((256, 257), (384, 385)), ((600,), (1000,)))
    shape: dict[str, Any] = {"query_heads": 4, "kv_heads": 2, "layout": "NHD"}
    for batch in (*geometry.SMALL_BATCHES, *edges, *geometry.PREFILL_BATCHES):
        yield AttentionCase("ragged_prefill", "cutlass", *batch, **shape)
    kinds: tuple[Any, ...] = geometry.LOGITS
    for logits in kinds:
        yield AttentionCase("ragged_prefill", "cutlass", *edges[1], logits=logits, **shape)


@sweep
def small_prefills(gpu: GpuTarget, tier: str) -> Iterator[AttentionCase]:
    axes = {"batch": geometry.SMALL_BATCHES, "cuda_graph": (False, True)}
    yield from combine("paged_prefill", prefill_backends(gpu), gpu, tier, **axes)
    yield from combine("ragged_prefill", prefill_backends(gpu), gpu, tier, **axes)


@sweep
def small_decodes(gpu: GpuTarget, tier: str) -> Iterator[AttentionCase]:
    batches = [batch for batch in geometry.SMALL_BATCHES if max(batch[0]) == 1]
    axes = {"batch": batches, "cuda_graph": (False, True)}
    return combine("batch_decode", decode_backends(gpu), gpu, tier, **axes)


@sweep
def hard_softmax(gpu: GpuTarget, tier: str) -> Iterator[AttentionCase]:
    prefill, decode = ((33, 1, 5), (129, 700, 64)), ((1, 1), (129, 2049))
    calls: list[tuple[Api, str, Batch]] = [
        *(("paged_prefill", backend, prefill) for backend in prefill_backends(gpu)),
        *(("batch_decode", backend, decode) for backend in decode_backends(gpu)),
        ("ragged_prefill", "fa2", prefill),
        ("cascade", "auto", ((1, 17), (257, 305))),
    ]
    for api, backend, batch in calls:
        layout = "NHD" if api == "ragged_prefill" else "HND"
        options: dict[str, Any] = {"heads": (8, 2), "layout": layout}
        for module in modules_for(api, backend, gpu, tier):
            for logits in geometry.LOGITS:
                shared = api == "cascade"
                yield make(api, backend, batch, shared=shared, logits=logits, **options, **module)


@sweep
def masked_rows(gpu: GpuTarget, tier: str) -> Iterator[AttentionCase]:
    module = geometry.usual_module(gpu)
    for batch in (((5,), (2,)), ((200, 3), (17, 300))):
        for heads in HEADS[:3]:
            yield make("paged_prefill", "fa2", batch, heads, **module)
            yield make("ragged_prefill", "fa2", batch, heads, **module)


@sweep
def cascade(gpu: GpuTarget, tier: str) -> Iterator[AttentionCase]:
    prefixes = (256, 4096, 65536, *([geometry.LONGEST] if tier == "full" else []))
    batches = [
        (queries, tuple(prefix + 40 * index + count for index, count in enumerate(queries)))
        for prefix in prefixes
        for queries in ((1,) * 8, (64,) * 8, (1, 300))
    ]
    # The wrapper has no choice of backend.
    axes = {"batch": batches, "shared": (True,), "cuda_graph": (False, True)}
    return combine("cascade", ["auto"], gpu, tier, **axes)


@sweep
def batch_decode(gpu: GpuTarget, tier: str) -> Iterator[AttentionCase]:
    axes = {"batch": decode_batches(tier), "cuda_graph": (False, True)}
    return combine("batch_decode", decode_backends(gpu), gpu, tier, **axes)


@sweep
def speculative_decode(gpu: GpuTarget, tier: str) -> Iterator[AttentionCase]:
    batches = [((queries,) * 3, (17, 130, 600)) for queries in (2, 5)]
    return combine("batch_decode", ["fa2"], gpu, tier, batch=batches, page_size=(1, 16))


@sweep
def single_decode(gpu: GpuTarget, tier: str) -> Iterator[AttentionCase]:
    contexts = (*LENGTHS, *either_side(256), *([geometry.LONGEST] if tier == "full" else []))
    batches = [((1,), (keys,)) for keys in contexts]
    backends = decode_backends(gpu) if tier == "full" else ["cuda-core"]
    return combine("single_decode", backends, gpu, tier, batch=batches)
