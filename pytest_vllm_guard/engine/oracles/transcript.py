"""Works out which tokens one request must receive.

A stream's chunks are answered in turn. Each turn's context is all that came before, less the last
token of each earlier answer. An ordinary request is a stream of one chunk.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.engine.oracles.known_model import TINY, KnownModel
from pytest_vllm_guard.engine.oracles.reference_model import Array, log_softmax
from pytest_vllm_guard.engine.oracles.sampling import GRAMMARS, MODELLED, PENALTIES, Rules

Table = Mapping[int, float]
_KEEPS_STOP = "include_stop_str_in_output"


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
        self._model, self._context = model, model.new_context()
        self._waiting: deque[tuple[Sequence[int], Mapping[str, Any]]] = deque()
        self._rules: Rules | None = None
        self._turns: list[Rules] = []
        self._answer: list[int] = []
        self._strays = set(strays)
        self._received: list[int] = []
        self._text = self._text_by_first_options = ""
        self._ending: str | None = None

    @property
    def is_owed(self) -> bool:
        return self._rules is not None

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
        prompt, context = self._turns[0].prompt, self._model.new_context()
        count = self._turns[0].options.get("prompt_logprobs", 0)
        if len(tables) != len(prompt) - 1:
            message = f"{self._name!r} got {len(tables)} for a prompt of {len(prompt)} tokens"
            raise CheckFailed("logprobs", message, "prompt_count", request=self._name)
        for place, table in enumerate(tables, 1):
            expected = log_softmax(context.extend(prompt[place - 1 : place]))
            if words := self._error_in(table, expected, [prompt[place]], count):
                message = f"place {place} in the prompt of {self._name!r} {words}"
                raise CheckFailed("logprobs", message, "of_prompt", request=self._name)

    def judge_end(self, text: str, reason: str | None) -> None:
        """Call it once every answer has ended. A stream has no one reason."""
        if not all(each.options.keys() <= MODELLED | PENALTIES for each in self._turns):
            return
        if text.lstrip() != self._text.lstrip():  # vLLM looks back at the prompt for a space
            message = f"{self._name!r} got the text {text!r}; its tokens have {self._text!r}"
            failure = CheckFailed("text", message, "wrong", request=self._name)
            if text.lstrip() == self._text_by_first_options.lstrip():
                words = "it is right under the first chunk's include_stop_str_in_output"
                raise failure.with_clue("first_stop_text", words)
            raise failure
        if reason and reason != self._ending:
            message = f"{self._name!r} ended for {reason!r}, not {self._ending!r}"
            raise CheckFailed("text", message, "reason", request=self._name)

    def _error_in(self, table: Table, expected: Array, named: Sequence[int], count: int) -> str:
        """It must have the `named` tokens and the likeliest `count`, and no others."""
        tolerance = self._model.tolerance
        for token, found in table.items():
            right = expected[token] if 0 <= token < len(expected) else np.nan
            if not (found == right or abs(found - right) <= tolerance):
                return f"has {found:.3f} for the token {token}, not {right:.3f}"
        order = np.sort(expected)[::-1]
        surely = np.flatnonzero(expected > order[count] + tolerance) if count else ()
        if lacking := {*named, *map(int, surely)} - table.keys():
            return f"has no log-probability for the token {min(lacking)}"
        if len(table.keys() - {*named}) > count:
            return f"has {len(table)} log-probabilities, which is more than were asked for"
        return ""

    def receive(self, token: int, logprob: float | None = None, table: Table | None = None) -> None:
        """`table` has the log-probabilities of the likeliest tokens."""
        if (rules := self._rules) is None:
            if self.overflowed:
                return
            message = f"{self._name!r} got {token} after its answer had ended"
            failure = CheckFailed("tokens", message, "extra", request=self._name)
            if self._turns and "stop" in self._turns[-1].options and self._ending == "stop":
                raise failure.with_clue("stop_string", "a stop string had ended it")
            raise failure
        try:
            self._judge(token, logprob, table, rules)
        finally:  # later tokens are judged as continuations of a wrong one
            self._follow(token % self._model.vocabulary, rules)

    def next_tokens(self, count: int) -> Iterator[int]:
        """Yields the tokens that are right for its next `count` places, and changes nothing."""
        ahead = copy.deepcopy(self)
        for _ in range(count):
            if rules := ahead._rules:
                yield from ahead._choices(rules)
                ahead._follow(ahead._likeliest(rules), rules)

    def answer_greedily(self) -> list[int] | None:
        """Gives it all the tokens that it is owed, and returns them if no others would be right."""
        while rules := self._rules:
            if rules.options.get("temperature") or not self._knows(rules):
                return None
            self._follow(self._likeliest(rules), rules)
        return None if self.overflowed else self._received

    def _likeliest(self, rules: Rules) -> int:
        return int(rules.constrained(self._logits, self._answer).argmax())

    def _knows(self, rules: Rules) -> bool:
        # In a stream's later turns, nothing says whether earlier answers are prompt or output.
        return rules.options.keys() <= (MODELLED if self._turns[1:] else MODELLED | PENALTIES)

    def _ending_with(self, token: int, rules: Rules) -> str | None:
        return rules.ending([*self._answer, token], self.length + 1 == self._max_model_len)

    def _follow(self, token: int, rules: Rules) -> None:
        self._ending = self._ending_with(token, rules)
        self._answer.append(token)
        self._received.append(token)
        if self._ending:
            self._text += rules.text(self._answer)
            first = {_KEEPS_STOP: self._turns[0].options.get(_KEEPS_STOP)}
            stale = replace(rules, options={**rules.options, **first})
            self._text_by_first_options += stale.text(self._answer)
            self._start_turn()
        else:
            self._extend([token])

    def _extend(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens
        self._logits = self._context.extend(tokens)

    def _start_turn(self) -> None:
        self._rules, self._answer = None, []
        if self._waiting and not self.overflowed:
            prompt, options = self._waiting.popleft()
            self.overflowed = self.length + len(prompt) >= self._max_model_len
            if not self.overflowed:
                if self._turns:
                    self.dropped.append(self.tokens + self._received[-1:])
                self._rules = Rules(self._model, options, prompt)
                self._turns.append(self._rules)
                self._extend(prompt)

    def _fault(self, check: str, words: str, code: str) -> CheckFailed:
        turn, position = len(self._turns), len(self._answer) + 1
        message = f"token {position} of answer {turn} to {self._name!r} {words}"
        return CheckFailed(check, message, code, request=self._name, answer=turn, position=position)

    def _judge(self, token: int, logprob: float | None, table: Table | None, rules: Rules) -> None:
        if not 0 <= token < self._model.vocabulary:
            raise self._fault("tokens", f"is {token}, which is not in the vocabulary", "unknown")
        if token not in self._choices(rules):
            words = f"is {token}; the reference has {self._likeliest(rules)}"
            failure = self._fault("tokens", words, "wrong")
            for code, words in self._clues(token, rules):
                failure = failure.with_clue(code, words)
            raise failure
        if rules.options.get("logprobs") is None:
            return
        if logprob is None:
            raise self._lack_of_a_logprob(token, rules)
        has_a_grammar = {*rules.options, *self._turns[0].options}.intersection(GRAMMARS)
        # vLLM takes them after its grammar's mask, which we do not know exactly.
        if not has_a_grammar and (self._knows(rules) or not self._model.reports_processed):
            self._judge_logprobs(token, logprob, table, rules)

    def _judge_logprobs(self, token: int, found: float, table: Table | None, rules: Rules) -> None:
        if (expected := rules.logprobs(self._logits, self._answer)) is None:
            return
        if not abs(found - expected[token]) <= self._model.tolerance:
            raise self._fault("logprobs", f"has {found:.3f}, not {expected[token]:.3f}", "wrong")
        named = rules.options.get("logprob_token_ids", ())
        count = 0 if named else rules.options["logprobs"]
        if table and (words := self._error_in(table, expected, [token, *named], count)):
            raise self._fault("logprobs", words, "of_others")

    def _lack_of_a_logprob(self, token: int, rules: Rules) -> CheckFailed:
        failure = self._fault("logprobs", "has none, though they were asked for", "missing")
        if self._turns[0].options.get("logprobs") is None:
            return failure.with_clue("first_options", "the first chunk asked for none")
        is_turned_off = self._waiting and self._waiting[0][1].get("logprobs") is None
        if is_turned_off and self._ending_with(token, rules):
            words = "it is the last before a chunk that asks for none"
            return failure.with_clue("next_options", words)
        return failure

    def _clues(self, token: int, rules: Rules) -> Iterator[tuple[str, str]]:
        """Says which mistakes would give this token, which tells one bug from another."""
        options, first = rules.options, {e: self._turns[0].options.get(e) for e in GRAMMARS}
        if self._turns[1:] and any(first[each] or options.get(each) for each in GRAMMARS):
            choices = self._choices(replace(rules, options={**options, **first}), self._received)
            if token in choices or not choices:
                verdict = "it is right" if choices else "no token is allowed"
                yield "first_grammar", f"{verdict} under the first chunk's structured output"
        longer = {**options, "min_tokens": options.get("min_tokens", 0) + 1}
        if "min_tokens" in options and token in self._choices(replace(rules, options=longer)):
            yield "min_tokens", "it is right if min_tokens is one more"
        if token in self._strays:
            yield "stray", "it was owed to the aborted request of that name"

    def _choices(self, rules: Rules, parsed: Sequence[int] = ()) -> list[int]:
        if not self._knows(rules):
            return list(range(self._model.vocabulary))
        return rules.choices(self._logits, self._answer, parsed)
