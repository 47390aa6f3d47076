"""Learns from the server's own chat template how its model would say an answer."""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import json
import os
import re
from collections.abc import Sequence
from typing import Any

from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.live.client import RequestFailed
from pytest_vllm_guard.live.kinds import cases, words
from pytest_vllm_guard.live.kinds.cases import Case, LeftOut
from pytest_vllm_guard.live.kinds.replies import CHAT
from pytest_vllm_guard.live.kinds.subject import Subject

Json = dict[str, Any]
Called = tuple[str, Json]

QUESTION = "Name a river."
ASKED: list[Json] = [{"role": "user", "content": QUESTION}]
THOUGHT = " ".join([*words.PLAIN[-2:], words.WIDE[3]])

_ANSWER = " ".join(words.PLAIN[1:3])
_LONGEST_CUE = 12
"""A template may begin the model's turn with so many tokens that it leaves out of a past one."""
_ENDS_A_THOUGHT = re.compile(r"[<\[]/[\w:]*(think|thought|reason)\w*[>\]]", re.IGNORECASE)


def turn(content: str, calls: Sequence[Called] = (), reasoning: str = "") -> Json:
    message: Json = {"role": "assistant", "content": content}
    message |= {"reasoning": reasoning, "reasoning_content": reasoning} if reasoning else {}
    listed = [
        {"id": f"call{place:05}", "type": "function", "function": _function(*call)}
        for place, call in enumerate(calls)
    ]
    return message | ({"tool_calls": listed} if calls else {})


def _function(name: str, arguments: Json) -> Json:
    return {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}


