"""Reads the errors with which vLLM refuses a command line."""

from __future__ import annotations

import re

from pytest_vllm_guard.core.findings import origin_of
from pytest_vllm_guard.core.text import fit_to_show

_UNREACHABLE = re.compile(
    r"Invalid repository ID|Repo id must|huggingface\.co|gated repo|[Oo]ffline mode|cached snapshot"
)
_PYDANTICS_REASON = re.compile(r"\n  (?:Value error|Assertion failed), (.*?) \[type=", re.DOTALL)
_LONGEST = 700


def describe(error: Exception) -> str:
    text = str(error)
    if reasons := _PYDANTICS_REASON.findall(text):
        text = "; ".join(reasons)  # pydantic wraps the words of vLLM
    elif not text or isinstance(error, AttributeError | LookupError | TypeError):
        text = f"{type(error).__name__}: {text} (at {origin_of(error)})"
    return " ".join(fit_to_show(text).split())[:_LONGEST]


def is_unreachable(error: Exception) -> bool:
    """Whether a model was neither a folder here nor to be had from the hub."""
    if "trust_remote_code" in str(error):
        return False
    return isinstance(error, OSError) or bool(_UNREACHABLE.search(str(error)))
