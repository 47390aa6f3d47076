"""Records a scenario's actions and the engine's steps, for the report of a failure."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, Protocol

from pytest_vllm_guard.datatypes.engines import Action, EngineSetup
from pytest_vllm_guard.engine.oracles.step_report import Order, StepReport


class Span(NamedTuple):
    start: int
    size: int
    drafts: int


class Listener(Protocol):
    def note_action(self, action: Action) -> None: ...

    def note_step(self, step: StepReport) -> None: ...


class History:
    def __init__(self) -> None:
        self.actions: list[Action] = []
        self.listener: Listener | None = None
        self.steps = 0
        self.totals = Counter[str]()
        self.sampled = Counter[str]()
        """The worker has sampled so many tokens for each request."""
        self._spans: set[tuple[str, Span]] = set()
        self._lines: list[str] = []

    def note_action(self, action: Action) -> None:
        self.actions.append(action)
        self._lines.append(str(action))
        if self.listener:
            self.listener.note_action(action)

    def note(self, text: str) -> None:
        self._lines.append(f"    {text}")

    def note_news(self, name: str, tokens: list[int], has_ended: bool) -> None:
        events = filter(None, [f"gets {tokens}" if tokens else "", "ends" if has_ended else ""])
        self.note(f"  {name!r} {' and '.join(events)}")

    def note_step(self, step: StepReport) -> None:
        self.steps += 1
        if self.listener:
            self.listener.note_step(step)
        parts = []
        for batch in step.started:
            parts += [f"preempts {name!r}" for name in batch.preempted]
            parts += [f"runs {name!r} {_span(order)}" for name, order in batch.orders.items()]
            for name, order in batch.orders.items():
                self._spans.add((name.rstrip("+"), Span(order.start, order.size, order.drafts)))
            self.totals.update(preemptions=len(batch.preempted), scheduled=batch.size)
            self.totals.update({"prefix hits": batch.prefix_hits, "full batches": batch.is_full})
        for batch in step.completed:
            self.sampled.update({name: len(each) for name, each in batch.sampled.items()})
            for name, order in batch.orders.items():
                if order.drafts and (sampled := batch.sampled.get(name)):
                    parts.append(f"{name!r} keeps {len(sampled) - 1} of {order.drafts} drafts")
                    self.totals.update(drafts=order.drafts, accepted=len(sampled) - 1)
        self.note(
            f"step {self.steps}: {', '.join(parts)}" if parts else "a step that starts nothing"
        )

    def requests_with(self, is_meant: Callable[[Span], object]) -> list[str]:
        """Names the requests of which some step ran such a span."""
        return sorted({name for name, span in self._spans if is_meant(span)})

    def report(self, setup: EngineSetup) -> str:
        runs = [(line, len(list(run))) for line, run in itertools.groupby(self._lines)]
        lines = [line + (f", {count} times" if count > 1 else "") for line, count in runs]
        test = [setup.as_marker(), "def test_scenario(engine):"]
        test += [f"    {action}" for action in self.actions]
        return "\n".join(["What happened:", *lines, "", "As a test:", *test])


def _span(order: Order) -> str:
    span = f"{order.start}-{order.start + order.size - 1}" if order.size > 1 else order.start
    return f"at {span}" + (f" with {order.drafts} drafts" if order.drafts else "")
