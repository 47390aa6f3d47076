"""Asks for each prompt's log-probabilities and greedy continuation, under each condition."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_vllm_guard.live.measurement import AFTER_A_HIT, ALONE, IN_A_BATCH, Answer, Probe, Step
from pytest_vllm_guard.live.measuring.prompts import Prompt
from pytest_vllm_guard.live.measuring.session import COMPLETIONS, Session, at_once, new_salt

STEPS = 8

_REPEATS = 2
_LIKELIEST = 5
_LARGEST_BATCH = 16
_LOWEST_LOGPROB = -50.0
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
        _question(f"your prompt {number}", prompt, session.tokenise(prompt)[:room])
        for number, prompt in enumerate(own, 1)
    ]


def _question(name: str, source: object, tokens: list[int]) -> Question:
    return Question(Probe(name, len(tokens), _hash(source), _hash(tokens)), tokens)


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def ask_all(session: Session, asked: list[Question]) -> Iterator[str]:
    """Fills in the probes. It yields what it is about to do."""
    for question in asked:
        # The decoys come first, or the prompt's own blocks could hide one that is wrongly matched.
        yield f"{question.probe.name}, {AFTER_A_HIT}"
        salt = _fill_the_cache(session, question.tokens)
        for _ in range(_REPEATS):  # the first finds half of its prompt, and the second all
            _keep(question, AFTER_A_HIT, _answer(session, question, salt))
        yield f"{question.probe.name}, {ALONE}"
        for _ in range(_REPEATS):
            _keep(question, ALONE, _answer(session, question))
    for start in range(0, len(asked), _LARGEST_BATCH):
        batch = asked[start : start + _LARGEST_BATCH]
        batch = batch if len(batch) > 1 else batch * 2
        yield f"{len(batch)} prompts {IN_A_BATCH}"
        for order in (batch, batch[::-1]):
            answers = at_once(lambda question: _answer(session, question), order)
            for question, answer in zip(order, answers, strict=True):
                _keep(question, IN_A_BATCH, answer)


def _keep(question: Question, condition: str, answer: Answer) -> None:
    question.probe.answers.setdefault(condition, []).append(answer)


def _fill_the_cache(session: Session, tokens: list[int]) -> str:
    """Caches two decoys: one has only the prompt's second half, and one only its first."""
    salt, half = new_salt(), len(tokens) // 2
    first, second = tokens[:half], tokens[half:]
    for decoy in (first[::-1] + second, first + second[::-1]):
        session.ask(COMPLETIONS, {"prompt": decoy, "max_tokens": 1, "cache_salt": salt})
    return salt


def _answer(session: Session, question: Question, salt: str | None = None) -> Answer:
    body = {"prompt": question.tokens, "max_tokens": STEPS, "logprobs": _LIKELIEST}
    body |= {"return_tokens_as_token_ids": True}
    body |= {"cache_salt": salt} if salt else {"prompt_logprobs": 0}
    choice = session.ask(COMPLETIONS, body)["choices"][0]
    of_prompt = () if salt else zip(question.tokens[1:], choice["prompt_logprobs"][1:], strict=True)
    key = hashlib.sha256(repr(question.tokens).encode()).digest()

    def name_of(step: int, token: str) -> str:
        return hashlib.blake2s(f"{step} {token}".encode(), key=key, digest_size=4).hexdigest()

    steps = zip(choice["logprobs"]["tokens"], choice["logprobs"]["top_logprobs"], strict=True)
    return Answer(
        [_rounded(entries[str(token)]["logprob"]) for token, entries in of_prompt],
        [
            Step(name_of(step, token), {name_of(step, k): _rounded(v) for k, v in top.items()})
            for step, (token, top) in enumerate(steps)
        ],
    )


def _rounded(logprob: Any) -> float:
    """JSON has no NaN, so a server may give null for it."""
    is_usable = logprob is not None and _LOWEST_LOGPROB < logprob <= 1
    return round(float(logprob), 4) if is_usable else _LOWEST_LOGPROB
