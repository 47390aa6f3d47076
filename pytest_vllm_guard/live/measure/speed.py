"""Times streamed completions as `vllm bench serve` does, in rounds of requests sent at once."""

from __future__ import annotations

import time
from collections.abc import Iterator
from statistics import fmean

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.live.measure.session import COMPLETIONS, Session, at_once
from pytest_vllm_guard.live.measurement import Level, Round

_TOKENS_APART = 37


def time_all(session: Session, levels: list[Level], rounds: int) -> Iterator[str]:
    """The levels take turns, so a slow minute widens every interval and shifts no level alone."""
    session.fixed_tokens(
        max(each.input_tokens + _TOKENS_APART * each.concurrency for each in levels)
    )
    for number in range(rounds + 1):
        for level in levels:
            yield f"round {number} of {rounds}" if number else "a round to warm up"
            timed = _round(session, level)
            level.rounds += [timed] if number else []


def _round(session: Session, level: Level) -> Round:
    starts = range(0, _TOKENS_APART * level.concurrency, _TOKENS_APART)
    prompts = [session.fixed_tokens(start + level.input_tokens)[start:] for start in starts]
    before, started = session.server.metrics(), time.perf_counter()
    firsts, gaps, counts, ends = zip(
        *at_once(lambda prompt: _request(session, prompt, level.output_tokens), prompts),
        strict=True,
    )
    timed = Round(1000 * fmean(firsts), 1000 * fmean(gaps), sum(counts) / (max(ends) - started))
    if before and (after := session.server.metrics()):
        timed.drafts = after.drafts - before.drafts
        timed.accepted_drafts = after.accepted_drafts - before.accepted_drafts
    return timed


def _request(session: Session, prompt: list[int], tokens: int) -> tuple[float, float, int, float]:
    """Returns the seconds to the first token and for each later one, their count, and the end."""
    sent, arrivals, count = time.perf_counter(), [], 0
    for event in session.stream(COMPLETIONS, {"prompt": prompt, "max_tokens": tokens}):
        arrivals += [time.perf_counter()] if event["choices"] else []
        count = int((event.get("usage") or {}).get("completion_tokens", count))
    if count != tokens:  # less work would pass for more speed
        raise NotChecked(
            f"a timed reply counted {count:,} tokens, and {tokens:,} were asked for; if the server "
            "limits its replies, lower --output-tokens"
        )
    return arrivals[0] - sent, (arrivals[-1] - arrivals[0]) / (count - 1), count, arrivals[-1]
