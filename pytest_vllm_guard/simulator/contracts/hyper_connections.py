"""Has the contracts of the kernels that mix several residual streams, as DeepSeek V4's do.

Most are written in TileLang. The streams are [tokens, streams, width].
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pytest_vllm_guard.simulator.contracts.contract import Contract
from pytest_vllm_guard.simulator.contracts.multiplying import product
from pytest_vllm_guard.simulator.contracts.norms import rms_normed
from pytest_vllm_guard.simulator.torch.shadows import widened


def _project(_: object, x: Tensor, fn: Tensor, out: Tensor, sqrsum: Tensor) -> None:
    """Whoever reads the results sums their splits, so the first may have it all."""
    out.zero_()[0] = product(x, fn)
    sqrsum.zero_()[0] = widened(x).square().sum(-1)


def _gated(streams: Tensor, gates: Tensor, eps: float) -> Tensor:
    return ((gates.sigmoid() + eps)[..., None] * widened(streams)).sum(1)


def _before_a_layer(
    _: object,
    gemm_out_mul: Tensor,
    gemm_out_sqrsum: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    residual: Tensor,
    post_mix: Tensor,
    comb_mix: Tensor,
    layer_input: Tensor,
    rms_eps: float,
    hc_pre_eps: float,
    hc_sinkhorn_eps: float,
    hc_post_mult_value: float,
    sinkhorn_repeat: int,
    residual_out: Tensor | None,
    norm_weight: Tensor | None,
    norm_eps: float,
) -> None:
    """The first layer has one stream, which it copies to them all."""
    count, mean_square = post_mix.shape[1], gemm_out_sqrsum.sum(0) / residual[0].numel()
    streams = residual if residual_out is None else residual_out.copy_(residual[:, None])
    sizes = [count, count, count * count]
    scales = hc_scale.repeat_interleave(torch.tensor(sizes, device="cpu"))
    mixes = gemm_out_mul.sum(0) * (mean_square + rms_eps).rsqrt()[:, None] * scales + hc_base
    before, after, among = mixes.split(sizes, 1)
    post_mix.copy_(after.sigmoid() * hc_post_mult_value)
    among = among.unflatten(1, (count, count)).softmax(-1) + hc_sinkhorn_eps
    for turn in range(2 * sinkhorn_repeat - 1):
        among = among / (among.sum(1 + turn % 2, keepdim=True) + hc_sinkhorn_eps)
    comb_mix.copy_(among.flatten(1))
    rows = _gated(streams, before, hc_pre_eps)
    layer_input.copy_(rows if norm_weight is None else rms_normed(rows, norm_weight, norm_eps))


def _after_a_layer(
    _: object,
    comb_mix: Tensor,
    residual: Tensor,
    post_mix: Tensor,
    layer_input: Tensor,
    out: Tensor,
) -> None:
    mixed = widened(comb_mix).mT @ widened(residual)
    out.copy_(mixed + post_mix[..., None] * widened(layer_input)[:, None])


def _between_layers(
    results: Sequence[Tensor],
    comb_mix: Tensor,
    residual_in: Tensor,
    post_mix: Tensor,
    x_in: Tensor,
    weight_t: Tensor,
) -> None:
    products, squares, streams = results
    _after_a_layer(None, comb_mix, residual_in, post_mix, x_in, streams)
    _project(None, streams.flatten(1), weight_t.flatten(1), products, squares)


def _before_the_head(
    _: object,
    residual: Tensor,
    fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    out: Tensor,
    rms_eps: float,
    hc_eps: float,
) -> None:
    rows = widened(residual.flatten(1))
    gates = product(torch.rms_norm(rows, rows.shape[1:], eps=rms_eps), fn) * hc_scale + hc_base
    out.copy_(_gated(residual, gates, hc_eps))


def _contract(name: str, seam: str, work: Callable[..., None]) -> Contract:
    sizes = ("self", "hidden_size", "hc_mult", "hc_mult3", "num_split")
    return Contract(f"the streams' mix {name}", "other", seam, work, "", tuning=sizes)


CONTRACTS = (
    _contract("in DeepGEMM", "contracts_sparse.projection", _project),
    _contract("before a layer", "contracts_sparse.before_a_layer", _before_a_layer),
    _contract("after a layer", "contracts_sparse.after_a_layer", _after_a_layer),
    _contract("between layers", "contracts_sparse.between_layers", _between_layers),
    _contract("before the head", "contracts_sparse.before_the_head", _before_the_head),
)