class Speech:
    """Without a puppet it says nothing. Each method may raise LeftOut."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject

    @property
    def has_chat(self) -> bool:
        return not self._why_no_chat

    def require_chat(self) -> None:
        if reason := self._why_no_chat:
            raise LeftOut(reason)

    @functools.cached_property
    def _why_no_chat(self) -> str:
        if not (self._subject.has_template or self._subject.lacks_chat):
            try:
                self.rendered(ASKED)
            except RequestFailed as failure:
                if failure.status is None:
                    raise
                return "The server's template renders no chat, so none was sent."
        return self._subject.lacks_chat

    def rendered(self, messages: list[Json], tools: list[Json] | None = None) -> list[int]:
        body: Json = {"messages": messages, "tools": tools}
        body |= {"add_generation_prompt": messages[-1]["role"] != "assistant"}
        body |= {"chat_template_kwargs": self._subject.template_arguments}
        return list(self._subject.ask("/tokenize", body)["tokens"])

    def rendered_if_it_can(self, messages: list[Json], tools: list[Json] | None) -> list[int]:
        with contextlib.suppress(CheckFailed):
            return self._checked(messages, tools)
        return []

    @property
    def opening(self) -> list[int]:
        """The model says this before its answer, if a parser is there to take it for reasoning."""
        self.require_chat()
        if (found := self._opening) is None:
            raise LeftOut("We cannot tell how the model ends its reasoning, so it said no answer.")
        return found

    def without_blanks(self, says: list[int]) -> tuple[list[int], list[int]]:
        """Splits an answer where its reasoning ends. A grammar begins there, before any blank."""
        decode, opening = self._subject.decode, list(self.opening)
        while opening and not decode(opening[-1:]).strip():
            opening.pop()
        rest = itertools.dropwhile(lambda token: decode([token]).isspace(), says[len(opening) :])
        return opening, list(rest)

    @property
    def thought(self) -> str:
        return THOUGHT if THOUGHT in self._subject.decode(self.opening) else ""

    @functools.cached_property
    def _opening(self) -> list[int] | None:
        subject = self._subject
        if not (subject.puppet and subject.has_reasoning_parser):
            return []
        if self._own_opening:
            return self._own_opening
        # Many templates drop past reasoning. A guess counts only if the parser takes it.
        prompt, answer = self._checked(ASKED)[-_LONGEST_CUE:], subject.encode(_ANSWER)
        guesses: list[list[int]] = [[]]
        if self._markers and self._markers[1] not in prompt:
            first, last = self._markers
            guesses.insert(0, [first] * (first not in prompt) + [*subject.encode(THOUGHT), last])
        for guess in guesses:
            says = [*guess, *answer, *subject.end]
            case = Case("", CHAT, {"messages": ASKED, "max_tokens": len(says)}, says=says)
            if cases.send(subject, case, is_streamed=False).text.strip() == _ANSWER:
                return guess
        return None

    @functools.cached_property
    def _own_opening(self) -> list[int]:
        cue, said = self._split(turn(_ANSWER, reasoning=THOUGHT), None)
        decode = self._subject.decode
        if cue or THOUGHT not in decode(said):
            return []
        starts = [at for at in range(len(said)) if _ANSWER in decode(said[at:])]
        return said[: max(starts, default=0)]

    @functools.cached_property
    def _markers(self) -> tuple[int, int] | None:
        assert self._subject.puppet
        added = self._subject.puppet.tokenizer.get_added_vocab()
        ends = (each for each in sorted(added) if _ENDS_A_THOUGHT.fullmatch(each))
        pairs = ((end.replace("/", "", 1), end) for end in ends)
        return next(((added[first], added[last]) for first, last in pairs if first in added), None)

    def calling(self, calls: Sequence[Called], tools: list[Json], text: str = "") -> list[int]:
        """Returns the whole answer, or nothing if the template does not write these calls."""
        subject, opening = self._subject, self.opening
        is_own = subject.has_reasoning_parser and bool(self._own_opening)
        try:
            _, said = self._split(turn(text, calls, THOUGHT * is_own), tools)
        except CheckFailed:  # a past call is sent in a case of its own, which will say so
            return []
        if not all(name in subject.decode(said) for name, _ in calls):
            return []
        if subject.has_reasoning_parser and not is_own:
            last = self._markers[1] if self._markers else None
            said = opening + said[said.index(last) + 1 if last in said else 0 :]
        return self._without_the_turns_end(said) + subject.end

    def _without_the_turns_end(self, said: list[int]) -> list[int]:
        subject = self._subject
        _, plain = self._split(turn(_ANSWER), None)
        after = plain[self._end_of(_ANSWER, plain) :]
        said = said[: -len(after)] if after and said[-len(after) :] == after else said
        stops = {*subject.end, *subject.stop_tokens}
        stops |= set([t for t in after if subject.decode([t]) != subject.decode([t], True)][:1])
        return said[: next((at for at, token in enumerate(said) if token in stops), len(said))]

    def _split(self, message: Json, tools: list[Json] | None) -> tuple[list[int], list[int]]:
        """Returns what only the prompt has, and what only the finished turn has."""
        decode = self._subject.decode
        # What comes before the question may depend on which turn is the last.
        prompt, whole = (
            tokens[self._end_of(QUESTION, tokens) :]
            for tokens in (self._checked(ASKED, tools), self._checked([*ASKED, message], tools))
        )
        shared = len(os.path.commonprefix([prompt, whole]))
        cue, said = prompt[shared:], whole[shared:]
        if len(cue) > _LONGEST_CUE:
            raise LeftOut("The template rewrites earlier turns, so no answer was taken from it.")
        if decode(said).startswith(decode(cue)):  # the same text is in other tokens
            return [], said[self._end_of(decode(cue), said) :]
        return cue, said

    def _end_of(self, text: str, tokens: list[int]) -> int:
        """Counts the tokens up to the end of this text, or all of them if it is not there."""
        decode = self._subject.decode
        return bisect.bisect(range(len(tokens)), False, key=lambda at: text in decode(tokens[:at]))

    def _checked(self, messages: list[Json], tools: list[Json] | None = None) -> list[int]:
        try:
            return self.rendered(messages, tools)
        except RequestFailed as failure:
            if failure.status is None:
                raise
            if failure.status in (404, 405):
                raise LeftOut("The server has no /tokenize to render an answer with.") from None
            error = cases.error_of(failure)
            message = f"the chat template does not render a conversation: {error}"
            raise CheckFailed(cases.CHECK, message, "no_rendering", error=error) from None
