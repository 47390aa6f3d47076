"""How each tool saves an encoded weight: the names, types and packing of its tensors."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from pytest_vllm_guard.formats.encoding import Encoded
from pytest_vllm_guard.formats.grids import FP4_MAGNITUDES
from pytest_vllm_guard.formats.schemes import ALL, unknown

Tensors = dict[str, torch.Tensor]
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
_INPUT_ZERO_POINT = -9


def _words(signed: torch.Tensor, number: str, order: list[int] | None = None) -> torch.Tensor:
    """Packs each row into 32-bit words, lowest bits first, with zero in the range's middle."""
    bits = int(number.removeprefix("int"))
    if signed.shape[1] % (32 // bits):
        raise unknown(f"{signed.shape[1]} values of {number} in a row, which fill no whole words")
    fields = (signed.long() + 2 ** (bits - 1)).reshape(len(signed), -1, 32 // bits)
    if order:
        fields = fields[..., order]
    return (fields << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def fp4_pairs(codes: torch.Tensor) -> torch.Tensor:
    """The first of two neighbours is in a byte's low half."""
    magnitudes = torch.bucketize(codes.abs().contiguous(), torch.tensor(FP4_MAGNITUDES))
    nibbles = magnitudes + 8 * (codes < 0)
    return (nibbles[:, 0::2] + 16 * nibbles[:, 1::2]).to(torch.uint8)


def _as_fp8(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.float8_e4m3fn)


def _input_scale(weight: Encoded) -> Tensors:
    return {"input_scale": torch.tensor(weight.input_scale)} if weight.input_scale else {}


def _fp8(weight: Encoded) -> Tensors:
    saved = {"weight": _as_fp8(weight.codes), "weight_scale": weight.scales.squeeze()}
    return saved | _input_scale(weight)


def _fp8_block(weight: Encoded) -> Tensors:
    return {"weight": _as_fp8(weight.codes), "weight_scale_inv": weight.scales}


def _modelopt_nvfp4(weight: Encoded) -> Tensors:
    return _input_scale(weight) | {
        "weight": fp4_pairs(weight.codes),
        "weight_scale": _as_fp8(weight.scales),
        "weight_scale_2": torch.tensor(weight.overall),
    }


def _compressed_scales(weight: Encoded) -> Tensors:
    scales = weight.scales.flatten() if weight.scheme.block == (ALL, ALL) else weight.scales
    return {"weight_scale": scales.to(weight.dtype)}


def _compressed(weight: Encoded) -> Tensors:
    kind = torch.float8_e4m3fn if weight.scheme.number == "fp8" else torch.int8
    saved = {"weight": weight.codes.to(kind)} | _compressed_scales(weight)
    if weight.input_scale:
        saved["input_scale"] = torch.tensor([weight.input_scale], dtype=weight.dtype)
        if not weight.scheme.symmetric_inputs:
            saved["input_zero_point"] = torch.tensor([_INPUT_ZERO_POINT], dtype=torch.int8)
    return saved


def _compressed_packed(weight: Encoded) -> Tensors:
    saved = _compressed_scales(weight) | {
        "weight_packed": _words(weight.codes, weight.scheme.number),
        "weight_shape": torch.tensor(weight.codes.shape),
    }
    if not weight.scheme.symmetric:
        saved["weight_zero_point"] = _words(weight.zeros.T, weight.scheme.number).T
    if weight.scheme.shuffled_groups:
        saved["weight_g_idx"] = weight.groups.int()
    return saved


def _compressed_nvfp4(weight: Encoded) -> Tensors:
    """Its overall scales are the inverses of ModelOpt's."""
    saved = {
        "weight_packed": fp4_pairs(weight.codes),
        "weight_scale": _as_fp8(weight.scales),
        "weight_global_scale": torch.tensor([1 / weight.overall]),
    }
    if weight.input_scale:
        saved["input_global_scale"] = torch.tensor([1 / weight.input_scale])
    return saved


def _awq(weight: Encoded) -> Tensors:
    return {
        "qweight": _words(weight.codes.T, "int4", _AWQ_ORDER),
        "qzeros": _words(weight.zeros.T, "int4", _AWQ_ORDER),
        "scales": weight.scales.T.half(),
    }


def _gptq(weight: Encoded, zeros_less: int) -> Tensors:
    return {
        "qweight": _words(weight.codes, weight.scheme.number).T,
        "qzeros": _words(weight.zeros.T - zeros_less, weight.scheme.number),
        "scales": weight.scales.T.half(),
        "g_idx": weight.groups.int(),
    }


def _mxfp4(weight: Encoded) -> Tensors:
    """A scale is saved as float32's exponent field."""
    return {
        "blocks": fp4_pairs(weight.codes).reshape(*weight.scales.shape, -1),
        "scales": (weight.scales.view(torch.int32) >> 23).to(torch.uint8),
    }


def _fp4_by_expert(weight: Encoded) -> Tensors:
    return {"weight": fp4_pairs(weight.codes).view(torch.int8), "scale": weight.scales}


LAYOUTS: dict[str, Callable[[Encoded], Tensors]] = {
    "fp8": _fp8,
    "fp8_block": _fp8_block,
    "modelopt_nvfp4": _modelopt_nvfp4,
    "compressed": _compressed,
    "compressed_packed": _compressed_packed,
    "compressed_nvfp4": _compressed_nvfp4,
    "awq": _awq,
    "gptq": partial(_gptq, zeros_less=1),
    "gptq_v2": partial(_gptq, zeros_less=0),
    "mxfp4": _mxfp4,
    "fp4_by_expert": _fp4_by_expert,
}
