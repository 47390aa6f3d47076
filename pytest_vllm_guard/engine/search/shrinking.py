"""Makes a scenario smaller for as long as it fails in the same way."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from pytest_vllm_guard.datatypes.engines import Action
from pytest_vllm_guard.engine.search.traffic import Actions, without_misuse

_NEEDED_BY = {"temperature": "n", "ignore_eos": "choice", "logprobs": "logprob_token_ids"}


def shrink(actions: Actions, fails: Callable[[Actions], bool], most_tries: int) -> Actions:
    """It counts tries and not seconds, so that a seed also decides the result."""
    tried = {repr(actions)}

    def is_better(candidate: Actions) -> bool:
        if not candidate or len(tried) > most_tries or repr(candidate) in tried:
            return False
        tried.add(repr(candidate))
        return fails(candidate)

    before = None
    while before != actions:
        before = actions
        for size in filter(None, dict.fromkeys((len(actions) // 2, len(actions) // 4, 1))):
            for at in range(len(actions) - size, -1, -size):
                shorter = without_misuse(actions[:at] + actions[at + size :])
                actions = shorter if is_better(shorter) else actions
        for at in range(len(actions)):
            while better := next(filter(is_better, _with_a_simpler(actions, at)), None):
                actions = better
    return actions


def _with_a_simpler(actions: Actions, at: int) -> Iterator[Actions]:
    return ([*actions[:at], each, *actions[at + 1 :]] for each in _simpler(actions[at]))


def _simpler(action: Action) -> Iterator[Action]:
    options = action.options
    if len(options) > 2:
        yield replace(action, options={k: v for k, v in options.items() if k == "max_tokens"})
    for name in sorted(options.keys() - {"max_tokens"}):
        if _NEEDED_BY.get(name) not in options:
            yield replace(action, options={k: v for k, v in options.items() if k != name})
    for count in _below(options.get("max_tokens", 1)):
        if count >= options.get("min_tokens", 0):
            yield replace(action, options=options | {"max_tokens": count})
    if action.verb in ("add", "update", "follow", "step"):
        *names, size = action.arguments
        yield from (replace(action, arguments=(*names, each)) for each in _below(size))


def _below(number: int) -> list[int]:
    return [each for each in sorted({1, 2, number // 2}) if 0 < each < number]
