"""The oracle of plain text: it is the decoding of the tokens, and ends where the request says."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_vllm_guard.live.kinds.cases import Case, Wrong
from pytest_vllm_guard.live.kinds.replies import COMPLETION, LENGTH, STOP, Reply
from pytest_vllm_guard.live.kinds.subject import Subject

BROKEN = "\ufffd"

_TOKENS_OF_CONTEXT = 16
_TIDIED_BLANK = re.compile(r" +(?=[.?!,']|n't)|(?<=') +")
"""A server's /detokenize may drop these, as transformers 4 does for some tokenizers."""


@dataclass(frozen=True)
class Decoding:
    subject: Subject
    opening: Sequence[int] = ()
    """A parser takes these first tokens out of the text."""

    def __call__(self, case: Case, reply: Reply) -> None:
        assert reply.counted
        body, tokens = case.body, reply.tokens
        prompt = body.get("prompt") if isinstance(body.get("prompt"), list) else reply.prompt
        if (counts := (len(prompt or ()) or reply.counted[0], len(tokens))) != reply.counted:
            raise Wrong("usage", "has a usage of {} tokens, and not {}", reply.counted, counts)
        limit = body.get("max_tokens") or body.get("max_output_tokens") or self.subject.context
        limit = min(limit, self.subject.context - counts[0])
        stops = [*body.get("stop_token_ids", ()), *self.subject.end * ("ignore_eos" not in body)]
        if len(tokens) > limit or set(tokens[:-1]) & set(stops):
            raise Wrong("runs_on", "went on past its end, for {} tokens in all", len(tokens))
        if len(tokens) < body.get("min_tokens", 0):
            raise Wrong("too_short", "ended after {} tokens, before its min_tokens", len(tokens))
        has_stopped = tokens[-1] in stops
        readings = [(tokens[:-1], STOP)] if has_stopped else [(tokens, LENGTH)]
        if not (has_stopped or "ignore_eos" in body or (self.subject.puppet and case.says)):
            readings.append((tokens[:-1], STOP))  # we do not know all that a model may end with
        before = [*(prompt or ()), *self.opening]
        texts_of = [(self._texts(case, before, spoken), finish) for spoken, finish in readings]
        if not all(texts for texts, _ in texts_of):
            return
        ends = [self._with_stop_strings(case, t, why) for texts, why in texts_of for t in texts]
        due = [finish for _, finish in ends if finish == STOP or len(tokens) == limit]
        if reply.finish not in due:
            words = "ended for the reason {} after {} tokens, where {} were allowed"
            raise Wrong("finish", words, reply.finish, len(tokens), limit)
        is_parsed = case.path != COMPLETION and self.subject.has_reasoning_parser
        texts = [self._plain(text, is_parsed) for text, finish in ends if finish == reply.finish]
        if (got := self._plain(reply.text, is_parsed)) not in texts:
            is_cut = self.subject.decode((prompt or [])[-_TOKENS_OF_CONTEXT:]).endswith(BROKEN)
            has_more = any(got.endswith(text) for text in texts if text)
            clue = "more_after_a_cut_character" * (is_cut and has_more)
            raise Wrong(
                "text", "has the text {}, and its tokens spell {}", got, texts[0], clue=clue
            )

    def _plain(self, text: str, is_parsed: bool) -> str:
        text = text.strip(BROKEN + " \n" * is_parsed)
        return text if self.subject.puppet else _TIDIED_BLANK.sub("", text)

    def _texts(self, case: Case, prompt: list[int], tokens: list[int]) -> list[str]:
        """A token that ends within a character may be shown or held back, at either end."""
        skips = case.body.get("skip_special_tokens", True)
        prompt = prompt[-_TOKENS_OF_CONTEXT:]
        every = prompt + tokens[len(self.opening) :]

        def decoded(count: int) -> str:
            return self.subject.decode(every[:count], skips)

        whole = decoded(len(every))

        def edges(count: int) -> range:
            last = len(os.path.commonprefix([text := decoded(count), whole]))
            is_cut = text.endswith(BROKEN)
            while count and text.endswith(BROKEN):
                text = decoded(count := count - 1)
            return range(min(len(text), last), last + is_cut + 1)

        starts, ends = edges(len(prompt)), edges(len(every))
        if BROKEN in whole[starts[-1] :].strip(BROKEN):
            return []  # decoders differ on bytes that are no text
        return [whole[start:end] for start in starts for end in reversed(ends)]

    def _with_stop_strings(self, case: Case, text: str, finish: str) -> tuple[str, str]:
        found = [(text.index(each), each) for each in case.body.get("stop", ()) if each in text]
        if not found:
            return text, finish
        start, string = min(found)
        return text[:start] + string * case.body.get("include_stop_str_in_output", False), STOP
