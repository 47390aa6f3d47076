"""Finds what to write in place of a flag, a variable or a value that vLLM does not know.

Names that look alike often mean different things, or opposite ones, so likeness is not enough.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterator

from rapidfuzz.distance import OSA

# The name itself does not show these successors. One is offered only if the release has it.
_RENAMED = {
    "--cuda-graph-sizes": "--cudagraph-capture-sizes",
    "--disable-mm-preprocessor-cache": "--mm-processor-cache-gb 0",
    "--enable-multimodal-encoder-data-parallel": "--mm-encoder-tp-mode data",
    "--guided-decoding-backend": "--structured-outputs-config.backend",
    "--guided-decoding-disable-(additional-properties|any-whitespace|fallback)": (
        r"--structured-outputs-config.disable_\1"
    ),
    "--log-config-file": "--logging-config.pylogging_config_file",
    "--override-pooler-config": "--pooler-config",
    "--rope-(scaling|theta)": "--hf-overrides",
    "--task": "--runner or --convert",
    "VLLM_FLASHINFER_DISABLE_Q_QUANTIZATION": (
        "--attention-config.disable_flashinfer_q_quantization"
    ),
    "VLLM_FLASHINFER_MOE_BACKEND|VLLM_MXFP4_USE_MARLIN": "--moe-backend",
    r"VLLM_USE_FLASHINFER_MOE_(FP4|FP8|FP16|MXFP4_(BF16|MXFP8|MXFP8_CUTLASS))": "--moe-backend",
    "VLLM_MM_INPUT_CACHE_GIB": "--mm-processor-cache-gb",
    "VLLM_NVFP4_GEMM_BACKEND|VLLM_USE_TRTLLM_FP4_GEMM|VLLM_USE_FBGEMM": "--linear-backend",
    "VLLM_SKIP_DEEP_GEMM_WARMUP": "VLLM_DEEP_GEMM_WARMUP=skip",
    "VLLM_TORCH_PROFILER_WITH_PROFILE_MEMORY": "--profiler-config.torch_profiler_with_memory",
    "VLLM_USE_AITER_UNIFIED_ATTENTION": "VLLM_ROCM_USE_AITER_UNIFIED_ATTENTION",
    "VLLM_USE_CUDNN_PREFILL": "--attention-config.mla_prefill_backend",
}
_NAME = re.compile(r"--[\w.-]+|VLLM_\w+")
_NEGATIONS = {"no", "disable"}
_SHORTEST_TYPO = 4
_SHORTEST_ABBREVIATION = 3


def advice(name: str, valid: Collection[str]) -> str | None:
    """`valid` has flags, variables, and fields of JSON flags, such as `--eplb-config.size`."""
    if same := namesake(name, valid):
        return f"the nearest name is {same}"
    for pattern, successor in _RENAMED.items():
        if found := re.fullmatch(pattern, name):
            words = found.expand(successor)
            names = {each.replace("_", "-") for each in valid}
            if all(each.replace("_", "-") in names for each in _NAME.findall(words)):
                flag, dot, field = words.partition(".")
                return f"use {flag}{dot}{field.replace('-', '_')} in its place"
    alike = (each for each in valid if each[0] == name[0] and "." not in each)
    typos = [each for each in alike if _is_typo(_words(name), _words(each))]
    return f"the nearest name is {typos[0]}" if len(typos) == 1 else None


def namesake(name: str, valid: Collection[str]) -> str | None:
    """Finds the name that has the same words, and so the same meaning."""
    flags_first = sorted(valid, key=lambda each: ("." in each, each[0] != "-", "--no-" in each))
    same = [each for each in flags_first if _meaning(name) in _meanings(each)]
    # A field's name may be in several flags.
    return same[0] if same and ("." not in same[0] or len(same) == 1) else None


def nearest_value(value: str, valid: Collection[str]) -> str | None:
    """A value with another number is another model or type, and no correction."""
    numbers = re.findall(r"\d+", value)
    alike = {each.lower(): each for each in valid if re.findall(r"\d+", each) == numbers}
    found = difflib.get_close_matches(value.lower(), alike, 1)
    return f"the nearest name is {alike[found[0]]}" if found else None


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.removeprefix("VLLM_").lower())


def _meaning(name: str) -> tuple[bool, list[str]]:
    """Says whether the name turns something off, and what. Its words may come in any order."""
    words, is_off = _words(name), False
    while words and words[0] in (*_NEGATIONS, "enable"):
        is_off ^= words.pop(0) in _NEGATIONS
    return is_off, sorted(words)


def _meanings(name: str) -> Iterator[tuple[bool, list[str]]]:
    flag, _, field = name.partition(".")
    yield _meaning(field or flag)
    if field:
        yield _meaning(f"{flag.removesuffix('-config')}-{field}")


def _is_typo(given: list[str], right: list[str]) -> bool:
    """One slip of the fingers, or one word that is cut short or spelt out."""
    ours, theirs = "".join(given), "".join(right)
    if re.findall(r"\d+", ours) != re.findall(r"\d+", theirs):
        return False
    if ours == theirs:
        return True
    if len(given) != len(right):
        return False
    pairs = [sorted(each, key=len) for each in zip(given, right, strict=True) if len({*each}) > 1]
    if len(pairs) != 1:
        return False
    short, long = pairs[0]
    if len(short) >= _SHORTEST_ABBREVIATION and long.startswith(short):
        return True
    is_swap = sorted(short) == sorted(long)
    return (is_swap or len(long) >= _SHORTEST_TYPO) and OSA.distance(short, long) == 1
