"""Tracks what one request sent, and checks what comes back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pytest_vllm_guard.core.findings import locate
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.engine.drivers.front_end import Call, is_lack_of_support
from pytest_vllm_guard.engine.oracles.transcript import Transcript

News = list[tuple[int, float | None]]


class Request:
    """It must get exactly `owed` tokens, unless it is aborted."""

    def __init__(self, name: str, call: Call, owed: int, index: int = 0) -> None:
        self.name, self.call, self._owed = name, call, owed
        self.reply = call.replies[index]
        self.is_aborted = False
        self._judged = 0
        self._end_was_judged = False

    @property
    def is_live(self) -> bool:
        return not (self.is_aborted or self._end_was_judged)

    @property
    def is_awaited(self) -> bool:
        """Says whether its client waits for a token, or for the request to end."""
        return self.is_live

    @property
    def has_news(self) -> bool:
        return self.is_live and (self.call.has_ended or len(self.reply.received) > self._judged)

    def abort(self) -> None:
        self.is_aborted = True
        self.call.abort()

    def take_news(self) -> tuple[News, bool]:
        """Returns the tokens received since the last call, and whether the request has ended."""
        news, self._judged = self.reply.received[self._judged :], len(self.reply.received)
        self._end_was_judged = self.call.has_ended
        return news, self._end_was_judged

    def judge(self, news: News, has_ended: bool) -> Iterator[CheckFailed]:
        if self.call.error:
            raise self.call.error
        if has_ended and self._judged != self._owed:
            message = f"a request for {self._owed} tokens ended with {self._judged}"
            yield CheckFailed("tokens", message, "count")


class ComparedRequest(Request):
    """It is the tiny model's, so a transcript knows each token that it is owed."""

    def __init__(
        self, name: str, call: Call, is_stream: bool, transcript: Transcript, index: int = 0
    ) -> None:
        super().__init__(name, call, 0, index)
        self.is_stream = self.is_open = is_stream
        self.chunks: list[Mapping[str, Any]] = []
        """This holds the sampling options of each chunk."""
        self.transcript = transcript
        self.ended_a_turn_on_drafts = self._had_a_fault = False

    @property
    def is_awaited(self) -> bool:
        return self.is_live and (self.transcript.is_owed or not self.is_open)

    def send(self, prompt: Sequence[int], options: Mapping[str, Any]) -> None:
        if self.is_stream:
            self.call.send(prompt, options)
        self.chunks.append(options)
        self.transcript.send(prompt, options)

    def close(self) -> None:
        self.is_open = False
        self.call.close()

    def abort(self) -> None:
        self.is_open = False
        super().abort()

    def judge(self, news: News, has_ended: bool) -> Iterator[CheckFailed]:
        # A stream's chunks may differ in whether they ask for tables.
        tables = [] if self.is_stream else self.reply.tables[self._judged - len(news) :]
        for (token, logprob), table in zip(news, [*tables, *[None] * len(news)], strict=False):
            try:
                self.transcript.receive(token, logprob, table)
            except CheckFailed as wrong:
                self._had_a_fault = True
                yield wrong
        self.ended_a_turn_on_drafts |= len(news) > 1 and self.transcript.is_between_answers
        if not has_ended or self.transcript.overflowed:
            return
        if error := self.call.error:
            cause = error.__cause__ or error
            if is_lack_of_support(cause):
                raise NotChecked(f"this vLLM declines the request: {cause}")
            message = f"{self.name!r} was valid, and failed with {locate(cause)}"
            yield CheckFailed("harm", message, "failed", request=self.name, error=locate(cause))
        elif self.transcript.is_owed:
            message = f"{self.name!r} ended with tokens still owed"
            yield self.with_clue(CheckFailed("tokens", message, "owed", request=self.name))
        elif self.is_open:
            message = f"the stream {self.name!r} was ended while it was open"
            yield CheckFailed("harm", message, "ended", request=self.name)
        else:
            try:
                self._judge_the_whole()
            except CheckFailed as wrong:
                yield wrong

    def _judge_the_whole(self) -> None:
        if not self.is_stream and self.chunks[0].get("prompt_logprobs") is not None:
            self.transcript.judge_prompt(self.call.prompt_tables)
        if not self._had_a_fault:
            reason = None if self.is_stream else self.reply.reason or "no reason"
            self.transcript.judge_end(self.reply.text, reason)

    def with_clue(self, failure: CheckFailed) -> CheckFailed:
        """Names a mistake that would leave it with as many tokens as it has, if there is one."""
        limit = self.chunks[0]["max_tokens"]
        is_stale = limit and len(self.reply.received) == limit * len(self.chunks)
        if is_stale and "max_tokens" in self.changed_options():
            words = "each chunk got as many tokens as the first asked for"
            return failure.with_clue("first_max_tokens", words)
        return failure

    def changed_options(self) -> set[str]:
        names = {name for chunk in self.chunks for name in chunk}
        return {
            name
            for name in names
            if any(c.get(name) != self.chunks[0].get(name) for c in self.chunks)
        }
