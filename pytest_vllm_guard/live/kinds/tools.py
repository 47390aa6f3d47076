"""Cases of tool calls. A puppet says a call as its template writes it, and we must get it back."""

from __future__ import annotations

import contextlib
import functools
import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from pytest_vllm_guard.live.kinds import cases, schemas, structured, words
from pytest_vllm_guard.live.kinds.cases import Case, LeftOut, Wrong, parsed
from pytest_vllm_guard.live.kinds.replies import CALLS, CHAT, LENGTH, Reply
from pytest_vllm_guard.live.kinds.speech import ASKED, Called, Json, Speech, turn
from pytest_vllm_guard.live.kinds.subject import Subject

PLAIN_CALL = "a call"
_NO_TOOLS = "The server refuses tools, so no call was checked."


def _values(draws: random.Random) -> list[tuple[Json, Any]]:
    text, one, other = {"type": "string"}, *draws.sample(words.PLAIN, 2)
    return [
        (text, words.sentence(draws, 1, 2)),
        (text, draws.choice([f'{one} "{other}"', f"{one}\n{other}", f"{{{one}}}\\"])),
        (text, draws.choice(["17", "true"])),
        ({"type": "integer"}, draws.randint(-99, 999)),
        ({"type": "number"}, draws.randint(1, 99) + 0.5),
        ({"type": "boolean"}, draws.random() < 0.5),
        ({"type": "array", "items": text}, [one, other]),
        (schemas.record({one: {"type": "integer"}}), {one: draws.randint(0, 9)}),
    ]


def _tool(name: str, properties: Json, **more: object) -> Json:
    function = {"name": name, "description": name.replace("_", " ")}
    return {
        "type": "function",
        "function": function | {"parameters": schemas.record(properties)} | more,
    }


def are_hidden(subject: Subject) -> bool:
    """Whether the chat template renders the same prompt with a tool and without."""
    render = functools.partial(Speech(subject).rendered_if_it_can, ASKED)
    with contextlib.suppress(LeftOut):
        return not subject.lacks_chat and [] != render([_tool(words.TOOLS[0], {})]) == render(None)
    return False


