"""Checks what an answer shows with no reference: the tokens chosen, and whether it repeats."""

from __future__ import annotations

from typing import Any

from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.engine.miniature.comparison import Answer


def check_choices(
    name: str, chosen: list[int], tables: list[dict[int, float]], options: dict[str, Any]
) -> None:
    """Right log-probabilities say nothing of the sampler, or of a draft that was wrongly kept."""
    _check_tables(name, chosen, tables, "that it got")
    for index, (token, table) in enumerate(zip(chosen, tables, strict=True)):
        if token not in options.get("allowed_token_ids", [token]):
            message = f"token {index} of request {name} is {token}, which it did not allow"
            raise CheckFailed("answers", message, "not_allowed")
        choices = options.get("top_k") if options.get("temperature") else 1
        if choices and sum(each > table[token] for each in table.values()) >= choices:
            message = f"token {index} of request {name} is not among its {choices} likeliest"
            raise CheckFailed("answers", message, "not_likeliest")


def check_prompt(name: str, prompt: list[int], tables: list[dict[int, float]]) -> None:
    """The first token has no log-probability."""
    _check_tables(name, prompt[1:], tables, "of its prompt")


def _check_tables(name: str, tokens: list[int], tables: list[dict[int, float]], which: str) -> None:
    if len(tables) != len(tokens) or any(t not in e for t, e in zip(tokens, tables, strict=True)):
        message = f"request {name} lacks the log-probability of a token {which}"
        raise CheckFailed("answers", message, "no_logprob")


def check_repeat(first: Answer, alone: list[dict[int, float]]) -> None:
    """The answer alone may go further, since the first may have been aborted."""
    for index, table in enumerate(first.tables):
        if alone[index : index + 1] != [table]:
            position = len(first.tokens) - len(first.tables) + index
            message = (
                f"request {first.request} of {first.part!r} has other log-probabilities alone, "
                f"from position {position} on, though batch invariance is on"
            )
            raise CheckFailed("answers", message, "not_invariant")
