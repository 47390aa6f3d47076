"""Works out which tokens one request must receive.

A stream's chunks are answered in turn. Each turn's context is all that came before, less the last
token of each earlier answer. An ordinary request is a stream of one chunk.
"""

from __future__ import annotations

import copy
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.engine.oracles.known_model import TINY, KnownModel
from pytest_vllm_guard.engine.oracles.reference_model import Array, log_softmax
from pytest_vllm_guard.engine.oracles.tiny_models import text_of

Table = Mapping[int, float]

_MODELLED = {
    "allowed_token_ids",
    "logit_bias",
    "logprobs",
    "max_tokens",
    "min_tokens",
    "prompt_logprobs",
    "regex",
    "seed",
    "stop_token_ids",
    "temperature",
    "top_k",
}
# In a stream's later turns, nothing says whether earlier answers count as prompt or as output.
_PENALTIES = {"frequency_penalty", "presence_penalty", "repetition_penalty"}


class Transcript:
    def __init__(
        self, name: str, max_model_len: int, strays: Iterable[int] = (), model: KnownModel = TINY
    ) -> None:
        """`strays` may have been in flight to an aborted request of the same name."""
        self.tokens: list[int] = []
        """These are the tokens of its context."""
        self.dropped: list[list[int]] = []
        """Each of these is an earlier context, with the token that the next chunk dropped."""
        self.overflowed = False
        """A chunk did not fit. vLLM may refuse it in any way, so nothing after it is checked."""
        self._name = name
        self._max_model_len = max_model_len
        self._new_context, self._context = model.new_context, model.new_context()
        self._vocabulary, self._tolerance = model.vocabulary, model.tolerance
        self._waiting: deque[tuple[Sequence[int], Mapping[str, Any]]] = deque()
        self._options: Mapping[str, Any] | None = None
        self._prompt: Sequence[int] = ()
        self._answer: list[int] = []
        self._turn = 0
        self._strays = set(strays)
        self._received: list[int] = []
        self._first_prompt: Sequence[int] = ()
        self._first_options: Mapping[str, Any] = {}

    @property
    def is_owed(self) -> bool:
        return self._options is not None

    @property
    def is_between_answers(self) -> bool:
        return not self._answer

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def conversation(self) -> list[int]:
        """The context lacks the last token of an answer that has ended, and this has it."""
        return self.tokens + self._received[-1:] * (not self.is_owed)

    def send(self, prompt: Sequence[int], options: Mapping[str, Any]) -> None:
        self._waiting.append((prompt, options))
        self.overflowed |= len(prompt) >= self._max_model_len  # the front end refuses it at once
        if not self.is_owed:
            self._start_turn()

    def judge_prompt(self, tables: Sequence[Table]) -> None:
        """Each token of the first prompt, but for its first, has a table of log-probabilities."""
        prompt, context = self._first_prompt, self._new_context()
        if len(tables) != len(prompt) - 1:
            message = f"{self._name!r} got {len(tables)} for a prompt of {len(prompt)} tokens"
            raise CheckFailed("logprobs", message, "prompt_count", request=self._name)
        for place, table in enumerate(tables, 1):
            words = self._error_in(table, context.extend(prompt[place - 1 : place]))
            if words or prompt[place] not in table:
                message = f"place {place} in the prompt of {self._name!r} {words or 'has none'}"
                raise CheckFailed("logprobs", message, "of_prompt", request=self._name)

    def _error_in(self, table: Table, logits: Array) -> str:
        expected = log_softmax(logits)
        for token, found in table.items():
            right = expected[token] if 0 <= token < self._vocabulary else np.nan
            if not abs(found - right) <= self._tolerance:
                return f"has {found:.3f} for the token {token}, not {right:.3f}"
        return ""

    def receive(self, token: int, logprob: float | None = None, table: Table | None = None) -> None:
        """`table` has the log-probabilities of the likeliest tokens."""
        options = self._options
        if options is None:
            if self.overflowed:
                return
            message = f"{self._name!r} got {token} after its answer had ended"
            raise CheckFailed("tokens", message, "extra", request=self._name)
        try:
            self._judge(token, logprob, table or {}, options)
        finally:  # later tokens are judged as continuations of a wrong one
            self._follow(token % self._vocabulary, options)

    def next_tokens(self, count: int) -> Iterator[int]:
        """Yields the tokens that are right for its next `count` places, and changes nothing."""
        ahead = copy.deepcopy(self)
        for _ in range(count):
            if (options := ahead._options) is not None:
                yield from ahead._choices(options)
                ahead._follow(int(ahead._constrain(options).argmax()), options)

    def answer_greedily(self) -> list[int] | None:
        """Gives it all the tokens that it is owed, and returns them if no others would be right."""
        while (options := self._options) is not None:
            if options.get("temperature") or not self._knows(options):
                return None
            self._follow(int(self._constrain(options).argmax()), options)
        return None if self.overflowed else self._received

    def _knows(self, options: Mapping[str, Any]) -> bool:
        return options.keys() <= (_MODELLED | _PENALTIES if self._turn == 1 else _MODELLED)

    def _follow(self, token: int, options: Mapping[str, Any]) -> None:
        is_last = self._ends_the_answer(token, options)
        self._answer.append(token)
        self._received.append(token)
        if is_last:
            self._start_turn()
        else:
            self._extend([token])

    def _ends_the_answer(self, token: int, options: Mapping[str, Any]) -> bool:
        return (
            len(self._answer) + 1 == options["max_tokens"]
            or token in options.get("stop_token_ids", ())
            or self.length + 1 == self._max_model_len
        )

    def _extend(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens
        self._logits = self._context.extend(tokens)

    def _start_turn(self) -> None:
        self._options, self._answer = None, []
        if self._waiting and not self.overflowed:
            prompt, options = self._waiting.popleft()
            self.overflowed = self.length + len(prompt) >= self._max_model_len
            if not self.overflowed:
                if self._turn:
                    self.dropped.append(self.tokens + self._received[-1:])
                else:
                    self._first_prompt, self._first_options = prompt, options
                self._options, self._prompt = options, prompt
                self._extend(prompt)
                self._turn += 1

    def _judge(
        self, token: int, logprob: float | None, table: Table, options: Mapping[str, Any]
    ) -> None:
        position = len(self._answer) + 1

        def fault(check: str, words: str, code: str) -> CheckFailed:
            message = f"token {position} of answer {self._turn} to {self._name!r} {words}"
            place = {"request": self._name, "answer": self._turn, "position": position}
            return CheckFailed(check, message, code, **place)

        if not 0 <= token < self._vocabulary:
            raise fault("tokens", f"is {token}, which is not in the vocabulary", "unknown")
        if token not in self._choices(options):
            right = self._constrain(options).argmax()
            failure = fault("tokens", f"is {token}; the reference has {right}", "wrong")
            for code, words in self._clues(token, options):
                failure = failure.with_clue(code, words)
            raise failure
        if options.get("logprobs") is not None:
            expected = log_softmax(self._logits)[token]
            if logprob is None:
                failure = fault("logprobs", "has none, though they were asked for", "missing")
                is_turned_off = self._waiting and self._waiting[0][1].get("logprobs") is None
                if self._first_options.get("logprobs") is None:
                    raise failure.with_clue("first_options", "the first chunk asked for none")
                if is_turned_off and self._ends_the_answer(token, options):
                    words = "it is the last before a chunk that asks for none"
                    raise failure.with_clue("next_options", words)
                raise failure
            if "regex" in {*options, *self._first_options}:
                return  # vLLM takes them after its grammar's mask, which we do not know exactly
            if not abs(logprob - expected) <= self._tolerance:
                raise fault("logprobs", f"has {logprob:.3f}, not {expected:.3f}", "wrong")
            if words := self._error_in(table, self._logits):
                raise fault("logprobs", words, "of_others")

    def _clues(self, token: int, options: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        """Says which mistakes would give this token, which tells one bug from another."""
        first = {**options, "regex": self._first_options.get("regex")}
        if first["regex"] != options.get("regex"):
            choices = self._choices(first, self._received)
            if token in choices or not choices:
                verdict = "it is right" if choices else "no token is allowed"
                yield "first_grammar", f"{verdict} under the first chunk's structured output"
        longer = {**options, "min_tokens": options.get("min_tokens", 0) + 1}
        if "min_tokens" in options and token in self._choices(longer):
            yield "min_tokens", "it is right if min_tokens is one more"
        if token in self._strays:
            yield "stray", "it was owed to the aborted request of that name"

    def _choices(self, options: Mapping[str, Any], parsed: list[int] | None = None) -> list[int]:
        if not self._knows(options):
            return list(range(self._vocabulary))
        logits = self._constrain(options, parsed)
        count = (options.get("top_k") or self._vocabulary) if options.get("temperature") else 1
        least = np.sort(logits)[-min(count, self._vocabulary)] - self._tolerance
        return [int(token) for token in np.flatnonzero((logits > -np.inf) & (logits >= least))]

    def _constrain(self, options: Mapping[str, Any], parsed: list[int] | None = None) -> Array:
        """A grammar has seen the tokens of `parsed`, which are this answer's by default."""
        logits = self._logits.copy()
        for token, bias in options.get("logit_bias", {}).items():
            logits[token] += bias
        seen, factor = list({*self._prompt, *self._answer}), options.get("repetition_penalty", 1)
        logits[seen] *= np.where(logits[seen] > 0, 1 / factor, factor)
        counts = np.bincount(np.array(self._answer, int), minlength=self._vocabulary)
        logits -= options.get("frequency_penalty", 0) * counts
        logits -= options.get("presence_penalty", 0) * (counts > 0)
        banned = set[int]()
        if len(self._answer) < options.get("min_tokens", 0):
            banned.update(options.get("stop_token_ids", ()))
        if allowed := options.get("allowed_token_ids"):
            banned.update(set(range(self._vocabulary)).difference(allowed))
        if pattern := options.get("regex"):
            text = "".join(map(text_of, parsed or self._answer))
            banned.update(
                t for t in range(self._vocabulary) if not re.fullmatch(pattern, text + text_of(t))
            )
        logits[list(banned)] = -np.inf
        return logits
