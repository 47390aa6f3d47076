"""Cases of plain text, for the completion, chat and responses APIs."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pytest_vllm_guard.live.kinds import words
from pytest_vllm_guard.live.kinds.cases import Case, LeftOut, Wrong
from pytest_vllm_guard.live.kinds.decoding import BROKEN, Decoding
from pytest_vllm_guard.live.kinds.replies import CHAT, COMPLETION, RESPONSE, Reply
from pytest_vllm_guard.live.kinds.speech import ASKED, QUESTION, Speech, turn
from pytest_vllm_guard.live.kinds.subject import Subject

_FREE_TOKENS, _LIVE_TOKENS = 4, 24
_LIKELIEST = 4
_BEGINNING = "Three things that a ship may carry are"


class Texts:
    def __init__(self, subject: Subject, speech: Speech, draws: random.Random) -> None:
        self._subject, self._speech, self._draws = subject, speech, draws

    def completions(self) -> Iterator[Case]:
        subject = self._subject
        free = self._completion("a completion", [], max_tokens=_FREE_TOKENS, ignore_eos=True)
        yield self._compared("completions", free, logprobs=_LIKELIEST)
        said = self._sentence(2, 2)
        yield self._completion("a completion of several bytes a character", said + subject.end)
        if specials := self._other_special_tokens():
            says = [*said[:1], self._draws.choice(specials), *self._sentence(1), *subject.end]
            yield self._completion("a completion with a special token", says)
            yield self._completion("a special token that is kept", says, skip_special_tokens=False)
        said = self._sentence(3, 5)
        is_within = {
            at: subject.decode(said[:at]).endswith(BROKEN) for at in range(2, len(said) - 1)
        }
        for where, wanted in (("between", False), ("within", True)):
            if cuts := [at for at in is_within if is_within[at] == wanted]:
                at = self._draws.choice(cuts)
                name = f"a prompt that is cut {where} characters"
                yield self._completion(name, said[at:][:6] + subject.end, prompt=said[:at])
                name = f"an answer that is cut {where} characters"
                yield self._completion(name, said, max_tokens=at)

    def stops(self) -> Iterator[Case]:
        subject, draws = self._subject, self._draws
        said = self._sentence(4, 2)
        text, says = subject.decode(said), said + subject.end

        def piece(size: int) -> str:
            start = draws.randrange(3, len(text) - size)
            return text[start : start + size] if subject.puppet else draws.choice(("e ", "s", ", "))

        yield self._completion("a short stop string", says, stop=[piece(2), "\N{SNOWMAN}"])
        yield self._completion("a stop string of several tokens", says, stop=[piece(10)])
        kept = {"stop": [piece(5)], "include_stop_str_in_output": True}
        yield self._completion("a stop string that is kept", says, **kept)
        yield self._completion("a stop string that never ends", says, stop=[f"{text[-6:]}~~"])
        yield self._completion("a stop token", says, stop_token_ids=[draws.choice(said[1:])])
        yield self._chat("a chat with a stop string", said, stop=[piece(7)])

    def lengths(self) -> Iterator[Case]:
        subject, context = self._subject, self._subject.context
        said = self._sentence(3)
        yield self._completion("an answer of one token", said, max_tokens=1, prompt=said[:1])
        early = self._completion("an end before min_tokens", said[:1] + subject.end, min_tokens=3)
        early = replace(early, body=early.body | {"max_tokens": 4}, favourites=said)
        may_refuse = subject.sends_lumps or not subject.puppet  # some releases do with drafts
        yield replace(
            early, has_grammar=True, if_refused="The server refuses min_tokens." * may_refuse
        )
        # Without a puppet, only the stop strings keep this short.
        soon = {"stop": list(" \ne.")} if not subject.puppet else {}
        name = "a max_tokens beyond the context"
        loose = self._completion(name, said + subject.end, max_tokens=context, **soon)
        yield loose if subject.puppet else replace(loose, oracle=Case.oracle)
        if not subject.reaches_the_edge:
            raise LeftOut("No prompt was as long as the context.")
        room = self._draws.randint(1, 3)
        text = (self._sentence(8) * context)[: context + 1]
        near = text[: context - room]
        yield self._completion(
            "a prompt that fills the context", said, prompt=near, max_tokens=room
        )
        over = self._completion("a prompt beyond the context", said, prompt=text, max_tokens=1)
        yield replace(over, is_invalid=True)

    def chats(self) -> Iterator[Case]:
        self._speech.require_chat()
        body = {"messages": ASKED, "max_tokens": _FREE_TOKENS, "ignore_eos": True}
        free = Case("a chat", CHAT, body)
        yield self._compared("chat", free, logprobs=True, top_logprobs=_LIKELIEST)
        parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION}]}]
        turns = [*ASKED, turn(words.sentence(self._draws, 2, 1)), *parts]
        yield self._chat("a chat of several turns", self._sentence(2, 2), messages=turns)
        system = [{"role": "system", "content": "Be brief."}, *ASKED]
        told = self._chat("a chat with a system prompt", self._sentence(1), messages=system)
        yield replace(told, if_refused="The template takes no system prompt.")
        said = self._sentence(3, 1)
        cut = len(self._speech.opening) + self._draws.randrange(1, len(said))
        yield self._chat("a chat that is cut short", said, max_tokens=cut)

    def responses(self) -> Iterator[Case]:
        self._speech.require_chat()
        for name, cut in (("a response", 0), ("a response that is cut short", 2)):
            chat = self._chat(name, self._sentence(3, 1 - bool(cut)))
            body = {"input": QUESTION, "max_output_tokens": chat.body["max_tokens"] - 3 * bool(cut)}
            yield replace(chat, path=RESPONSE, body=body)

    def reasoning(self) -> Iterator[Case]:
        if not (thought := self._speech.thought):
            raise LeftOut("The model does not reason with the template's arguments as they are.")

        def is_the_thought(case: Case, reply: Reply) -> None:
            if reply.reasoning.strip() != thought:
                raise Wrong(
                    "reasoning", "has the reasoning {}, and not {}", reply.reasoning, thought
                )
            whole.oracle(case, reply)

        whole = self._chat("an answer after reasoning", self._sentence(2, 1))
        yield replace(whole, oracle=is_the_thought)
        decode, opening = self._subject.decode, self._speech.opening
        within = [at for at in range(len(opening)) if decode(opening[:at]).endswith(thought[:-2])]
        for at in within[:1]:
            body = whole.body | {"max_tokens": at}
            yield Case("reasoning that is cut short", CHAT, body, says=opening)

    def _sentence(self, plain: int, wide: int = 0) -> list[int]:
        return self._subject.encode(" " + words.sentence(self._draws, plain, wide))

    def _other_special_tokens(self) -> list[int]:
        subject = self._subject
        added = subject.puppet.tokenizer.added_tokens_decoder if subject.puppet else {}
        ends = {*subject.end, *subject.stop_tokens}
        return sorted(token for token, it in added.items() if it.special and token not in ends)

    def _completion(self, name: str, says: list[int], **options: Any) -> Case:
        body: dict[str, Any] = {"prompt": _BEGINNING, "max_tokens": self._room_for(says)}
        if not self._subject.puppet:  # its /detokenize skips nothing
            body["skip_special_tokens"] = False
        return Case(name, COMPLETION, body | options, Decoding(self._subject), says)

    def _chat(self, name: str, said: list[int], **options: Any) -> Case:
        opening = self._speech.opening
        says = opening + said + self._subject.end
        body = {"messages": ASKED, "max_tokens": self._room_for(says), **options}
        # We cannot know what a live server's parsers take out of the text.
        oracle = Decoding(self._subject, opening) if self._subject.puppet else Case.oracle
        return Case(name, CHAT, body, oracle, says)

    def _room_for(self, says: list[int]) -> int:
        return len(says) + bool(self._subject.end) if self._subject.puppet else _LIVE_TOKENS

    def _compared(self, kind: str, case: Case, **options: Any) -> Case:
        """Its tokens are the model's own, so that they can be held to the reference."""
        if not (puppet := self._subject.puppet):
            return case

        def compare(asked: Case, reply: Reply) -> None:
            case.oracle(asked, reply)
            if len(reply.tables) == len(reply.tokens):
                puppet.compare(kind, reply.prompt + reply.tokens, reply.tables)
            elif not self._subject.has_reasoning_parser:  # which may hold a token back
                words = "has log-probabilities for {} tokens of {}"
                raise Wrong("logprobs", words, len(reply.tables), len(reply.tokens))

        body = case.body | options | {"return_tokens_as_token_ids": True}
        return replace(case, body=body, oracle=compare)
