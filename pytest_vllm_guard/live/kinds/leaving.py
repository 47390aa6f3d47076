"""Checks that the engine stops working for a client that has gone."""

from __future__ import annotations

import contextlib
import time

from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.live.client import RequestFailed
from pytest_vllm_guard.live.kinds import cases, words
from pytest_vllm_guard.live.kinds.cases import Case, LeftOut
from pytest_vllm_guard.live.kinds.replies import COMPLETION
from pytest_vllm_guard.live.kinds.subject import Outcome, Subject
from pytest_vllm_guard.live.metrics import Metrics

_LONGEST_ANSWER = 512
_TRIES = 2
"""A fast engine may finish before it hears of a disconnect, but not each time."""
_PATIENCE = 0.2


def disconnect(subject: Subject, outcome: Outcome) -> None:
    before = subject.server.metrics()
    if not (before and before.tokens):
        raise LeftOut("The server's /metrics count no tokens, so no client disconnected.")
    if subject.has_other_traffic or _when_idle(subject, time.monotonic() + 5 * _PATIENCE) is None:
        raise LeftOut("The server had other requests, so no client disconnected.")
    outcome.cases.append(outcome.kind)
    for is_streamed in (True, False):
        if all(_runs_on(subject, is_streamed, outcome) for _ in range(_TRIES)):
            how = "a stream" if is_streamed else "a request that is not streamed"
            message = f"the engine wrote the whole answer to {how}, after its client had gone"
            raise CheckFailed(cases.CHECK, message, "not_aborted", streamed=is_streamed)


def _runs_on(subject: Subject, is_streamed: bool, outcome: Outcome) -> bool:
    prompt, before = subject.encode(words.PLAIN[0]), subject.server.metrics()
    length = min(_LONGEST_ANSWER, subject.context - len(prompt))
    body = {"prompt": prompt, "max_tokens": length, "ignore_eos": True}
    case = Case("", COMPLETION, body)
    events = cases.events_of(subject, case, is_streamed, 0 if is_streamed else _PATIENCE)
    outcome.requests += 1
    try:
        with contextlib.closing(events):
            next(events)
        if not is_streamed:
            return False  # the whole reply came before we could leave
    except RequestFailed as failure:
        if is_streamed or not failure.timed_out:
            raise
    # The figures of an idle engine may be those of its last step, so it is given another.
    cases.send(subject, Case("", COMPLETION, body | {"max_tokens": 2}), is_streamed=False)
    after = _when_idle(subject, time.monotonic() + subject.seconds)
    if not (before and after):
        raise LeftOut("The server did not become idle after a client disconnected.")
    # Any more are not ours, as when a load balancer gives another replica's figures.
    return 0 <= after.tokens - before.tokens - length <= 2 * (len(prompt) + 2)


def _when_idle(subject: Subject, deadline: float) -> Metrics | None:
    while (now := subject.server.metrics()) and now.running + now.waiting:
        if time.monotonic() > deadline:
            return None
        time.sleep(_PATIENCE)
    return now
