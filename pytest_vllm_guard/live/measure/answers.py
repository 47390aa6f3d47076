"""Asks for each prompt's log-probabilities and greedy continuation, under each condition."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pytest_vllm_guard.live.measure.prompts import Prompt
from pytest_vllm_guard.live.measure.replies import text_of
from pytest_vllm_guard.live.measure.session import COMPLETIONS, Session, at_once, new_salt
from pytest_vllm_guard.live.measurement import (
    AFTER_A_HIT,
    ALONE,
    HITS,
    IN_A_BATCH,
    LOWEST_LOGPROB,
    OWN_PROMPT,
    Answer,
    Probe,
    Step,
)

STEPS = 8
MOST_SCORED = 256
"""A scored token takes a row of logits. vLLM sets memory aside for one row a sequence, and by
default for at least this many sequences on a GPU."""

_REPEATS = 2
_LIKELIEST = 5
_LARGEST_BATCH = 16
_VLLMS_LOWEST = -9999
# Pages and chunks end at powers of two. A continuation crosses one, or a last chunk has one token.
_LENGTHS = [2**power + (1 if power % 2 else -3) for power in range(4, 21)]


@dataclass(frozen=True)
class Question:
    probe: Probe
    tokens: list[int]


def questions(session: Session, longest: int, own: Sequence[Prompt]) -> list[Question]:
    """`longest` counts the continuation too, so the last question ends at the context's edge."""
    room = longest - STEPS
    text = session.fixed_tokens(room)
    lengths = [*(each for each in _LENGTHS if each < 0.75 * room), room]
    fixed = [_question(f"{length:,} tokens", length, text[:length]) for length in lengths]
    return fixed + [
        _question(f"{OWN_PROMPT} {number}", prompt, session.tokenise(prompt)[:room])
        for number, prompt in enumerate(own, 1)
    ]


def _question(name: str, source: object, tokens: list[int]) -> Question:
    return Question(Probe(name, len(tokens), _hash(source), _hash(tokens)), tokens)


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def ask_all(session: Session, asked: list[Question], most_scored: int) -> Iterator[str]:
    """Fills in the probes. It yields what it is about to do."""
    counts_hits = session.server.reports("prefix_cache_hits_total")
    for question in asked:
        # The decoys come first, or the prompt's own blocks could hide one that is wrongly matched.
        yield f"{question.probe.name}, {AFTER_A_HIT}"
        salt = _fill_the_cache(session, question.tokens)
        for _ in HITS:  # the first finds half of its prompt, and the second all
            before = session.server.metrics() if counts_hits else None
            answer = _answer(session, question, salt=salt)
            if before and (after := session.server.metrics()):
                answer.cache_hits = max(round(after.cache_hits - before.cache_hits), 0)
            _keep(question, AFTER_A_HIT, answer)
        yield f"{question.probe.name}, {ALONE}"
        for _ in range(_REPEATS):
            _keep(question, ALONE, _answer(session, question, len(question.tokens) <= most_scored))
    for batch, is_scored in _batches(asked, most_scored):
        company = [_question("", "", asked[0].tokens)] if len(batch) == 1 else []
        yield f"{len(batch + company)} prompts {IN_A_BATCH}"
        for order in (batch + company, company + batch[::-1]):
            answers = at_once(partial(_answer, session, is_scored=is_scored), order)
            for question, answer in zip(order, answers, strict=True):
                _keep(question, IN_A_BATCH, answer)


def _batches(asked: list[Question], most_scored: int) -> Iterator[tuple[list[Question], bool]]:
    """If one request wants its prompt scored, vLLM may compute logits for the whole batch."""
    groups: list[list[Question]] = [[]]
    for question in sorted(asked, key=lambda each: each.probe.length):
        together = [*groups[-1], question]
        if len(together) > _LARGEST_BATCH or sum(e.probe.length for e in together) > most_scored:
            groups.append([])
        groups[-1].append(question)
    yield from ((group, True) for group in groups if len(group) > 1)
    rest = [group[0] for group in groups if len(group) == 1]
    for start in range(0, len(rest), _LARGEST_BATCH):
        yield rest[start : start + _LARGEST_BATCH], False


def _keep(question: Question, condition: str, answer: Answer) -> None:
    question.probe.answers.setdefault(condition, []).append(answer)


def _fill_the_cache(session: Session, tokens: list[int]) -> str:
    """Caches two decoys: one has only the prompt's second half, and one only its first."""
    salt, half = new_salt(), len(tokens) // 2
    first, second = tokens[:half], tokens[half:]
    for decoy in (first[::-1] + second, first + second[::-1]):
        session.ask(COMPLETIONS, {"prompt": decoy, "max_tokens": 1, "cache_salt": salt})
    return salt


def _answer(
    session: Session, question: Question, is_scored: bool = False, salt: str | None = None
) -> Answer:
    body = {"prompt": question.tokens, "max_tokens": STEPS, "logprobs": _LIKELIEST}
    body |= {"return_tokens_as_token_ids": True} | ({"cache_salt": salt} if salt else {})
    body |= {"prompt_logprobs": 0} if is_scored else {}
    choice = session.ask(COMPLETIONS, body)["choices"][0]
    scored = (
        zip(question.tokens[1:], choice["prompt_logprobs"][1:], strict=True) if is_scored else ()
    )
    of_prompt = [entries[str(token)]["logprob"] for token, entries in scored]
    tokens, likeliest = choice["logprobs"]["tokens"], choice["logprobs"]["top_logprobs"]
    key = hashlib.sha256(repr(question.tokens).encode()).digest()

    def name_of(step: int, token: str) -> str:
        return hashlib.blake2s(f"{step} {token}".encode(), key=key, digest_size=4).hexdigest()

    steps = [
        Step(name_of(step, token), {name_of(step, k): _rounded(v) for k, v in top.items()})
        for step, (token, top) in enumerate(zip(tokens, likeliest, strict=True))
    ]
    not_numbers = sum(map(_is_no_number, of_prompt)) + sum(map(_not_numbers_in, likeliest))
    if question.probe.is_of_the_fixed_text:  # no model masks a token of it
        not_numbers += sum(each is not None and each <= _VLLMS_LOWEST for each in of_prompt)
    text = text_of(choice["text"] or "", tokens, key)
    return Answer(list(map(_rounded, of_prompt)), steps, text, not_numbers)


def _is_no_number(logprob: Any) -> bool:
    """JSON has no NaN, so a server may give null for it. Minus infinity is a masked token."""
    return logprob is None or not logprob < math.inf


def _not_numbers_in(likeliest: dict[str, Any]) -> int:
    """vLLM may give NaN as its value for minus infinity, which the likeliest token cannot have."""
    values = likeliest.values()
    return sum(map(_is_no_number, values)) or len(values) * all(v <= _VLLMS_LOWEST for v in values)


def _rounded(logprob: Any) -> float:
    is_usable = not _is_no_number(logprob) and logprob > LOWEST_LOGPROB
    return round(float(logprob), 4) if is_usable else LOWEST_LOGPROB
