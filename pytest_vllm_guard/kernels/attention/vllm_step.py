"""Describes a case to a metadata builder of vLLM's, as the model runner describes a step."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from vllm.forward_context import set_forward_context

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes.cases import AttentionCase
from pytest_vllm_guard.kernels.attention.inputs import Inputs, PageTable
from pytest_vllm_guard.kernels.attention.vllm_config import settings_for
from pytest_vllm_guard.kernels.attention.vllm_layer import LAYER_NAME, Layer, layer_for
from pytest_vllm_guard.kernels.attention.vllm_plans import BuiltStep
from pytest_vllm_guard.kernels.gpu import Gpu
from pytest_vllm_guard.kernels.vllm_server import describe_step
from pytest_vllm_guard.seams.signatures import call_with_known

_NO_SLOT = -1


@dataclass(frozen=True)
class Step(BuiltStep):
    table: PageTable
    layer: Layer
    slots: torch.Tensor
    """This has the cache row of each query's token, padding included."""

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Within this, a call of the layer runs the step."""
        with (
            self.layer.current(),
            call_with_known(
                set_forward_context,
                "slot_mapping",
                attn_metadata={LAYER_NAME: self.metadata},
                vllm_config=self.layer.config,
                slot_mapping={LAYER_NAME: self.slots},
            ),
        ):
            yield


def build_step(case: AttentionCase, gpu: Gpu, layer: Layer | None = None) -> Step:
    layer = layer or layer_for(settings_for(Inputs(case, gpu)), gpu.device)
    with layer.current():
        builder = layer.new_builder(gpu.device)
    case = _in_the_runners_order(case, builder)
    table = PageTable(case, layer.spec.block_size)
    slots = table.slots(computed_lens(case), case.kv_lens)
    slots = torch.cat([slots, slots.new_full((sum(case.query_lens) - len(slots),), _NO_SLOT)])
    slots = slots.to(gpu.device)
    requests = sum(keys > 0 for keys in case.kv_lens)
    # A server's rows have room for its longest context. FlashAttention 2 and Triton's kernel count
    # on that: they load entries after a request's last page, and do not use them.
    block_table = table.block_table(-(-layer.settings.context_length // table.page_size))
    with layer.current():
        if is_captured := _is_captured(case, builder, layer):
            # A graph's wrapper is planned in full at its capture, and by a shortcut afterwards.
            dummies = dataclasses.replace(case, kv_lens=case.query_lens, shared_prefix=0)
            pages = torch.zeros_like(block_table)
            _build(builder, dummies, pages, torch.full_like(slots, _NO_SLOT), len(case.kv_lens))
            # Until this method came, the runner left it to each builder to pad the requests.
            if seams.find("kernels.padded_step"):
                requests = len(case.kv_lens)
        prefix = _cascade_prefix(builder, table, gpu.device)
        metadata = _build(builder, case, block_table, slots, requests, prefix)
    return Step(Inputs(case, gpu), table, is_captured, requests, metadata, layer, slots)


def computed_lens(case: AttentionCase) -> list[int]:
    """Counts each request's tokens that earlier steps have cached."""
    return [kv and kv - new for new, kv in zip(case.query_lens, case.kv_lens, strict=True)]


def _in_the_runners_order(case: AttentionCase, builder: Any) -> AttentionCase:
    """Puts what the builder takes for decodes first, led by those that have all their drafts."""
    longest_decode = getattr(builder, "reorder_batch_threshold", None) or 1

    def rank(request: tuple[int, int]) -> tuple[bool, ...]:
        queries, keys = request
        return keys == 0, queries > longest_decode, queries <= case.drafts

    requests = sorted(zip(case.query_lens, case.kv_lens, strict=True), key=rank)
    query_lens, kv_lens = zip(*requests, strict=True)
    return dataclasses.replace(case, query_lens=query_lens, kv_lens=kv_lens)


def _is_captured(case: AttentionCase, builder: Any, layer: Layer) -> bool:
    """Whether a graph holds the attention too. If not, the runner pads only the rows around it."""
    if not case.cuda_graph or set(case.query_lens) not in ({1}, {1 + case.drafts}):
        return False
    if hasattr(builder, "get_cudagraph_support"):
        offered = builder.get_cudagraph_support(layer.config, layer.spec)
    else:
        offered = builder.cudagraph_support
    needed = "UNIFORM_BATCH" if case.query_lens[0] > 1 else "UNIFORM_SINGLE_TOKEN_DECODE"
    return bool(offered.value >= type(offered)[needed].value)


def _build(
    builder: Any,
    case: AttentionCase,
    block_table: torch.Tensor,
    slots: torch.Tensor,
    requests: int,
    prefix: int = 0,
) -> Any:
    """Describes the first `requests`."""
    queries, keys = case.query_lens[:requests], case.kv_lens[:requests]
    prefilling = [count > 1 + case.drafts for count in queries]
    batch = describe_step(queries, keys, block_table, slots, prefilling)
    return builder.build(common_prefix_len=prefix, common_attn_metadata=batch)


def _cascade_prefix(builder: Any, table: PageTable, device: torch.device) -> int:
    """The builder decides whether the pages that all requests have computed are worth a cascade."""
    case = table.case
    prefix = min(case.shared_prefix, *computed_lens(case)) // table.page_size * table.page_size
    if not prefix or not (declared := seams.find("kernels.cascade")):
        return 0
    # The builder's own method takes **kwargs; its base class names them.
    decide = functools.wraps(declared)(functools.partial(builder.use_cascade_attention))
    is_worth_it = call_with_known(
        decide,
        "dcp_world_size",
        common_prefix_len=prefix,
        query_lens=np.array(case.query_lens),
        num_query_heads=case.query_heads,
        num_kv_heads=case.kv_heads,
        use_alibi=False,
        use_sliding_window=case.window is not None,
        use_local_attention=False,
        num_sms=torch.cuda.get_device_properties(device).multi_processor_count,
        dcp_world_size=1,
    )
    return prefix if is_worth_it else 0
