"""Recognises what serves a model without a command line of vLLM's, and says what to do instead."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

from pytest_vllm_guard.deployment.container import Refusal

SIMULATE = "vllm-guard simulate --engine"
MAY_NAME_ONE = r"sglang|trtllm|text-generation|lmdeploy|llama-server|ollama|huggingfaceserver"

_ENGINES = {
    "SGLang": r"(dynamo\.)?sglang([.:].*)?",
    "TensorRT-LLM": r"dynamo\.trtllm|trtllm-serve|tensorrtllm-runtime:.*",
    "TGI": r"text-generation-(launcher|inference:.*)",
    "LMDeploy": r"lmdeploy(:.*)?",
    "llama.cpp": r"llama-server",
    "Ollama": r"ollama(:.*)?",
    "vLLM-Omni": r"dynamo\.vllm\.omni",
}
_MENTIONS_ONLY = re.compile(r"install|clone|cd|activate|create|mkdir")
_IMPORTS_VLLM = re.compile(r"^[ \t]*(from vllm[\w.]* import |import vllm\b)", re.MULTILINE)


def other_engine(place: str, engine: str) -> Refusal:
    return Refusal(f"{place} serves with {engine}, and we judge only vLLM")


def refusal_of(place: str, words: Sequence[str]) -> Refusal | None:
    """Takes a command's words, or the name of an image."""
    names = [word.rpartition("/")[2] for word in words]
    if any(map(_MENTIONS_ONLY.fullmatch, names)):
        return None
    if "trl" in names and "vllm-serve" in names:
        return Refusal(
            f"{place} runs `trl vllm-serve`, which adds flags that depend on TRL's release; give "
            "the `vllm serve` command that a recent TRL prints as it starts, or its model and "
            "flags, as in `vllm-guard check -- vllm serve MODEL --tensor-parallel-size 1`",
            hints_at_vllm=True,
        )
    for engine, pattern in _ENGINES.items():
        if any(re.fullmatch(pattern, name) for name in names):
            return other_engine(place, engine)
    return None


def builds_an_engine(python: str) -> bool:
    return bool(_IMPORTS_VLLM.search(python) and re.search(r"\b(Async)?LLM(Engine)?[(.]", python))


def advice_on_a_script(words: Sequence[str]) -> str:
    """Takes the command that runs a script which `builds_an_engine`."""
    return (
        "builds its engine in Python, so it is no deployment. If the engine needs several GPUs, "
        "give its settings as `vllm serve MODEL ...`. This runs the script on one simulated GPU, "
        "with no weights:\n"
        f"    {SIMULATE} -- {shlex.join(words)}"
    )
