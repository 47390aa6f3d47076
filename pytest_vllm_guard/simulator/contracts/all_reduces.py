"""Has the contracts of the collectives whose kernels read and write other ranks' memory.

Each kind spins on flags of its own, so it meets only its own kind on the other ranks.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from pytest_vllm_guard import seams
from pytest_vllm_guard.simulator.contracts.contract import Contract, require
from pytest_vllm_guard.simulator.contracts.norms import rms_normed
from pytest_vllm_guard.simulator.cuda import execution
from pytest_vllm_guard.simulator.ranks import calls, groups, link
from pytest_vllm_guard.simulator.ranks.moving import bytes_of, reduced
from pytest_vllm_guard.simulator.torch.shadows import to_fp8, widened

_FUSED = "FlashInfer's all-reduce"
# These are FlashInfer's numbers for its patterns.
_SUM, _NORM, _NORM_TO_FP8, _NORM_AND_FP8 = 0, 1, 2, 4

_groups: dict[int, Any] = {}
"""The key is the address of a custom all-reduce, or the id of FlashInfer's workspace."""


def install_in_vllm(_custom_all_reduce: ModuleType) -> None:
    def made(make: Callable[..., None], new: Any, *arguments: Any, **options: Any) -> None:
        make(new, *arguments, **options)
        if not new.disabled:
            _groups[new._ptr] = new.group

    seams.around("ranks.custom_group", made)


def install_in_flashinfer(_comm: ModuleType) -> None:
    def made(make: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with execution.paused():  # its kernels only set the flags
            workspace = make(*arguments, **options)
        _groups[id(workspace)] = getattr(options.get("comm_backend"), "_group", None)
        return workspace

    seams.around("ranks.fused_group", made)


def _exchanged(name: str, group: Any, tensor: Tensor, how: str | None) -> list[bytes]:
    group = group or torch.distributed.group.WORLD
    line, terms = (groups.name_of(group), name), calls.terms_of(tensor.nbytes, tensor.dtype, how)
    everyone = tuple(range(group.size()))
    call = calls.Call(line, group.rank(), group.size(), name, terms, bytes_of(tensor), everyone)
    return link.meet(call)[0]


def _summed(name: str, group: Any, tensor: Tensor, how: str = "sum") -> Tensor:
    if not tensor.numel():
        raise NotImplementedError("its input is empty")
    return reduced(_exchanged(name, group, tensor, how), tensor.dtype).view(tensor.shape)


def _dense(tensor: Tensor) -> Tensor:
    """vLLM's kernels take a tensor's memory in its order, whatever the strides are."""
    return tensor.as_strided((tensor.numel(),), (1,))


def _custom_sum(_: None, fa: int, inp: Tensor, out: Tensor) -> None:
    _dense(out).copy_(_summed("vLLM's custom all-reduce", _groups[fa], _dense(inp)))


def _custom_scatter(_: None, fa: int, inp: Tensor, out: Tensor) -> None:
    whole = _summed("vLLM's custom reduce-scatter", _groups[fa], _dense(inp))
    _dense(out).copy_(whole.view(_groups[fa].size(), -1)[_groups[fa].rank()])


def _custom_gather(_: None, fa: int, inp: Tensor, out: Tensor) -> None:
    pieces = _exchanged("vLLM's custom all-gather", _groups[fa], _dense(inp), None)
    _dense(out).copy_(torch.frombuffer(bytearray().join(pieces), dtype=out.dtype))


def _symmetric_sum(_: Tensor, input: Tensor, reduce_op: str, group_name: str) -> None:
    require(reduce_op == "sum", f"it can only sum, and was asked for {reduce_op}")
    group = seams.get("ranks.group_by_name")(group_name)
    input.copy_(_summed("torch's symmetric all-reduce", group, input))


def _fused(
    result: Tensor,
    input: Tensor,
    workspace: Any,
    pattern: int,
    output: Tensor | None,
    residual_in: Tensor | None,
    residual_out: Tensor | None,
    norm_out: Tensor | None,
    quant_out: Tensor | None,
    scale_out: Tensor | None,
    rms_gamma: Tensor | None,
    rms_eps: float,
    scale_factor: Tensor | float | None,
    weight_bias: float = 0.0,
) -> None:
    rows = _summed(_FUSED, _groups[id(workspace)], input, f"sum, in pattern {pattern}")
    if pattern == _SUM:
        result.copy_(rows)
        return
    if pattern not in (_NORM, _NORM_TO_FP8, _NORM_AND_FP8):
        raise NotImplementedError(f"its pattern is {pattern}")
    if residual_in is None or rms_gamma is None:
        raise NotImplementedError("it has no residual or no weight")
    require(
        (residual_in.shape, rms_gamma.shape) == (input.shape, input.shape[1:]),
        f"the residual is {list(residual_in.shape)} and the weight {list(rms_gamma.shape)}, "
        f"for an input of {list(input.shape)}",
    )
    require(
        residual_in.dtype == rms_gamma.dtype == input.dtype,
        f"it reads a residual of {residual_in.dtype} and a weight of {rms_gamma.dtype} "
        f"as {input.dtype}",
    )
    rows = rows + residual_in
    normed = rms_normed(rows, widened(rms_gamma) + weight_bias, rms_eps)
    if residual_out is not None:
        residual_out.copy_(rows)
    if pattern != _NORM_TO_FP8:
        (result if norm_out is None else norm_out).copy_(normed)
    if pattern != _NORM:
        scale = 1.0 if scale_factor is None else scale_factor
        (result if quant_out is None else quant_out).copy_(to_fp8(normed / scale))


def _custom(kind: str, seam: str, work: Callable[..., None]) -> Contract:
    buffers = ("reg_buffer", "local_buffer", "multicast_buffer", "epoch_buffer")
    tuning = (*buffers, "reg_buffer_sz_bytes", "stage_sz_bytes", "block_limit")
    return Contract(f"vLLM's {kind}", "collectives", seam, work, "", tuning=tuning)


CONTRACTS = (
    _custom("custom all-reduce", "contracts_ranks.custom_sum", _custom_sum),
    _custom("custom all-gather", "contracts_ranks.custom_gather", _custom_gather),
    _custom("custom reduce-scatter", "contracts_ranks.custom_scatter", _custom_scatter),
    _custom("Lamport all-gather", "contracts_ranks.lamport_gather", _custom_gather),
    _custom("Lamport reduce-scatter", "contracts_ranks.lamport_scatter", _custom_scatter),
    _custom("multicast reduce-scatter", "contracts_ranks.multicast_scatter", _custom_scatter),
    *(
        Contract(
            f"torch's {name.strip('_')}",
            "collectives",
            "ranks.shared_sums",
            _symmetric_sum,
            "",
            operation=f"symm_mem::{name}",
        )
        for name in seams.table()["ranks.shared_sums"].names
    ),
    Contract(
        _FUSED,
        "collectives",
        "contracts_ranks.fused_sum",
        _fused,
        "",
        tuning=(
            *("launch_with_pdl", "trigger_completion_at_end"),
            *("use_oneshot", "fp32_acc", "layout_code"),
        ),
    ),
)
