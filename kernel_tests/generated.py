"""Draws random geometries, to reach shapes that the fixed sweeps miss."""

from __future__ import annotations

import random
from collections.abc import Iterator

from pytest_vllm_guard.datatypes.cases import UNPAGED_APIS, Api, AttentionCase
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.kernels.attention.flashinfer_support import decode_backends, prefill_backends

from . import geometry
from .sweeps import make, modules_for, sweep

_EXAMPLES = {"quick": 100, "full": 3000}
_GROUP_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32)
_PAGE_SIZES = (1, 2, 5, 8, 16, 17, 32, 48, 64, 128, 256)


@sweep
def geometries(
    gpu: GpuTarget, tier: str, seed: int, examples: int | None
) -> Iterator[AttentionCase]:
    """Draws cases that use only the modules which the other sweeps compile."""
    calls: list[tuple[Api, str]] = [
        *(("paged_prefill", backend) for backend in prefill_backends(gpu) * 2),
        *(("ragged_prefill", backend) for backend in prefill_backends(gpu)),
        *(("batch_decode", backend) for backend in decode_backends(gpu)),
        ("cascade", "auto"),
    ]
    calls = [call for call in calls if call[1] != "trtllm-gen"]  # it has few page sizes
    chance = random.Random(seed)
    for _ in range(examples or _EXAMPLES[tier]):
        api, backend = chance.choice(calls)
        module = chance.choice(modules_for(api, backend, gpu, tier))
        yield _draw(chance, api, backend, module)


def _draw(
    chance: random.Random, api: Api, backend: str, module: dict[str, object]
) -> AttentionCase:
    most_queries = 1 if api == "batch_decode" else chance.choice((1, 4, 16, 150))
    queries = tuple(chance.randint(1, most_queries) for _ in range(chance.randint(1, 5)))
    page_size = 16 if api in UNPAGED_APIS else chance.choice(_PAGE_SIZES)
    if api == "cascade":
        queries += (1,)
    prefix = page_size * chance.randint(1, 3) if api == "cascade" else 0
    keys = tuple(prefix + count + int(2 ** chance.uniform(0, 11)) - 1 for count in queries)
    kv_heads = chance.choice((1, 1, 2, 3))
    # CUDA-core decode is built for only a few group sizes.
    group = chance.choice((1, 2, 4, 8) if backend == "cuda-core" else _GROUP_SIZES)
    return make(
        api,
        backend,
        (queries, keys),
        (group * kv_heads, kv_heads),
        shared=api == "cascade",
        page_size=page_size,
        layout=chance.choice(geometry.LAYOUTS),
        page_order="ordered" if api in UNPAGED_APIS else chance.choice(geometry.PAGE_ORDERS),
        cuda_graph=chance.random() < 0.2,
        logits=chance.choice(("normal",) * 5 + geometry.LOGITS),
        **module,
    )
