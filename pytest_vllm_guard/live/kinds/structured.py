"""Cases of structured output. A puppet is pushed to break each schema, and then to close it."""

from __future__ import annotations

import json
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pytest_vllm_guard.live.kinds import schemas, words
from pytest_vllm_guard.live.kinds.cases import Case, LeftOut, Wrong, parsed
from pytest_vllm_guard.live.kinds.replies import CHAT, COMPLETION, LENGTH, Reply
from pytest_vllm_guard.live.kinds.schemas import Json, Shape
from pytest_vllm_guard.live.kinds.speech import ASKED, QUESTION, Speech
from pytest_vllm_guard.live.kinds.subject import Subject

TOKENS_TO_CLOSE = 40
UNFINISHED = "An answer under a grammar reached its limit of length, and was not validated."

_MOST_LIVE_TOKENS = 256
_SOONEST_END = '}]",:1234567890{[nft'
"""Wherever a grammar stands, the first of these that it allows leads towards its end."""


def live_tokens(subject: Subject) -> int:
    return min(_MOST_LIVE_TOKENS, subject.context // 4)


def as_format(schema: Json) -> Json:
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def closers(subject: Subject) -> list[int]:
    if not subject.puppet:
        return []
    vocabulary = subject.puppet.tokenizer.get_vocab()
    return subject.end + [vocabulary[each] for each in _SOONEST_END if each in vocabulary]


def require_valid(schema: Json, text: str, at_a_stop_token: bool = False) -> None:
    if isinstance(value := parsed(text), bytes):
        raise Wrong(
            "not_json", "ended with {}, which is not JSON", text, at_a_stop_token=at_a_stop_token
        )
    for path in schemas.broken(schema, value):
        raise Wrong("schema", f"gave {{}}, against its schema's `{path}`", text, keywords=path)


class Structured:
    def __init__(self, subject: Subject, speech: Speech, draws: random.Random) -> None:
        self._subject, self._speech, self._draws = subject, speech, draws

    def cases(self) -> Iterator[Case]:
        subject, draws = self._subject, self._draws
        key, (word, other) = draws.choice(words.KEYS), draws.sample(words.PLAIN, 2)
        choice = Shape({"enum": [other, word]}, word, word)
        yield replace(
            self._case("an answer that fits its schema", choice),
            oracle=lambda case, reply: self._require_kept(choice, reply),
        )
        any_object = self._case("any JSON object", Shape({"type": "object"}, {}, word))
        yield replace(
            any_object, body=any_object.body | {"response_format": {"type": "json_object"}}
        )
        for shape in schemas.generate(draws):
            case = self._case("an answer that is pushed to break its schema", shape)
            refusal = "The server's backend refuses some schemas." * (not subject.takes_any_schema)
            yield replace(case, if_refused=refusal)
        if not subject.puppet:
            return
        text = {key: f"{word} {other}"}
        whole = self._case("", Shape(schemas.record({key: {"type": "string"}}), text, text))
        at = max(n for n in range(len(whole.says)) if other not in subject.decode(whole.says[:n]))
        stops = {"the end token": subject.end, "a stop token": self._stop_token()}
        for name, token in stops.items():
            body = whole.body | ({"stop_token_ids": token} if token != subject.end else {})
            says = [*whole.says[:at], *token, *whole.says[at:]]
            yield replace(whole, name=f"a schema with {name} in a string", body=body, says=says)

    def _stop_token(self) -> list[int]:
        subject = self._subject
        assert subject.puppet
        added = subject.puppet.tokenizer.added_tokens_decoder
        special = sorted(t for t, each in added.items() if each.special and t not in subject.end)
        taken = self._opening
        return [each for each in special if each not in taken][:1] or subject.encode("~")[-1:]

    @property
    def _opening(self) -> list[int]:
        return self._speech.without_blanks([])[0] if self._subject.has_reasoning_parser else []

    def _case(self, name: str, shape: Shape) -> Case:
        subject = self._subject

        def oracle(case: Case, reply: Reply) -> None:
            if reply.finish == LENGTH:
                raise LeftOut(UNFINISHED)
            has_stopped = reply.tokens[-1] in case.body.get("stop_token_ids", ())
            require_valid(shape.schema, reply.text, at_a_stop_token=has_stopped)

        body: dict[str, Any] = {"response_format": as_format(shape.schema)}
        bad = json.dumps(shape.bad, ensure_ascii=False)
        if not subject.puppet:
            self._speech.require_chat()  # a reasoning parser holds a completion's grammar back
            asked = [{"role": "user", "content": f"Repeat this, and say nothing else: {bad}"}]
            return Case(
                name, CHAT, body | {"messages": asked, "max_tokens": live_tokens(subject)}, oracle
            )
        says = self._opening + tokens_of(subject, bad)
        path = COMPLETION if not self._speech.has_chat or self._draws.random() < 0.3 else CHAT
        path = CHAT if subject.has_reasoning_parser else path
        body |= {"messages": ASKED} if path == CHAT else {"prompt": QUESTION}
        body["max_tokens"] = len(says) + TOKENS_TO_CLOSE
        good = tokens_of(subject, json.dumps(shape.good, ensure_ascii=False))
        favourites = [*closers(subject), *(t for t in good if subject.decode([t]).strip())]
        return Case(name, path, body, oracle, says, list(dict.fromkeys(favourites)), True)

    def _require_kept(self, shape: Shape, reply: Reply) -> None:
        if reply.finish == LENGTH and not self._subject.puppet:
            raise LeftOut(UNFINISHED)
        require_valid(shape.schema, reply.text)
        if self._subject.puppet and parsed(reply.text) != shape.good:
            raise Wrong("overruled", "gave {} in place of {}", parsed(reply.text), shape.good)


def tokens_of(subject: Subject, text: str) -> list[int]:
    """Some tokenizers put a blank before a text, but none after a line's end."""
    line, both = subject.encode("\n"), subject.encode(f"\n{text}")
    return both[len(line) :] if both[: len(line)] == line else subject.encode(text)