class Tools:
    def __init__(self, subject: Subject, speech: Speech, draws: random.Random) -> None:
        self._subject, self._speech, self._draws = subject, speech, draws
        values = _values(draws)
        draws.shuffle(values)
        keyed = list(zip(words.KEYS, values, strict=True))
        groups = dict(zip(words.TOOLS, (keyed[:4], keyed[4:], []), strict=False))
        self._tools = {n: _tool(n, {k: v[0] for k, v in group}) for n, group in groups.items()}
        self._calls = [(name, {k: v[1] for k, v in group}) for name, group in groups.items()]
        # Whatever a grammar makes of a push, a call of this tool is soon complete.
        self._allowed, self._forbidden = draws.sample(words.PLAIN, 2)
        one_word = {words.KEYS[0]: {"type": "string", "enum": [self._allowed]}}
        self._closed = _tool(words.TOOLS[-1], one_word, strict=True)

    def calls(self) -> Iterator[Case]:
        subject = self._subject
        self._speech.require_chat()
        first, second, bare = self._calls
        result = {"role": "tool", "tool_call_id": "call00000", "name": first[0], "content": "7"}
        body = self._body([first], messages=[*ASKED, turn("", [first]), result], max_tokens=2)
        yield self._fitted(Case("a turn after a tool's result", CHAT, body))
        if not subject.puppet:
            for call in (first, second):
                asked = [{"role": "user", "content": f"Call {call[0]} with {json.dumps(call[1])}"}]
                body = self._body(
                    [call], messages=asked, max_tokens=structured.live_tokens(subject)
                )
                yield self._fitted(Case("a question with a tool", CHAT, body))
            return
        text = words.sentence(self._draws, 2)
        says = self._speech.opening + subject.encode(text) + subject.end
        yield self._said("an answer that calls no tool", [], says, text, self._body([first]))
        whole = self._calling(PLAIN_CALL, [first])
        yield whole
        yield self._calling("a call after some text", [second], text)
        yield self._calling("a call with no arguments", [bare])
        start = len(self._speech.opening) + 1
        middle = (start + len(whole.says)) // 2
        for low, high in ((start, middle), (middle, len(whole.says) - 6)):
            body = whole.body | {"max_tokens": self._draws.randint(low, max(low, high))}
            yield replace(whole, name="a call that is cut short", body=body, oracle=_require_cut)
        yield self._calling("two calls", [self._closed_call(self._allowed), first])

    def with_grammars(self) -> Iterator[Case]:
        subject = self._subject
        self._speech.require_chat()
        body = {
            "messages": ASKED,
            "tools": [self._closed],
            "max_tokens": structured.live_tokens(subject),
        }
        wrong = Case("", CHAT, body, self._require_a_valid_call)
        if subject.puppet:
            right = self._under_a_grammar("a call of a strict tool", self._allowed, True)
            says = self._under_a_grammar("", self._forbidden, True).says
            favourites = [*(t for t in right.says if t not in says), *right.favourites]
            wrong = replace(right, oracle=wrong.oracle, says=says, favourites=favourites)
        named = {"type": "function", "function": {"name": words.TOOLS[-1]}}
        for name, choice in (("a required call", "required"), ("a named call", named)):
            yield self._fitted(replace(wrong, name=name, body=wrong.body | {"tool_choice": choice}))
        if subject.puppet:
            yield right
            yield from self._beside_a_format(is_strict=True)
            yield from self._beside_a_format(is_strict=False)

    def _under_a_grammar(self, name: str, word: str, is_strict: bool) -> Case:
        """A grammar may have other blanks than the template, and the call is then its own."""
        case = self._calling(name, [self._closed_call(word)], is_strict=is_strict)
        opening, call = self._speech.without_blanks(list(case.says))
        says, subject = opening + call, self._subject

        def oracle(asked: Case, reply: Reply) -> None:
            if reply.tokens != says and not reply.calls and "response_format" in asked.body:
                has_a_grammar = is_strict and subject.has_grammar_of_calls is not False
                clue = "" if has_a_grammar else "no_grammar_of_calls"
                raise Wrong("call_masked", "was forced to be {}", reply.text, clue=clue)
            (case.oracle if reply.tokens == says else self._require_a_valid_call)(asked, reply)

        body = case.body | {"max_tokens": len(says) + structured.TOKENS_TO_CLOSE}
        # A model would say a marker as one token, and not spell it out.
        markers = subject.puppet.tokenizer.added_tokens_decoder if subject.puppet else {}
        ending = [token for token in reversed(call) if token in markers]
        favourites = list(dict.fromkeys(structured.closers(subject) + ending))
        return Case(name, CHAT, body, oracle, says, favourites, has_grammar=True)

    def _beside_a_format(self, is_strict: bool) -> Iterator[Case]:
        """The model may then call a tool, or answer in that format."""
        key, tool = words.KEYS[1], "a strict tool" if is_strict else "a tool"
        schema = schemas.record({key: {"type": "boolean"}})
        call = self._under_a_grammar(f"a call of {tool} beside a format", self._allowed, is_strict)
        call = replace(call, body=call.body | {"response_format": structured.as_format(schema)})
        yield call

        def oracle(case: Case, reply: Reply) -> None:
            if reply.finish == LENGTH:
                raise LeftOut(structured.UNFINISHED)
            structured.require_valid(schema, reply.text)

        says = self._speech.without_blanks([])[0]
        says += structured.tokens_of(self._subject, json.dumps({key: 7}))
        yield replace(call, name=f"a format beside {tool}", oracle=oracle, says=says)

    def _closed_call(self, word: str) -> Called:
        return words.TOOLS[-1], {words.KEYS[0]: word}

    def _body(self, calls: Sequence[Called], is_strict: bool = False, **more: Any) -> Json:
        """It offers only the tools that it needs, since each makes the prompt longer."""
        lax = {key: value for key, value in self._closed["function"].items() if key != "strict"}
        closed = self._closed if is_strict else self._closed | {"function": lax}
        tools = [self._tools.get(name, closed) for name, _ in calls]
        return {"messages": ASKED, "tools": tools, "tool_choice": "auto", **more}

    def _fitted(self, case: Case) -> Case:
        if not self._subject.puppet:
            return replace(case, if_refused=_NO_TOOLS)
        prompt = self._speech.rendered_if_it_can(case.body["messages"], case.body["tools"])
        if len(prompt) + case.body["max_tokens"] > self._subject.context:
            raise LeftOut("The context is too short for a prompt with tools.")
        return case

    def _calling(
        self, name: str, calls: list[Called], text: str = "", is_strict: bool = False
    ) -> Case:
        body = self._body(calls, is_strict)
        if not self._is_written:
            says = self._in_the_commonest_form(calls, text)
        elif not (says := self._speech.calling(calls, body["tools"], text)):
            raise LeftOut(f"The template does not write {name or 'a call of a strict tool'}.")
        if text not in self._subject.decode(says).partition(calls[0][0])[0]:
            return self._calling(name, calls)  # the template has no text before a call
        case = self._said(name, calls, says, text, body)
        return replace(case, has_grammar=True)  # some parsers have one for every call

    @functools.cached_property
    def _is_written(self) -> bool:
        """If the template writes no call, we guess at one. That counts if the parser takes it."""
        calls = [self._closed_call(self._allowed)]
        if self._speech.calling(calls, (body := self._body(calls))["tools"]):
            return True
        guess = self._said("", calls, self._in_the_commonest_form(calls, ""), "", body)
        got = cases.send(self._subject, guess, is_streamed=False).calls
        if [(call.name, parsed(call.arguments)) for call in got] != calls:
            raise LeftOut("The chat template writes no tool call, so the model said none.")
        return False

    def _in_the_commonest_form(self, calls: list[Called], text: str) -> list[int]:
        bodies = (json.dumps({"name": n, "arguments": a}, ensure_ascii=False) for n, a in calls)
        lines = [text] * bool(text) + [f"<tool_call>\n{each}\n</tool_call>" for each in bodies]
        return self._speech.opening + self._subject.encode("\n".join(lines)) + self._subject.end

    def _said(self, name: str, calls: list[Called], says: list[int], text: str, body: Json) -> Case:
        subject = self._subject
        thought = self._speech.thought * (self._speech.thought in subject.decode(says))

        def oracle(case: Case, reply: Reply) -> None:
            got = [(call.name, parsed(call.arguments or "{}")) for call in reply.calls]
            if _spelled(got) != _spelled(calls):
                shown = "came back as {}, and not {}"
                raise Wrong("calls", shown, got or reply.text, calls, calls=len(got))
            if calls and reply.finish != CALLS:
                raise Wrong("finish", "ended for the reason {}", reply.finish)
            if text not in reply.text or any(name in reply.text for name, _ in calls):
                raise Wrong("text", "has the text {}, and not {}", reply.text, text)
            if reply.reasoning.strip() != thought:
                raise Wrong(
                    "reasoning", "has the reasoning {}, and not {}", reply.reasoning, thought
                )

        room = len(says) + structured.TOKENS_TO_CLOSE // 4
        return self._fitted(Case(name, CHAT, body | {"max_tokens": room}, oracle, says))

    def _require_a_valid_call(self, case: Case, reply: Reply) -> None:
        assert reply.counted
        if reply.counted[1] >= case.body["max_tokens"]:
            raise LeftOut(structured.UNFINISHED)
        function = self._closed["function"]
        if {call.name for call in reply.calls} != {function["name"]}:
            got = [call.name for call in reply.calls] or reply.text
            raise Wrong("no_call", "came back as {}", got)
        for call in reply.calls:
            is_as_pushed = parsed(call.arguments) == self._closed_call(self._forbidden)[1]
            if is_as_pushed and not self._subject.can_force_a_call:
                raise LeftOut("Its tool parser does not hold a required call to the tool's schema.")
            structured.require_valid(function["parameters"], call.arguments)


def _spelled(calls: Sequence[tuple[str, Any]]) -> str:
    """Python takes True for 1, and a client does not."""
    return json.dumps(calls, sort_keys=True, default=repr)


def _require_cut(case: Case, reply: Reply) -> None:
    """A client runs a call that is said to be complete."""
    if reply.finish != LENGTH:
        raise Wrong("cut_call", "ended for the reason {}, as if it were whole", reply.finish)
