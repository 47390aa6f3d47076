"""Gives FlashInfer's attention the kernel suite's plan and launch audits while an engine serves."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.errors import HarnessError
from pytest_vllm_guard.datatypes.cases import AttentionCase
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.kernels.attention.inputs import Inputs, PagedRequests
from pytest_vllm_guard.kernels.attention.launch_audit import audit_launches
from pytest_vllm_guard.kernels.attention.plan_audit import audit_plan
from pytest_vllm_guard.kernels.attention.plans import Plan
from pytest_vllm_guard.kernels.gpu import Gpu
from pytest_vllm_guard.seams.signatures import recognising
from pytest_vllm_guard.simulator.cuda import ledger, log, runtime


def begin(executor: Any, gpu: GpuTarget, journal: Journal) -> None:
    is_named = "FLASHINFER" in journal.found.backends.get("attention", ())
    executor.collective_rpc(_begin_in_a_worker, args=(gpu, journal, is_named))


def _begin_in_a_worker(worker: Any, gpu: GpuTarget, journal: Journal, is_named: bool) -> None:
    """Other backends use this one's classes too. If its module has moved, the name still shows."""
    if is_named or "vllm.v1.attention.backends.flashinfer" in sys.modules:
        auditor = _Auditor(worker.vllm_config, Gpu(gpu), journal)
        with auditor.noting_gaps():
            seams.around("engine.flashinfer_plans", auditor.building)
            if gpu.simulated:
                seams.around("engine.flashinfer_launches", auditor.running)


class _Planned(NamedTuple):
    metadata: Any
    case: AttentionCase
    plans: list[Plan]


class _Auditor:
    def __init__(self, config: Any, gpu: Gpu, journal: Journal) -> None:
        self._layers = config.compilation_config.static_forward_context
        self._gpu, self._journal = gpu, journal
        self._unlaunched: dict[Any, _Planned] = {}
        """This has each builder's last plans until a layer runs them. In a replay, none does."""

    def building(
        self,
        build: Callable[..., Any],
        builder: Any,
        common_prefix_len: int,
        common_attn_metadata: Any,
        *rest: Any,
        **more: Any,
    ) -> Any:
        self._unlaunched.pop(builder, None)
        metadata = build(builder, common_prefix_len, common_attn_metadata, *rest, **more)
        with self.noting_gaps():
            planned = self._read(builder, common_prefix_len, common_attn_metadata, metadata)
            self._journal.note_check("plan")
            for plan in planned.plans:
                audit_plan(planned.case, plan)
            self._unlaunched[builder] = planned
        return metadata

    def running(self, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        planned = self._take_planned({*map(id, (*arguments, *options.values()))})
        if not planned:
            return forward(*arguments, **options)
        counted, launched = ledger.count_launches(), runtime.count_launches()
        with log.watching_launches() as launches:
            result = forward(*arguments, **options)
        # A launcher that is not built launches nothing, and has reported that gap itself.
        if ledger.count_launches() - counted == runtime.count_launches() - launched:
            seen = tuple(each for each in launches if "/libtorch_" not in each.library)
            with self.noting_gaps():
                self._journal.note_check("launches")
                audit_launches(planned.case, planned.plans, log.DeviceLog(seen))
        return result

    def _take_planned(self, arguments: set[int]) -> _Planned | None:
        for builder, planned in self._unlaunched.items():
            if id(planned.metadata) in arguments:
                return self._unlaunched.pop(builder)
        return None

    def _read(self, builder: Any, prefix: int, batch: Any, metadata: Any) -> _Planned:
        # This imports FlashInfer, which a deployment with another backend need not have.
        from pytest_vllm_guard.kernels.attention.vllm_plans import BuiltStep, read_plans

        if getattr(builder, "dcp_world_size", 1) > 1:
            raise NotChecked("we cannot read the plans of decode context parallelism")
        graph_size = _graph_size(metadata)
        table = self._table_of(builder, prefix, batch, metadata, graph_size)
        inputs = Inputs(table.case, self._gpu)
        step = BuiltStep(inputs, table, bool(graph_size), batch.num_reqs, metadata)
        return _Planned(metadata, table.case, read_plans(step))

    def _table_of(
        self, builder: Any, prefix: int, batch: Any, metadata: Any, graph_size: int
    ) -> PagedRequests:
        """Reads the step from the device. With drafts, the host's lengths are only upper bounds."""
        read, count, page_size = self._gpu.read, batch.num_reqs, builder.kv_cache_spec.block_size
        queries = np.diff(read(batch.query_start_loc)[: count + 1])
        keys = read(batch.seq_lens)[:count]
        counts = -(-keys // page_size)
        rows = read(batch.block_table_tensor[:count, : int(counts.max())])
        pages = tuple(row[:used].copy() for row, used in zip(rows, counts, strict=True))
        # Padding among the decodes has rows that nobody reads.
        if decodes := metadata.num_decodes:
            queries[:decodes][keys[:decodes] == 0] = metadata.num_decode_tokens // decodes
        padding = max(graph_size - count, 0)  # an older builder adds it by itself
        # A builder may plan with the model's heads for a layer that has others.
        names = getattr(builder, "layer_names", None)
        query_heads = self._layers[names[0]].num_heads if names else builder.num_qo_heads
        case = AttentionCase(
            "paged_prefill",
            "auto",
            (*queries.tolist(), *[1] * padding),
            (*keys.tolist(), *[0] * padding),
            head_size=builder.kv_cache_spec.head_size,
            query_heads=query_heads,
            kv_heads=builder.kv_cache_spec.num_kv_heads,
            shared_prefix=prefix,
            window=builder.window_left if builder.window_left >= 0 else None,
        )
        return PagedRequests(case, page_size, (*pages, *[pages[0][:0]] * padding))

    @contextlib.contextmanager
    def noting_gaps(self) -> Iterator[None]:
        """The engine goes on, since nothing that it does depends on an audit."""
        try:
            with recognising():
                yield
        except (HarnessError, NotChecked) as error:
            text = f"FlashInfer's attention could not be audited: {error}"
            self._journal.add_gap(text, "unaudited")


def _graph_size(metadata: Any) -> int:
    """Counts the requests for which a graph's decode wrapper has planned, if the step has one."""
    if hasattr(metadata, "decode"):
        wrapper = getattr(metadata.decode, "wrapper", None)
    else:
        wrapper = metadata.decode_wrapper
    return int(wrapper._fixed_batch_size) if wrapper and wrapper.is_cuda_graph_enabled else 0
