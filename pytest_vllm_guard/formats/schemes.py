"""Reads each tool's configuration into the scheme that it gives a module."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.formats.naming import (
    is_head,
    is_named,
    is_within,
    spellings,
)
from pytest_vllm_guard.formats.rounding import TENSOR, Rounder

Settings = dict[str, Any]
ALL = 0


@dataclass(frozen=True)
class Scheme:
    layout: str
    """This is a key of `layouts.LAYOUTS`."""
    number: str
    block: tuple[int, int] = (ALL, ALL)
    """So many rows and columns share a scale."""
    scale_type: str = "float"
    """The others are `power_of_two`, and `fp8` under one more scale for the whole tensor."""
    symmetric: bool = True
    shuffled_groups: bool = False
    inputs: Rounder | None = None
    static_inputs: bool = False
    symmetric_inputs: bool = True


@dataclass(frozen=True)
class Format:
    name: str
    scheme_of: Callable[[str], Scheme | None]
    cache_scales: str | None = None
    """If it has them, the `attention` module holds them, or its `projections` do."""


def unknown(what: str) -> NotChecked:
    return NotChecked(f"We cannot write a checkpoint with {what}.")


_STATIC_FP8 = Scheme("fp8", "fp8", inputs=Rounder("fp8", TENSOR), static_inputs=True)
_NVFP4 = Scheme("modelopt_nvfp4", "fp4", (1, 16), "fp8")
_FP4_EXPERTS = Scheme(
    "fp4_by_expert", "fp4", (1, 32), "power_of_two", inputs=Rounder("fp8", 32, powers_of_two=True)
)
_MODELOPT = {
    "FP8": _STATIC_FP8,
    "W8A16_FP8": Scheme("fp8", "fp8"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", "fp8", (1, ALL), inputs=Rounder("fp8")),
    "NVFP4": replace(_NVFP4, inputs=Rounder("fp4", 16), static_inputs=True),
    "W4A16_NVFP4": _NVFP4,
}
# The keys are the format, and the type of its weights.
_COMPRESSED_LAYOUTS = {
    ("float-quantized", "fp8"): "compressed",
    ("naive-quantized", "fp8"): "compressed",
    ("naive-quantized", "int8"): "compressed",
    ("int-quantized", "int8"): "compressed",
    ("pack-quantized", "int4"): "compressed_packed",
    ("pack-quantized", "int8"): "compressed_packed",
    ("nvfp4-pack-quantized", "fp4"): "compressed_nvfp4",
}


def _fp8(settings: Settings) -> Format:
    experts = settings.get("store_dtype") or settings.get("expert_dtype") or "fp8"
    if experts != "fp8" and settings.get("expert_dtype") != "fp4":
        raise unknown(f"{experts} experts among FP8 weights")
    if settings.get("fmt", "e4m3") != "e4m3":
        raise unknown(f"FP8 weights in {settings['fmt']}")
    if block := settings.get("weight_block_size"):
        exponents = settings.get("scale_fmt") == "ue8m0"
        inputs = Rounder("fp8", block[1], powers_of_two=exponents)
        scale_type = "power_of_two" if exponents else "float"
        scheme = Scheme("fp8_block", "fp8", (block[0], block[1]), scale_type, inputs=inputs)
    elif settings.get("activation_scheme") == "static":
        scheme = _STATIC_FP8
    else:
        scheme = Scheme("fp8", "fp8", inputs=Rounder("fp8"))
    ignored = settings.get("ignored_layers") or settings.get("modules_to_not_convert") or []

    def scheme_of(module: str) -> Scheme | None:
        if is_head(module) or is_within(module, ignored):
            return None
        return _FP4_EXPERTS if experts == "fp4" and ".experts." in module else scheme

    return Format("fp8", scheme_of, "attention" if settings.get("kv_cache_scheme") else None)


def _number(arguments: Settings) -> str:
    kind = "fp" if arguments.get("type") == "float" else "int"
    return f"{kind}{arguments.get('num_bits', 8)}"


def _has_fp8_cache(settings: Settings) -> bool:
    scheme = settings.get("kv_cache_scheme")
    if isinstance(scheme, dict):
        if (strategy := scheme.get("strategy") or "tensor") != "tensor":
            raise unknown(f"the KV cache's scales by {strategy}")
        scheme = _number(scheme)
    number = str(scheme or settings.get("kv_cache_quant_algo") or "none").lower()
    if number not in ("none", "fp8"):
        raise unknown(f"a KV cache in {number}")
    return number == "fp8"


def _compressed_scheme(group: Settings, form: str) -> Scheme:
    weights, form = group["weights"], group.get("format") or form
    number, size = _number(weights), max(weights.get("group_size") or ALL, ALL)
    strategy = weights.get("strategy") or ("group" if size else "tensor")
    blocks = {
        "tensor": (ALL, ALL),
        "channel": (1, ALL),
        "group": (1, size),
        "tensor_group": (1, size),
        "block": weights.get("block_structure"),
    }
    layout, block = _COMPRESSED_LAYOUTS.get((form, number)), blocks.get(strategy)
    symmetric = weights.get("symmetric", True)
    if not layout or not block or not (symmetric or layout == "compressed_packed"):
        kind = "symmetric" if symmetric else "asymmetric"
        raise unknown(f"{form} weights in {kind} {number} by {strategy}")
    rows, columns = map(int, block.split("x")) if isinstance(block, str) else block
    scheme = Scheme(
        layout,
        number,
        (rows, columns),
        "fp8" if number == "fp4" else "float",
        symmetric,
        shuffled_groups=weights.get("actorder") in (True, "group", "dynamic"),
    )
    if not (inputs := group.get("input_activations")):
        return scheme
    if _number(inputs) != number or layout == "compressed_packed":
        raise unknown(f"{form} weights in {number} and activations in {_number(inputs)}")
    static = inputs.get("dynamic") is not True
    return replace(
        scheme,
        inputs=Rounder(number, inputs.get("group_size") or (TENSOR if static else columns)),
        static_inputs=static,
        symmetric_inputs=inputs.get("symmetric", True),
    )


def _compressed(settings: Settings) -> Format:
    if settings.get("transform_config"):
        raise unknown("compressed-tensors' transforms")
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise unknown("compressed-tensors' sparse weights")
    groups = [
        (group["targets"], _compressed_scheme(group, settings.get("format", "dense")))
        for group in (settings.get("config_groups") or {}).values()
        if group.get("weights")
    ]
    if any("Embedding" in targets for targets, _ in groups):
        raise unknown("quantised embeddings")

    def scheme_of(module: str) -> Scheme | None:
        if is_named(module, settings.get("ignore") or []):
            return None
        found = [scheme for targets, scheme in groups if is_named(module, targets)]
        if not is_head(module):
            found += [scheme for targets, scheme in groups if "Linear" in targets]
        return found[0] if found else None

    return Format(
        "compressed-tensors", scheme_of, "attention" if _has_fp8_cache(settings) else None
    )


def _modelopt(settings: Settings) -> Format:
    ignored = settings.get("ignore") or settings.get("exclude_modules") or []
    mixed = str(settings["quant_algo"]).upper() == "MIXED_PRECISION"

    def scheme_of(module: str) -> Scheme | None:
        if is_within(module, ignored):
            return None
        if is_head(module) and not mixed:  # Some releases of vLLM quantise it, and others do not.
            raise unknown("ModelOpt's settings that do not leave out lm_head")
        recipes = [settings]
        if mixed:
            recipes = [
                recipe
                for name, recipe in settings["quantized_layers"].items()
                if any(f"{each}.".startswith(f"{name}.") for each in spellings(module))
            ]
        if not recipes:
            return None
        algorithm = str(recipes[0]["quant_algo"]).upper()
        if algorithm not in _MODELOPT:
            raise unknown(f"ModelOpt's {algorithm}")
        # ModelOpt does not list this module, which it keeps out of NVFP4.
        return None if (module, algorithm) == ("mtp.fc", "NVFP4") else _MODELOPT[algorithm]

    return Format("modelopt", scheme_of, "projections" if _has_fp8_cache(settings) else None)


def _awq(settings: Settings) -> Format:
    bits, version = settings.get("w_bit") or settings["bits"], settings.get("version") or "gemm"
    if (bits, version.lower(), settings.get("zero_point", True)) != (4, "gemm", True):
        raise unknown(f"AWQ other than gemm in 4 bits with zero points ({version}, {bits} bits)")
    size = settings.get("q_group_size") or settings["group_size"]
    scheme = Scheme("awq", "int4", (1, max(size, ALL)), symmetric=False)

    def scheme_of(module: str) -> Scheme | None:
        if is_head(module) and not settings.get("lm_head"):
            return None
        ignored = settings.get("modules_to_not_convert") or []
        return None if any(each in module for each in ignored) else scheme

    return Format("awq", scheme_of)


def _gptq(settings: Settings) -> Format:
    layout = settings.get("checkpoint_format") or "gptq"
    if layout not in ("gptq", "gptq_v2"):
        raise unknown(f"GPTQ in the {layout} format")
    steps = settings.get("modules_in_block_to_quantize") or []
    listed = [each for step in steps for each in ([step] if isinstance(step, str) else step)]

    def scheme_of(module: str) -> Scheme | None:
        if is_head(module):
            if not settings.get("lm_head"):
                return None
        elif listed and not any(each in module for each in listed):
            return None
        own = settings
        for rule, changes in (settings.get("dynamic") or {}).items():
            if re.match(rule.removeprefix("-:").removeprefix("+:"), module):
                if rule.startswith("-:"):
                    return None
                own = settings | changes
                break
        if own["bits"] not in (4, 8):
            raise unknown(f"GPTQ in {own['bits']} bits")
        return Scheme(
            layout,
            f"int{own['bits']}",
            (1, max(own["group_size"], ALL)),
            symmetric=own.get("sym", True),
            shuffled_groups=bool(own.get("desc_act")),
        )

    return Format("gptq", scheme_of)


def _mxfp4(settings: Settings) -> Format:
    scheme = Scheme("mxfp4", "fp4", (1, 32), "power_of_two")
    ignored = settings.get("modules_to_not_convert") or []
    return Format(
        "mxfp4",
        lambda module: scheme if ".experts." in module and not is_within(module, ignored) else None,
    )


_READERS = {
    "fp8": _fp8,
    "compressed-tensors": _compressed,
    "modelopt": _modelopt,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
}


def format_of(config: Settings, hf_quant_config: Settings | None) -> Format | None:
    settings = (
        config.get("quantization_config")
        or (config.get("text_config") or {}).get("quantization_config")
        or config.get("compression_config")
        or {}
    )
    if not settings and not hf_quant_config:
        return None
    method = str(settings.get("quant_method") or "modelopt").lower().replace("_", "-")
    if method.startswith("modelopt"):
        method = "modelopt"
        settings = (hf_quant_config or {}) | settings
        settings = settings.get("quantization", {}) | settings
    if method not in _READERS:
        raise unknown(f"the quantisation method {settings['quant_method']}")
    if "expert_dtype" in config:
        settings = settings | {"expert_dtype": config["expert_dtype"]}
    return _READERS[method](settings)
