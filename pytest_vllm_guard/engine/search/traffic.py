"""Generates valid traffic for a set-up, afresh or by changing a scenario that was of interest."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from pytest_vllm_guard.datatypes.engines import Action, EngineSetup
from pytest_vllm_guard.engine.search.kinds import KINDS, NOT_IN_STREAMS, OF_THE_SETUP, clash

Actions = list[Action]

_PLAIN, _STREAMS = tuple("abcdef"), ("talk", "chat")
_MOST_ACTIONS = 24
_SHARE_OF_CONVERSATIONS = 0.2
_VERBS = {"add": 4, "follow": 2, "update": 6, "close": 1, "abort": 1.5, "preempt": 0.7, "wait": 1}
_VERBS_FOR = {
    **dict.fromkeys(("chunks of streams", "updates in flight"), ("update",)),
    **dict.fromkeys(("aborts", "aborts in flight"), ("abort",)),
    "follow-up turns": ("follow",),
    "prefix hits": ("follow",),
    "preemptions": ("add", "preempt"),
}
_ALLOWED_AFTER = {
    "add": (None, "abort"),
    "follow": (None, "abort"),
    "update": (None, "update", "abort"),
    "close": ("update",),
    "abort": ("add", "follow", "update", "close"),
}


def without_misuse(actions: Iterable[Action]) -> Actions:
    """Drops what no client could do, such as closing a stream that is not open."""
    kept, state = [], dict[str, str]()
    for action in actions:
        if action.verb == "finish":
            state = dict.fromkeys(state, "abort")
        if action.verb in _ALLOWED_AFTER:
            name = action.arguments[0]
            lacks_a_turn = action.verb == "follow" and action.arguments[1] not in state
            if lacks_a_turn or state.get(name) not in _ALLOWED_AFTER[action.verb]:
                continue
            state[name] = action.verb
        kept.append(action)
    return kept


def joined(scenarios: Iterable[Actions]) -> Actions:
    """Makes one scenario of several that one engine played in turn."""
    parts = ([Action("finish"), Action("delay", (0,)), *each] for each in scenarios)
    return [action for part in parts for action in part][2:]


def _with_steady_streams(actions: Actions) -> Iterator[Action]:
    """Most clients give every chunk the first one's options."""
    firsts: dict[str, dict[str, Any]] = {}
    for action in actions:
        if action.verb == "update":
            own = {name: value for name, value in action.options.items() if name != "shared"}
            if (first := firsts.setdefault(action.arguments[0], own)) is not own:
                action = replace(action, options=first)
        yield action


