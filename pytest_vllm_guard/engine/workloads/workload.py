"""Draws a rehearsal's actions from the deployment's own limits."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from pytest_vllm_guard.datatypes.engines import Action
from pytest_vllm_guard.engine.oracles.step_report import EngineLimits

MISSED = {
    "prefix hits": "No request hit the prefix cache.",
    "drafts": "No draft was proposed, so none was verified.",
    "preemptions": "No request could be made to be preempted.",
    "full batches": "The engine never ran max_num_seqs requests at once.",
}
"""A part that does not reach its aim says so."""

_FIRST_TOKEN, _LAST_TOKEN = 16, 1000  # special tokens lie outside these in nearly every vocabulary
_SHARERS = 16
_SHARED_TOKENS = 512
_SAMPLING: tuple[dict[str, Any], ...] = (
    {},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 1.0, "top_k": 20},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "seed": 7},
    {"temperature": 1.0, "min_p": 0.05},
    {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1},
    {"logprobs": 3},
    {"prompt_logprobs": 1},
    {"logit_bias": {_FIRST_TOKEN: 2.0}},
    {"min_tokens": 1},
    {"temperature": 1.0, "n": 2},
)


class Part(NamedTuple):
    name: str
    waves: list[list[Action]]
    """Each wave is played to its end before the next."""
    aim: Literal["decode step", "prefix hits", "drafts", "preemptions", "full batches"] | None = (
        None
    )


def draw(limits: EngineLimits, seed: int, pooling_tasks: tuple[str, ...] = ()) -> list[Part]:
    """A request that names no pooling task has the first."""
    names = map(str, itertools.count())
    block = limits.block
    draws = random.Random(seed)
    tokens = range(min(_FIRST_TOKEN, limits.vocabulary // 2), min(_LAST_TOKEN, limits.vocabulary))

    def text(size: int) -> list[int]:
        return draws.choices(tokens, k=max(size, 0))

    def add(prompt: list[int], **options: Any) -> Action:
        return Action("add", (next(names), prompt), options)

    if pooling_tasks:
        return _for_pooling(limits, block, pooling_tasks, text, add)

    def request(prompt: list[int], answer: int, **options: Any) -> Action:
        answer = min(answer, limits.length // 2)
        return add((prompt or text(1))[: limits.length - answer], max_tokens=answer, **options)

    def in_blocks(size: int) -> int:
        """Leaves a quarter of the context for a tail."""
        return min(-(-size // block), limits.length * 3 // 4 // block) * block

    chunk, steps = limits.chunk, 4 + limits.drafts
    long = text(2 * chunk + draws.randint(1, chunk))
    parts = [
        Part("a short request", [[request(text(draws.randint(3, 12)), 2 * steps)]], "decode step"),
        Part("a prompt of several chunks", [[request(long, 2)]]),
    ]
    if limits.caches_prefixes:
        prefix = text(in_blocks(max(chunk // 2, 2 * block)))
        # A layer with a state may save it only once a second request has shown where they part.
        tails = (1, 1, chunk // 2 + draws.randint(0, chunk // 2))
        waves = [[request(prefix + text(tail), 2)] for tail in tails]
        parts.append(Part("a prefix hit with a long tail", waves, "prefix hits"))
    shared = text(in_blocks(_SHARED_TOKENS))
    sharers = [request(shared + text(draws.randint(2, 40)), 3) for _ in range(_SHARERS + 1)]
    parts.append(Part("a shared prefix", [sharers[:1], sharers[1:]]))

    longest_prompt = max(min(chunk // limits.requests, 16), 1)
    crowd = [
        request(text(draws.randint(1, longest_prompt)), draws.randint(3, 3 + steps))
        for _ in range(limits.requests + 1)
    ]
    parts.append(Part("the most requests", [crowd], "full batches"))
    mixed = [request(text(draws.randint(4, 40)), steps, **each) for each in _SAMPLING]
    random_only = [add(each.arguments[1], **each.options) for each in mixed[1:3] for _ in range(2)]
    parts.append(Part("mixed sampling options", [mixed, random_only]))
    if limits.drafts:
        repeating = [request(text(size) * 4, 3 * steps) for size in (3, 8, 21)]
        parts.append(Part("drafts", [repeating], "drafts"))
    kept, answering = request(text(9), 2 * steps), request(text(9), 8 * steps)
    reading = request(text(2 * chunk), 8 * steps)
    aborts = [Action("step"), _abort(reading), Action("wait", (2,)), _abort(answering)]
    parts.append(Part("an abort", [[kept, answering, reading, *aborts]]))
    # Each will need another block a few tokens into its answer.
    margin = 3 * (1 + limits.drafts)
    growing = [request(text(in_blocks(margin + 1) - margin), 3 * margin) for _ in range(3)]
    growing += [Action("wait", (1,)), Action("squeeze")]
    parts.append(Part("a preemption", [growing], "preemptions"))
    parts.append(Part("the longest context", [[request(text(limits.length), steps)]]))
    return parts


def _abort(added: Action) -> Action:
    return Action("abort", added.arguments[:1])


def _for_pooling(
    limits: EngineLimits,
    block: int,
    offered: tuple[str, ...],
    text: Callable[[int], list[int]],
    add: Callable[..., Action],
) -> list[Part]:
    """Each request gets one result, and its prompt may fill the context."""

    def request(prompt: list[int], **options: Any) -> Action:
        return add(prompt[: limits.length - 1], **options)

    tasks = [[request(text(40), task=each)] for each in offered[1:]]
    prefix = text(2 * block)
    hits = [[request(prefix + text(tail))] for tail in (1, 1, limits.chunk // 2)]
    crowd = [request(text(1 + number % 16)) for number in range(limits.requests + 1)]
    uneven = [request(text(size)) for size in (9, 2 * limits.chunk + 1, limits.chunk // 2 + 1)]
    aborted = [request(text(9)), request(text(2 * limits.chunk))]
    aborted += [Action("step"), _abort(aborted[1])]
    # One of these is split between two steps, if the engine splits prompts.
    count = min(limits.chunk // limits.length + 1, limits.requests)
    full = [add(text(limits.length)) for _ in range(count)]
    parts = [
        Part("a short request", [[request(text(7))]]),
        Part("the other pooling tasks", tasks),
        Part("long and short prompts", [uneven]),
        Part(
            "a prefix hit with a long tail", hits if limits.caches_prefixes else [], "prefix hits"
        ),
        Part("the most requests", [crowd]),
        Part("an abort", [aborted]),
        Part("prompts that fill the context", [[*full[:1], request(text(9)), *full[1:]]]),
    ]
    return [part for part in parts if part.waves]
