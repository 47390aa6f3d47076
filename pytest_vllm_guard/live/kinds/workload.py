"""Lists the kinds of request. A fault in one hides no other."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Iterator

from pytest_vllm_guard.live.kinds import cases, leaving
from pytest_vllm_guard.live.kinds.cases import Case
from pytest_vllm_guard.live.kinds.images import Images
from pytest_vllm_guard.live.kinds.speech import Speech
from pytest_vllm_guard.live.kinds.structured import Structured
from pytest_vllm_guard.live.kinds.subject import Outcome, Subject
from pytest_vllm_guard.live.kinds.texts import Texts
from pytest_vllm_guard.live.kinds.tools import Tools


def parts(subject: Subject) -> Iterator[tuple[str, Callable[[], Outcome]]]:
    """Each function sends one kind. It raises RequestFailed if the server stalls or dies."""
    speech, draws = Speech(subject), random.Random(subject.seed)
    texts, tools = Texts(subject, speech, draws), Tools(subject, speech, draws)
    is_live = not subject.puppet  # only its replies tell what it has turned on
    has_tools = is_live or subject.tool_parser
    for kind, generate in {
        "completions": texts.completions,
        "stop strings": texts.stops,
        "limits of length": texts.lengths,
        "chat": texts.chats,
        "responses": texts.responses,
        "reasoning": subject.has_reasoning_parser and texts.reasoning,
        "structured output": Structured(subject, speech, draws).cases,
        "tool calls": has_tools and tools.calls,
        "tools under a grammar": has_tools and tools.with_grammars,
        "images": is_live and Images(subject, speech, draws).chats,
    }.items():
        if generate:
            yield kind, functools.partial(_played, subject, kind, generate)
    yield "disconnects", functools.partial(_disconnects, subject)


def _played(subject: Subject, kind: str, generate: Callable[[], Iterator[Case]]) -> Outcome:
    outcome, listed = Outcome(kind), list[Case]()
    with cases.noting(outcome):
        for case in generate():  # those that came before one that is left out are still sent
            listed.append(case)
    cases.play(subject, listed, outcome)
    return outcome


def _disconnects(subject: Subject) -> Outcome:
    with cases.noting(outcome := Outcome("disconnects")):
        leaving.disconnect(subject, outcome)
    return outcome