class Traffic:
    def __init__(
        self, setup: EngineSetup, kinds: list[str], block: int, seed: str, can_be_late: bool
    ) -> None:
        """Prefixes are cached in blocks of so many tokens."""
        self._setup, self._block, self._can_be_late = setup, block, can_be_late
        self._random = random.Random(seed)
        self._verbs, self._all_kinds, self._kinds = _VERBS, kinds, list[str]()
        self._is_long = self._is_steady = False
        self.wanted: list[str] = []
        """No scenario has reached these mechanisms yet, so most try to."""

    def fresh(self) -> Actions:
        self._choose_a_theme()
        if self._random.random() < _SHARE_OF_CONVERSATIONS:
            self._verbs = {"update": 6, "step": self._verbs["step"] / 2}
            return self._timed([self._action([]) for _ in range(self._random.randint(3, 7))])
        count, actions = self._random.randint(3, 14), list[Action]()
        while len(actions) < count:
            actions = without_misuse([*actions, self._action(actions)])
        return self._timed(actions)

    def changed(self, scenario: Actions, other: Actions) -> Actions:
        draw, actions = self._random, [each for each in scenario if each.verb != "delay"]
        self._choose_a_theme()
        for _ in range(draw.choice((1, 1, 2, 3, 5))):
            at = draw.randrange(len(actions) + 1)
            match draw.choice(
                ("insert", "insert", "drop", "move", "vary", "vary", "splice", "again")
            ):
                case "insert":
                    actions.insert(at, self._action(actions[:at]))
                case "drop":
                    del actions[at : at + 1]
                case "move" if actions:
                    actions.insert(at, actions.pop(draw.randrange(len(actions))))
                case "vary":
                    actions[at : at + 1] = map(self._varied, actions[at : at + 1])
                case "again":
                    actions[at:at] = map(self._varied, actions[at - 1 : at])
                case "splice":
                    tail = other[draw.randrange(len(other) + 1) :]
                    actions[at:] = (each for each in tail if each.verb != "delay")
        return self._timed(without_misuse(actions)[:_MOST_ACTIONS])

    def _choose_a_theme(self) -> None:
        """Each scenario does without much, so that one bug cannot stand before all others."""
        draw = self._random
        self._verbs = {verb: weight for verb, weight in _VERBS.items() if draw.random() < 0.55}
        self._verbs |= {} if "update" in self._verbs else {"add": 4}
        self._verbs |= {"step": draw.choice((0.5, 4, 4))}
        share = draw.choice((0, 0.08, 0.2))
        self._kinds = [
            kind
            for kind in self._all_kinds
            if draw.random() < (0.7 if kind in OF_THE_SETUP else share)
        ]
        for name in (each for each in self.wanted if draw.random() < 0.6):
            self._verbs |= dict.fromkeys(_VERBS_FOR.get(name, ()), 3)
            self._kinds += [name] * (name in KINDS)
        self._is_long, self._is_steady = draw.random() < 0.15, draw.random() < 0.65

    def _timed(self, actions: Actions) -> Actions:
        if self._is_steady:
            actions = list(_with_steady_streams(actions))
        is_late = self._can_be_late and self._random.random() < 0.7
        return [Action("delay", (self._random.randint(1, 999),))] * is_late + actions

    def _action(self, earlier: Actions) -> Action:
        draw = self._random
        sent = [each.arguments[0] for each in earlier if each.options] or ["a"]
        (verb,) = draw.choices(list(self._verbs), list(self._verbs.values()))
        arguments: tuple[Any, ...] = ()
        match verb:
            case "step":
                arguments = (draw.choice((1, 1, 1, 2, 2, 3, 5)),)
            case "abort":
                arguments = (draw.choice(sent[-3:]),)
            case "close":
                arguments = (draw.choice(_STREAMS),)
            case "add" | "update":
                name = draw.choice(_PLAIN if verb == "add" else (_STREAMS[0], *_STREAMS))
                length, options = self._length(), self._options(verb)
                if length > options["max_tokens"] and draw.random() < 0.3:
                    length -= options["max_tokens"]  # so its answer ends there, and not its prompt
                return Action(verb, (name, length), options)
            case "follow":
                names = draw.choice(_PLAIN), draw.choice(sent)
                return Action(verb, (*names, draw.choice((0, 1, 2, 9))), self._options(verb))
        return Action(verb, arguments)

    def _varied(self, action: Action) -> Action:
        draw = self._random
        if action.verb == "step":
            return Action("step", (max(1, action.arguments[0] + draw.choice((-1, 1))),))
        if action.verb not in ("add", "update", "follow"):
            return action
        *names, length = action.arguments
        match draw.choice(("nudge", "length", "answer", "options")):
            case "nudge":
                return replace(action, arguments=(*names, max(1, length + draw.choice((-1, 1)))))
            case "length":
                return replace(action, arguments=(*names, self._length()))
            case "answer":
                count = max(self._answer_length(), action.options.get("min_tokens", 0))
                return replace(action, options=action.options | {"max_tokens": count})
        return replace(action, options=self._options(action.verb))

    def _length(self) -> int:
        """Most faults lie where a prompt or its answer ends near a block, a step or the context."""
        draw, setup = self._random, self._setup
        if self._is_long and draw.random() < 0.4:
            return setup.max_model_len - draw.randint(1, 3 + setup.drafts)
        if draw.random() < 0.45:
            return draw.choice((1, 1, 2, 1 + setup.drafts, 5, 8, 9))
        if draw.random() < 0.35:
            return draw.randint(1, min(2 * max(self._block, 16), setup.max_model_len // 2))
        edges = (self._block, self._block, 2 * self._block, setup.token_budget)
        edge = draw.choice([each for each in edges if each < setup.max_model_len] or [16])
        return max(1, edge + draw.choice((-4, -3, -2, -1, -1, 0, 0, 1, 8)))

    def _answer_length(self) -> int:
        return self._random.choice((1, 1, 2, 2, 3, 4, 5, 8, 12, 18))

    def _options(self, verb: str) -> dict[str, Any]:
        draw, options = self._random, dict[str, Any](max_tokens=self._answer_length())
        may_share = verb != "follow" and self._block < self._setup.max_model_len
        if may_share and draw.random() < 0.3:
            options["shared"] = draw.choice((self._block, self._block, self._block - 1, 8))
        for kind in self._kinds:
            more = draw.choice(KINDS[kind])
            is_refused = verb == "update" and NOT_IN_STREAMS & more.keys()
            if draw.random() < 0.5 and not (is_refused or clash(options, more)):
                options |= more
        options["max_tokens"] = max(options["max_tokens"], options.get("min_tokens", 0))
        return options
