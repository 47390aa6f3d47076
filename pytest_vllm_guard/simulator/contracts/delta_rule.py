"""Has the contracts of the gated delta rule. A state is [heads, value size, key size]."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from pytest_vllm_guard.simulator.contracts.attending import require_within, spans_of
from pytest_vllm_guard.simulator.contracts.contract import Contract, require
from pytest_vllm_guard.simulator.contracts.norms import rms_normed
from pytest_vllm_guard.simulator.torch.shadows import widened

_CHUNK = 64
_SKIPPED = -1
_NULL_SLOT = 0
"""vLLM points its padding and its dummy runs at this one."""


class _Slots:
    """Reads and writes the states of one launch, whose sequences run in no order."""

    def __init__(self) -> None:
        self._users: dict[int, set[int]] = {}
        self._written: set[int] = set()

    def read(self, sequence: int, pool: Tensor, slot: int) -> Tensor:
        return widened(self._use(sequence, pool, slot, False)).clone()

    def write(self, sequence: int, pool: Tensor, slot: int, state: Tensor) -> None:
        self._use(sequence, pool, slot, True).copy_(state)

    def _use(self, sequence: int, pool: Tensor, slot: int, writes: bool) -> Tensor:
        require(0 <= slot < len(pool), f"sequence {sequence} would use state {slot} of {len(pool)}")
        address = pool[slot].data_ptr()
        (users := self._users.setdefault(address, set())).add(sequence)
        if writes and slot != _NULL_SLOT:
            self._written.add(address)
        require(
            len(users) == 1 or address not in self._written,
            f"sequences {sorted(users)} would race for state {slot}, which one of them writes",
        )
        return pool[slot]


def _advance(state: Tensor, q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor) -> Tensor:
    """Takes the state through a chunk of [heads, tokens, size] in place, and returns the output.

    Each token's correction depends on those before it, which makes a triangular system.
    """
    logs = gate.double().clamp_min(1e-30).log().cumsum(1)
    since_start, between = logs.exp().to(q.dtype), (logs - logs.mT).exp().tril().to(q.dtype)
    missing = beta * (v - since_start * (k @ state.mT))
    system = beta * between * (k @ k.mT)
    corrections = torch.linalg.solve_triangular(system, missing, upper=False, unitriangular=True)
    out = since_start * (q @ state.mT) + (between * (q @ k.mT)) @ corrections
    state.mul_(since_start[:, -1:]).baddbmm_(corrections.mT, k * between[:, -1, :, None])
    return out


def _chunks(span: range, prefix: int) -> Iterator[slice]:
    """They end at multiples of a chunk in the whole sequence, where checkpoints can fall."""
    ends = range(span.start + _CHUNK - prefix % _CHUNK, span.stop, _CHUNK)
    return itertools.starmap(slice, itertools.pairwise([span.start, *ends, span.stop]))


def _by_head(tokens: Tensor, heads: int) -> Tensor:
    return widened(tokens).repeat_interleave(heads // tokens.shape[1], 1).transpose(0, 1)


def _prefill(
    result: Tensor | Sequence[Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor,
    output: Tensor | None,
    state_checkpoints: Tensor | None = None,
    checkpoint_cu_starts: Tensor | None = None,
    checkpoint_every_n_tokens: int = 0,
    state_indices: Tensor | None = None,
    output_state_indices: Tensor | None = None,
    checkpoint_state_indices: Tensor | None = None,
    prefix_lens: Tensor | None = None,
    output_state: Tensor | None = None,
) -> None:
    output, finals = result if output_final_state else (result, output_state)
    assert isinstance(output, Tensor)
    heads, size = output.shape[1:]
    gates = (q.new_ones(len(q), heads) if each is None else each for each in (g, beta))
    inputs = [_by_head(each, heads) for each in (q, k, v, *(each[..., None] for each in gates))]
    spans, slots = spans_of(cu_seqlens), _Slots()
    sources = range(len(spans)) if state_indices is None else state_indices.tolist()
    targets = sources if output_state_indices is None else output_state_indices.tolist()
    skipped = None if output_state_indices is None else _SKIPPED
    for sequence, span in ((index, span) for index, span in enumerate(spans) if span):
        require_within(sequence, span, len(q))
        if initial_state is None or sources[sequence] == skipped:
            state = inputs[0].new_zeros(heads, size, size)
        else:
            state = slots.read(sequence, initial_state, sources[sequence])
        prefix = 0 if prefix_lens is None else int(prefix_lens[sequence])
        rows = _checkpoint_rows(sequence, checkpoint_cu_starts, checkpoint_state_indices)
        for chunk in _chunks(span, prefix):
            mixed = _advance(state, *(each[:, chunk] for each in inputs))
            output[chunk] = mixed.transpose(0, 1) * (scale or size**-0.5)
            done = prefix + chunk.stop - span.start
            if state_checkpoints is None or done % checkpoint_every_n_tokens:
                continue
            if (row := next(rows)) != _SKIPPED:
                slots.write(sequence, state_checkpoints, row, state)
        if finals is not None and targets[sequence] != skipped:
            slots.write(sequence, finals, targets[sequence], state)


def _checkpoint_rows(sequence: int, starts: Tensor | None, rows: Tensor | None) -> Iterator[int]:
    assert starts is not None  # the launcher demands them, if it takes checkpoints
    for entry in itertools.count(int(starts[sequence])):
        if rows is None:
            yield entry
            continue
        require(
            0 <= entry < rows.numel(),
            f"sequence {sequence} would look up checkpoint {entry} of {rows.numel()}",
        )
        yield int(rows.view(-1)[entry])


def _unit(rows: Tensor) -> Tensor:
    return rows * (rows.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _decode(
    _: None,
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    state_indices: Tensor,
    cu_seqlens: Tensor,
    num_accepted_tokens: Tensor,
    state: Tensor,
    output_gate: Tensor,
    norm_weight: Tensor,
    out: Tensor,
    scale: float,
    norm_eps: float,
    output_gate_activation: str,
) -> None:
    """It goes on from the last accepted token's state, and keeps a state for each new token."""
    heads, size = state.shape[1:3]
    every = mixed_qkv.unflatten(1, (-1, size))
    q, k = (_unit(_by_head(each, heads))[..., None, :] for each in every[:, :-heads].chunk(2, 1))
    v = _by_head(every[:, -heads:], heads)[..., None, :]  # rows multiply faster than columns
    decay = (-A_log.exp() * functional.softplus(widened(a) + dt_bias))[..., None, None].exp()
    beta = widened(b).sigmoid()[..., None, None]
    activate = {"silu": functional.silu, "sigmoid": torch.sigmoid}[output_gate_activation]
    slots = _Slots()
    each = zip(
        spans_of(cu_seqlens), state_indices.tolist(), num_accepted_tokens.tolist(), strict=True
    )
    for sequence, (span, own, accepted) in enumerate(each):
        if not span:
            continue
        require_within(sequence, span, len(out))
        rows = slice(span.start, span.stop)
        if not 0 < accepted <= len(own) or own[accepted - 1] <= _NULL_SLOT or len(span) > len(own):
            out[rows] = 0
            continue
        held = slots.read(sequence, state, own[accepted - 1])
        for token, slot in zip(span, own, strict=False):
            held *= decay[token]
            held.baddbmm_((beta[token] * (v[:, token] - k[:, token] @ held.mT)).mT, k[:, token])
            out[token] = (q[:, token] @ held.mT)[:, 0] * scale
            if slot > _NULL_SLOT:
                slots.write(sequence, state, slot, held)
        normed = rms_normed(out[rows], norm_weight, norm_eps)
        out[rows] = normed * activate(widened(output_gate[rows]))


CONTRACTS = (
    Contract(
        "FlashInfer's gated delta rule",
        "attention",
        "contracts_attention.delta_prefill",
        _prefill,
        "flashinfer:tests/gdn/test_prefill_state_indices.py"
        "::test_prefill_state_indices_matches_packed H=8; "
        "tests/kernels/mamba/test_gdn_prefill_flashinfer.py"
        "::test_flashinfer_checkpoints_export_the_state_at_each_offset",
        tuning=("use_cp", "backend", "_cp_chunk_len", "max_seqlen", "cu_seqlens_cpu"),
    ),
    Contract(
        "vLLM's fused decode of the gated delta rule",
        "attention",
        "contracts_attention.delta_decode",
        _decode,
        "tests/kernels/fla/test_fused_gdn_post_conv.py"
        "::test_fused_gdn_decode_post_conv_mtp_head_ratios impl=cuda",
        operation="_C::fused_gdn_decode_post_conv_mtp",
        tuning=("enable_pdl",),
    ),
)
