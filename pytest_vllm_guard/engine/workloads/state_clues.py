"""Says what may have spoiled a request's recurrent state.

Attention overwrites what a step computed in vain. A state keeps it for every later token.
"""

from __future__ import annotations

from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.engine.workloads.history import History
from pytest_vllm_guard.engine.workloads.requests import ComparedRequest


def with_clue(failure: CheckFailed, request: ComparedRequest, history: History) -> CheckFailed:
    if any(each.startswith("first_") for each in failure.symptoms[0].clues):
        return failure  # the first chunk's options explain it
    values = failure.symptoms[0].values
    answer, position = values.get("answer", "1"), values.get("position", "1")
    was_overrun = history.sampled[request.name] > len(request.reply.received)
    if answer != "1" and (was_overrun or request.ended_a_turn_on_drafts):
        words = "an earlier turn ended on accepted drafts, or with a step in flight"
        return failure.with_clue("unsettled", words)
    is_padded = request.name in history.requests_with(lambda each: each.drafts and not each.start)
    if is_padded and (answer, position) != ("1", "1"):
        return failure.with_clue("padded", "its prompt of one token was padded with drafts")
    return failure
