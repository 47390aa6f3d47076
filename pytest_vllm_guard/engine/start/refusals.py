"""Reads the errors with which vLLM refuses a command line."""

from __future__ import annotations

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.findings import origin_of
from pytest_vllm_guard.core.text import fit_to_show

_LONGEST = 700


def describe(error: Exception) -> str:
    text = str(error)
    if reasons := seams.pattern("start.pydantics_reason").findall(text):
        text = "; ".join(reasons)  # pydantic wraps the words of vLLM
    elif not text or isinstance(error, AttributeError | LookupError | TypeError):
        text = f"{type(error).__name__}: {text} (at {origin_of(error)})"
    return " ".join(fit_to_show(text).split())[:_LONGEST]


def says(error: object, *rows: str) -> bool:
    """Whether the error has the message of any of these seams."""
    return any(seams.pattern(row).search(str(error)) for row in rows)


def is_unreachable(error: Exception) -> bool:
    """Whether a model was neither a folder here nor to be had from the hub."""
    is_of_the_hub = isinstance(error, OSError) or says(
        error, "start.no_repository", "start.hub_refuses"
    )
    return is_of_the_hub and not says(error, "start.asks_for_trust")
