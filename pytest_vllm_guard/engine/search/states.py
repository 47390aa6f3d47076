"""Says which states a scenario reached, and counts the mechanisms that it used."""

from __future__ import annotations

import itertools
import zlib
from collections import Counter, defaultdict

from pytest_vllm_guard.datatypes.engines import Action, EngineSetup
from pytest_vllm_guard.engine.oracles.step_report import Batch, Order, StepReport
from pytest_vllm_guard.engine.search.kinds import OF_THE_SETUP, kinds_in

_SENDING = {"add": "requests", "follow": "follow-up turns", "update": "chunks of streams"}
_USUAL_OPTIONS = {"max_tokens", "shared"}


def expected_mechanisms(setup: EngineSetup, kinds: list[str], can_be_late: bool) -> list[str]:
    """A search that counted none of one of these has left that part of the engine out."""
    expected = {
        **dict.fromkeys([*_SENDING.values(), "aborts", "preemptions", "mixed batches"], True),
        "chunked prompts": setup.token_budget < setup.max_model_len,
        "prefix hits": setup.prefix_caching,
        **dict.fromkeys(("accepted drafts", "rejected drafts"), bool(setup.speculation)),
        **dict.fromkeys(("aborts in flight", "updates in flight"), setup.scheduling == "async"),
        **{kind: kind in kinds for kind in ("structured output", *sorted(OF_THE_SETUP))},
        "late work": can_be_late,
    }
    return [name for name, is_expected in expected.items() if is_expected]


class Coverage:
    """A state is a short run of one request's events, or a mixture of requests in one batch."""

    def __init__(self, block: int, length: int) -> None:
        self.states: set[int] = set()
        self.counts = Counter[str]()
        self._block, self._length = block, length
        self._events: dict[str, list[str]] = defaultdict(list)
        self._options: dict[str, set[str]] = defaultdict(set)
        self._in_flight = Counter[str]()

    def note_action(self, action: Action) -> None:
        if action.verb not in (*_SENDING, "abort", "close"):
            return
        name = action.arguments[0]
        is_in_flight = self._in_flight[name] > 0
        if action.verb in _SENDING:
            earlier, now = self._options[name], action.options.keys() - _USUAL_OPTIONS
            for option in earlier ^ now:
                self._reach(action.verb, option, option in now, is_in_flight)
            self._options[name] = now
            self._count(_SENDING[action.verb])
        self.counts |= Counter(kinds_in(action.options))  # a kind counts once in a scenario
        self._count("aborts", action.verb == "abort")
        self._count(
            f"{action.verb}s in flight", is_in_flight and action.verb in ("abort", "update")
        )
        self._note(name, f"{action.verb} {is_in_flight}")

    def note_step(self, step: StepReport) -> None:
        for batch in step.started:
            self._note_start(batch)
        for batch in step.completed:
            for name, order in batch.orders.items():
                self._in_flight[_own(name)] -= 1
                if order.drafts and (kept := len(batch.sampled.get(name, ())) - 1) >= 0:
                    self._count("accepted drafts", kept)
                    self._count("rejected drafts", order.drafts - kept)
                    self._note(name, f"keeps {kept > 0} {kept == order.drafts}")

    def _note_start(self, batch: Batch) -> None:
        for name in batch.preempted:
            self._note(name, "preempted")
        phases = {name: _phase_of(order) for name, order in batch.orders.items()}
        for name, order in batch.orders.items():
            end = order.start + order.size
            crosses = order.start // self._block != end // self._block
            place = f"{crosses} {end % self._block == 0} {end + order.drafts + 1 >= self._length}"
            self._in_flight[_own(name)] += 1
            self._note(name, phases[name], place)
        self._reach(*sorted(set(phases.values())), min(len(phases), 5), batch.prefix_hits > 0)
        options = sorted(set().union(*(self._options[_own(name)] for name in phases)))
        for pair in itertools.combinations(options, 2):
            self._reach(*pair)
        self._count("preemptions", len(batch.preempted))
        self._count("prefix hits", batch.prefix_hits)
        self._count("chunked prompts", list(phases.values()).count("part of a prompt"))
        self._count("mixed batches", len({"prompt" in each for each in phases.values()}) > 1)

    def _note(self, name: str, event: str, place: str = "") -> None:
        name = _own(name)
        events = self._events[name]
        events.append(event)
        self._reach(*events[-3:])
        self._reach(*events[-2:], place)
        for option in self._options[name]:
            self._reach(event, option)

    def _reach(self, *state: object) -> None:
        self.states.add(zlib.crc32(repr(state).encode()))

    def _count(self, name: str, count: int = 1) -> None:
        if count:
            self.counts[name] += count


def _own(name: str) -> str:
    """The recorder adds a `+` to a name that is used again, and vLLM numbers several answers."""
    return name.rstrip("+").rpartition("_")[2]


def _phase_of(order: Order) -> str:
    if order.start + order.size < len(order.tokens):
        return "part of a prompt"
    if order.drafts:
        return "drafts"
    return "end of a prompt" if order.size > 1 or not order.start else "decode"
