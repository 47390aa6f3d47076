"""Sends each case streamed and not, and holds both replies to its oracle and to each other."""

from __future__ import annotations

import contextlib
import json
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from multiprocessing.pool import ThreadPool
from typing import Any

from pytest_vllm_guard.core.secrets import hide_in_text
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked, Symptom
from pytest_vllm_guard.live.client import RequestFailed
from pytest_vllm_guard.live.kinds import replies
from pytest_vllm_guard.live.kinds.replies import COMPLETION, LENGTH, RESPONSE, Reply
from pytest_vllm_guard.live.kinds.subject import Outcome, Subject

CHECK = "requests"
# A model's generation_config.json may set any of these.
GREEDY = {"temperature": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}

_LONGEST_QUOTE = 120
_TRIES_ALONE = 2
_ODD_REPLY = (AttributeError, LookupError, TypeError, ValueError)


class LeftOut(Exception):
    """The deployment has nothing for this request to check. Its message is a sentence."""


class Wrong(Exception):
    """An oracle raises this. `words` follow the case's name, and each {} takes a `quoted` value."""

    def __init__(
        self, code: str, words: str, *quoted: object, clue: str = "", **values: object
    ) -> None:
        super().__init__(words)
        self.clues = (clue,) if clue else ()
        self.code, self.words, self.quoted, self.values = code, words, quoted, values


@dataclass(frozen=True)
class Case:
    name: str
    path: str
    body: dict[str, Any]
    oracle: Callable[[Case, Reply], None] = lambda case, reply: None
    says: Sequence[int] = ()
    """A puppet is pushed to say this, and else the `favourites`."""
    favourites: Sequence[int] = ()
    has_grammar: bool = False
    """The server may overrule the push."""
    if_refused: str = ""
    """If the server has the right to refuse it, this says what is then left out."""
    is_invalid: bool = False


def send(subject: Subject, case: Case, is_streamed: bool) -> Reply:
    with contextlib.closing(events_of(subject, case, is_streamed)) as events:
        reply = replies.read(case.path, events, is_streamed)
    if case.path == RESPONSE and subject.puppet and reply.counted and not case.has_grammar:
        reply.tokens = list(case.says[: reply.counted[1]])
    return reply


def events_of(subject: Subject, case: Case, is_streamed: bool, seconds: float = 0) -> Any:
    """This is a generator, and closing it drops the connection."""
    name = f"guard{uuid.uuid4().hex[:16]}"
    body = {"model": subject.model, "request_id": name, **GREEDY, **case.body}
    if case.path == RESPONSE:
        body |= {"store": False, "stream": is_streamed}
    else:
        body["return_token_ids"] = True
        body |= {"stream": True, "stream_options": {"include_usage": True}} if is_streamed else {}
    if subject.puppet and (case.says or case.favourites):
        subject.puppet.script(name, list(case.says), case.favourites)
    with subject.sending() if subject.sending else contextlib.nullcontext(subject.seconds) as limit:
        if is_streamed:
            yield from subject.server.stream(case.path, body, seconds or limit)
        else:
            yield subject.server.ask(case.path, body, seconds or limit)


def play(subject: Subject, cases: Sequence[Case], outcome: Outcome) -> None:
    """Raises RequestFailed if the server stalls or dies, since nothing more can be learned."""

    def attempt(job: tuple[Case, bool]) -> Reply | Exception:
        outcome.requests += 1
        try:
            return send(subject, *job)
        except (RequestFailed, *_ODD_REPLY) as error:
            has_reply = not isinstance(error, RequestFailed) or (error.status or 500) < 500
            if not has_reply and (_has_stalled(error) or subject.server.health() != 200):
                raise
            return error

    jobs = [(case, is_streamed) for case in cases for is_streamed in (False, True)]
    with ThreadPool(subject.at_once) as pool:
        got = pool.map(attempt, jobs, chunksize=1)
    for case, whole, streamed in zip(cases, got[::2], got[1::2], strict=True):
        if case.name not in outcome.cases and (isinstance(whole, Reply) or case.is_invalid):
            outcome.cases.append(case.name)
        with noting(outcome):
            fault = _fault_of(subject, case, whole, streamed)
            # A busy front end joins tokens, and a verdict must not depend on this machine's load.
            for _ in range(_TRIES_ALONE if subject.puppet and not subject.sends_lumps else 0):
                is_lumpy = isinstance(streamed, Exception) or streamed.has_lumps
                if fault and is_lumpy and fault.values["streamed"] == "True":
                    streamed = attempt((case, True))
                    if not (fault := _fault_of(subject, case, whole, streamed)):
                        raise LeftOut(f"The stream of {case.name} was wrong only under load.")
            outcome.faults += [fault] if fault else []


@contextlib.contextmanager
def noting(outcome: Outcome) -> Iterator[None]:
    try:
        yield
    except LeftOut as reason:
        outcome.left_out = list(dict.fromkeys([*outcome.left_out, str(reason)]))
    except Unscripted as reason:
        outcome.gaps = list(dict.fromkeys([*outcome.gaps, str(reason)]))
    except CheckFailed as failure:
        outcome.faults += failure.symptoms


class Unscripted(NotChecked):
    pass


def _has_stalled(error: Exception) -> bool:
    return isinstance(error, RequestFailed) and error.timed_out


