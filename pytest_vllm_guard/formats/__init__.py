"""Writes plain tensors in a deployment's quantised format.

The packing follows each format's definition, and uses none of the code under test.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, replace

import torch

from pytest_vllm_guard.formats.encoding import drawn, encode, storable
from pytest_vllm_guard.formats.layouts import LAYOUTS, Tensors
from pytest_vllm_guard.formats.naming import family_of, is_never_quantised
from pytest_vllm_guard.formats.rounding import Rounding, place_of
from pytest_vllm_guard.formats.schemes import (
    Format,
    Scheme,
    Settings,
    format_of,
    unknown,
)

_STACKED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")
_KEY_PROJECTION = re.compile(r"(.*?\.(\d+)\.\w+)\.(k|qkv)_proj\.weight")
# FP8 then holds keys up to 112 and values up to 44, at the least.
_LEAST_CACHE_SCALES = {"k": 0.25, "v": 0.1}


@dataclass(frozen=True)
class Quantised:
    tensors: Tensors
    """These are for vLLM's loader."""
    plain: Tensors
    """These have the names that came in. Those that were quantised are in float32."""
    rounding: Rounding


def _matrices(name: str, tensors: Tensors) -> Tensors:
    """Returns views of a tensor's matrices by their modules' names, with a row for each output."""
    tensor, stacked = tensors[name], _STACKED_EXPERTS.fullmatch(name)
    if not stacked:
        module = name.removesuffix(".weight")
        is_weight = module != name and tensor.ndim > 1 and not is_never_quantised(module)
        return {module: tensor} if is_weight else {}
    experts, product = stacked.groups()
    if tensors[f"{experts}.gate_up_proj"].shape[2] != tensors[f"{experts}.down_proj"].shape[1]:
        tensor = tensor.transpose(1, 2)
    parts = ("gate_proj", "up_proj") if product == "gate_up_proj" else (product,)
    return {
        f"{experts}.{number}.{part}": matrix
        for number, expert in enumerate(tensor)
        for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True)
    }


def _schemes(name: str, tensors: Tensors, form: Format) -> dict[str, Scheme]:
    """Returns the scheme of each module that is quantised in a tensor."""
    modules = _matrices(name, tensors)
    schemes = {module: scheme for module in modules if (scheme := form.scheme_of(module))}
    if not schemes:
        return {}
    if _STACKED_EXPERTS.fullmatch(name):
        # Only MXFP4 has a layout for experts with biases, and ModelOpt keeps Llama 4's stacked.
        kept_stacked = form.name == "modelopt" and ".feed_forward." in name
        fits = (f"{name}_bias" in tensors) == (form.name == "mxfp4") and not kept_stacked
    else:
        fits = tensors[name].ndim == 2 and form.name != "mxfp4"
    if not fits or len(schemes) < len(modules):
        raise unknown(f"{name} in the {form.name} format")
    return schemes


def _write_weights(schemes: dict[str, dict[str, Scheme]], result: Quantised) -> None:
    originals = dict(result.tensors)
    families: dict[str, dict[str, float]] = defaultdict(dict)
    for name in schemes:
        result.plain[name] = torch.empty(result.tensors.pop(name).shape)
        for module, matrix in _matrices(name, originals).items():
            families[family_of(module)][module] = float(matrix.abs().max())
    for name, by_module in schemes.items():
        places, stacks = _matrices(name, result.plain), defaultdict(list)
        for module, matrix in _matrices(name, originals).items():
            scheme = by_module[module]
            weight = encode(module, matrix, scheme, families[family_of(module)])
            places[module].copy_(weight.plain)
            for part, saved in LAYOUTS[scheme.layout](weight).items():
                if scheme.layout == "mxfp4":
                    stacks[f"{name}_{part}"].append(saved)
                else:
                    result.tensors[f"{module}.{part}"] = saved.contiguous()
            if scheme.inputs and not module.startswith("mtp."):
                rounder = replace(scheme.inputs, scale=weight.input_scale)
                result.rounding.inputs[place_of(module)] = rounder
        for stack, parts in stacks.items():
            result.tensors[stack] = torch.cat(parts).unflatten(0, (len(originals[name]), -1))


def _write_cache_scales(form: Format, result: Quantised) -> None:
    for name in result.plain:
        found = _KEY_PROJECTION.fullmatch(name)
        if not found or is_never_quantised(name):
            continue
        attention, layer, projection = found.groups()
        scales = {}
        for kind, least in _LEAST_CACHE_SCALES.items():
            holder = attention
            if form.cache_scales == "projections":
                holder += f".{kind if projection == 'k' else projection}_proj"
            scale = storable(least * (1 + drawn(f"{holder}.{kind}_scale")))
            shape = (1,) if form.name == "compressed-tensors" else ()
            result.tensors[f"{holder}.{kind}_scale"] = scale.reshape(shape)
            scales[kind] = float(scale)
        if not name.startswith("mtp."):
            result.rounding.cache_scales[int(layer)] = scales["k"], scales["v"]


def quantise(
    tensors: Tensors, config: Settings, hf_quant_config: Settings | None = None
) -> Quantised:
    """The tensors have the names and the dtype of the model's unquantised checkpoint."""
    result = Quantised(dict(tensors), dict(tensors), Rounding())
    try:
        if not (form := format_of(config, hf_quant_config)):
            return result
        schemes = {name: found for name in tensors if (found := _schemes(name, tensors, form))}
    except (KeyError, TypeError, AttributeError, re.error) as error:
        raise unknown(f"quantisation settings that are malformed ({error!r})") from error
    _write_weights(schemes, result)
    if form.cache_scales:
        _write_cache_scales(form, result)
    return result
