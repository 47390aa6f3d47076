"""Describes a scenario in the terms that known bugs are matched on."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from pytest_vllm_guard.datatypes.engines import BLOCK_SIZE, EngineSetup
from pytest_vllm_guard.engine.workloads.history import History
from pytest_vllm_guard.engine.workloads.requests import ComparedRequest


def facts_of(
    setup: EngineSetup, requests: Sequence[ComparedRequest], history: History
) -> dict[str, Any]:
    verbs = Counter(action.verb for action in history.actions)
    streams = [request for request in requests if request.is_stream]
    uses = Counter(request.name for request in requests)
    return {
        **setup.facts(),
        "argument_names": sorted(setup.arguments),
        "requests": len(requests),
        "streams": len(streams),
        "chunks": max((len(stream.chunks) for stream in streams), default=0),
        "aborts": verbs["abort"],
        "preemptions": verbs["preempt"] + history.totals["preemptions"],
        "reuses_a_name": len(uses) < len(requests),
        "overflows": any(request.transcript.overflowed for request in requests),
        "options": sorted({name for r in requests for chunk in r.chunks for name in chunk}),
        "changed_options": sorted({name for r in streams for name in r.changed_options()}),
        # These name requests, so that a bug of one request does not explain a fault of another.
        "stream_names": sorted({r.name for r in streams}),
        "updated": sorted({r.name for r in streams if len(r.chunks) > 1}),
        "overflowing": sorted({r.name for r in requests if r.transcript.overflowed}),
        "one_token_prompts": history.requests_with(lambda each: each == (0, 1, 0)),
        "prefills_like_drafts": history.requests_with(
            lambda each: each.size == 1 + setup.drafts and not each.drafts
        ),
        "reused_names": sorted(name for name, count in uses.items() if count > 1),
        "readers_of_a_dropped_token": _readers_of_a_dropped_token(requests),
    }


def outgrow_the_cache(setup: EngineSetup, requests: Sequence[ComparedRequest]) -> bool:
    lookahead = 1 + (setup.drafts if setup.speculation else 0)
    lengths = [request.transcript.length + lookahead for request in requests if request.is_live]
    needed = sum(math.ceil(length / BLOCK_SIZE) for length in lengths)
    return needed >= (setup.kv_blocks or math.inf)


def _readers_of_a_dropped_token(requests: Sequence[ComparedRequest]) -> list[str]:
    """Names the requests that share whole blocks with a stream, up to a token that it dropped."""
    prefixes = [each for r in requests for each in r.transcript.dropped]
    whole = [prefix for prefix in prefixes if len(prefix) % BLOCK_SIZE == 0]
    return sorted(
        {r.name for r in requests for each in whole if r.transcript.tokens[: len(each)] == each}
    )