def _fault_of(
    subject: Subject, case: Case, whole: Reply | Exception, streamed: Reply | Exception
) -> Symptom | None:
    is_streamed, inconclusive = False, None
    try:
        for is_streamed, reply in ((False, whole), (True, streamed)):
            if is_streamed and isinstance(whole, Reply) and isinstance(reply, Reply):
                _require_something(subject, whole, reply)
            try:
                _judge(subject, case, reply)
            except LeftOut as reason:
                inconclusive = reason
        if isinstance(whole, Reply) and isinstance(streamed, Reply):
            _require_agreement(subject, case, whole, streamed)
    except Wrong as wrong:
        # A live server's text may come from a system prompt, and its record keeps no text.
        quoted = (_quote(each) if subject.puppet else _summary(each) for each in wrong.quoted)
        message = f"{case.name}{', streamed,' * is_streamed} {wrong.words.format(*quoted)}"
        values = {"case": case.name, "streamed": is_streamed, **wrong.values}
        symptom = CheckFailed(CHECK, message, wrong.code, **values).symptoms[0]
        has_reasoned = isinstance(whole, Reply) and whole.reasoning
        is_held_back = is_streamed and "stop" in case.body and has_reasoned
        clues = ("stop_string_after_reasoning",) if is_held_back else wrong.clues
        return replace(symptom, clues=clues)
    if inconclusive:
        raise inconclusive
    return None


def _judge(subject: Subject, case: Case, reply: Reply | Exception) -> None:
    if isinstance(reply, RequestFailed):
        return _judge_error(case, reply)
    if isinstance(reply, Exception):
        raise Wrong("malformed", "got a reply that no client could read ({})", repr(reply))
    if case.is_invalid:
        raise Wrong("accepted", "was not refused")
    if not (reply.finish and reply.counted):
        raise Wrong("unfinished", "got no reason for its end, or no usage")
    if case.path != RESPONSE and not reply.tokens:
        if subject.puppet:
            raise Wrong("no_tokens", "got no ids of tokens")
        raise LeftOut("The server gives no ids of tokens, so its text was not checked.")
    pushed = zip(reply.tokens, case.says, strict=False)
    if subject.puppet and not case.has_grammar and any(said != due for said, due in pushed):
        if reply.tokens != list(case.says[: len(reply.tokens)]) and len(reply.tokens) >= min(
            reply.counted[1], len(case.says)
        ):
            raise Unscripted("The miniature did not say what it was pushed to say.")
        raise Wrong("lost_tokens", "lacks some of its tokens")
    return case.oracle(case, reply)


def _require_something(subject: Subject, whole: Reply, streamed: Reply) -> None:
    has_nothing = not (streamed.text or streamed.reasoning or streamed.calls)
    if has_nothing and whole.text and whole.finish != LENGTH and whole.tokens == streamed.tokens:
        clue = "begins_as_a_call" * whole.text.startswith("{")
        words = "has no text, and {} when not streamed"
        raise Wrong("empty", words, whole.text, clue=clue, tool_parser=subject.tool_parser)


def error_of(failure: RequestFailed) -> str:
    with contextlib.suppress(*_ODD_REPLY):
        body = json.loads(failure.body)
        return hide_in_text(" ".join(body.get("error", body)["message"].split()))[:300]
    return hide_in_text(str(failure))


def _judge_error(case: Case, failure: RequestFailed) -> None:
    status, error = failure.stated_status or 500, error_of(failure)
    words = error.replace("{", "{{").replace("}", "}}")
    if case.path != COMPLETION and status in (404, 405, 501):
        raise LeftOut(f"The server has no {case.path}.")
    if not 400 <= status < 500:
        raise Wrong("failed", f"failed in the server: {words}", error=error)
    if case.if_refused:
        raise LeftOut(case.if_refused)
    if not case.is_invalid:
        raise Wrong("refused", f"was refused with HTTP {status}: {words}", error=error)


def _require_agreement(subject: Subject, case: Case, whole: Reply, streamed: Reply) -> None:
    """A near tie may give other tokens. Parsers may differ in the blanks around a part."""
    if not whole.tokens or whole.tokens != streamed.tokens:
        return
    # A stream cannot take back what it sent before a cut, or before markup turned out senseless.
    is_parsed = subject.tool_parser or subject.has_reasoning_parser
    is_senseless = is_parsed and case.path != COMPLETION and not case.says
    may_have_markup = "tools" in case.body or (streamed.reasoning and not subject.puppet)
    parts = ["counted"]
    if not (is_senseless or (may_have_markup and whole.finish == LENGTH)):
        parts += ["text", "reasoning", "calls", "finish"]
    one, other = (vars(_plain(case, each)) for each in (whole, streamed))
    for part in parts:
        if one[part] != other[part]:
            words = f"differs in its {part}: {{}}, against {{}} when not streamed"
            raise Wrong("differs", words, other[part], one[part], part=part)


def _plain(case: Case, reply: Reply) -> Reply:
    if case.path == COMPLETION:
        return reply
    calls: list[Any] = [(call.name, parsed(call.arguments or "{}")) for call in reply.calls]
    return replace(reply, text=reply.text.strip(), reasoning=reply.reasoning.strip(), calls=calls)


def parsed(text: str) -> Any:
    """Returns bytes for what is not JSON, since no schema and no JSON value can match them."""
    try:
        return json.loads(text)
    except (RecursionError, ValueError):
        return text.encode(errors="replace")


def _quote(value: object) -> str:
    text = repr(value.decode() if isinstance(value, bytes) else value)
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."


def _summary(value: object) -> str:
    if isinstance(value, int) or value in (None, replies.STOP, LENGTH, replies.CALLS):
        return repr(value)
    return f"{len(value if isinstance(value, str | bytes) else repr(value))} characters"
