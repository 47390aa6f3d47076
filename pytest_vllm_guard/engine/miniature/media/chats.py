"""Draws chats with images or sounds, which meet each cache and each edge of a chunk."""

from __future__ import annotations

import io
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from PIL import Image

from pytest_vllm_guard.datatypes.engines import Action
from pytest_vllm_guard.engine.miniature.media import sound_files
from pytest_vllm_guard.engine.oracles.step_report import EngineLimits
from pytest_vllm_guard.engine.workloads.workload import Part
from pytest_vllm_guard.live.kinds import samples

SHAPES: dict[str, list[Any]] = {
    "image": [(300, 280), (224, 224), (360, 150), (100, 260), (64, 48)],
    "audio": [(2.9,), (2.4,), (1.7,), (1.1,), (0.6,)],
}
"""These are pixels or seconds, and the largest comes first."""
FRAME = 100
"""A chat's template, its few words and its answer take at most so many tokens."""
_NOUNS = {"image": "images", "audio": "sounds"}
_LARGEST_CROWD = 16
_OPTIONS = {"logprobs": True, "top_logprobs": 4}


class Item(NamedTuple):
    modality: str
    seed: int
    shape: int

    @property
    def file(self) -> bytes:
        draw: Any = samples.image if self.modality == "image" else samples.sound
        return bytes(draw(self.seed, *SHAPES[self.modality][self.shape]))

    def decoded(self) -> Any:
        if self.modality == "audio":
            return sound_files.samples_of(self.file)
        return Image.open(io.BytesIO(self.file)).convert("RGB")


class Intake(NamedTuple):
    modality: str
    most: int
    """A prompt may have so many items."""
    sizes: list[int]
    """An item of each shape takes so many tokens."""


class Chats:
    def __init__(
        self,
        intake: Intake,
        limits: EngineLimits,
        draws: random.Random,
        text: Callable[[int], str],
        place_in: Callable[[str, Item], tuple[int, int]],
    ) -> None:
        """`text` draws so many tokens, and `place_in` says of an answered request where its
        item began, and how long its prompt was."""
        self._intake, self._limits, self._draws = intake, limits, draws
        self._text, self._place_in = text, place_in
        self._numbers = itertools.count()
        self.items: dict[str, tuple[Item, ...]] = {}
        """Each request has these."""

    def parts(self) -> Iterator[Part]:
        noun, one, other = _NOUNS[self._intake.modality], self._item(0), self._item(0)
        lead = self._text(8)
        first = self._chat(lead, one)
        waves = [[first], [self._chat(lead, one), self._chat(lead, other)]]
        yield Part(f"{noun} that repeat", [*waves, [self._chat(self._text(12), one)]])
        if self._intake.most > 1:
            small = self._item(3)
            pairs = (one, small), (small, one), (small, small)
            yield Part(f"two {noun} in a prompt", [[self._chat(lead, *each) for each in pairs]])
        before, whole = (each - 8 for each in self._place_in(first.arguments[0], one))
        yield Part(f"{noun} at the edge of a chunk", list(self._at_edges(before)))
        yield Part(f"more {noun} than the encoder's cache holds", [self._crowd(), self._last(one)])
        yield Part(f"a preemption with {noun}", [self._preemption(whole)], "preemptions")

    def _item(self, shape: int | None = None) -> Item:
        shape = self._draws.randrange(len(self._intake.sizes)) if shape is None else shape
        return Item(self._intake.modality, self._draws.randrange(1 << 31), shape)

    def _chat(self, lead: str, *items: Item, answer: int = 5, words: int = 2) -> Action:
        """Some templates put a message's media first, so the text before them is a turn."""
        number = next(self._numbers)
        self.items[name := f"{self._intake.modality}{number}"] = items
        content = [samples.as_a_part(each.modality, each.file) for each in items]
        content += [{"type": "text", "text": self._text(words)}] if words else []
        turns = ("user", lead), ("assistant", "the"), ("user", content)
        messages = [{"role": role, "content": said} for role, said in turns]
        options = {"messages": messages, "max_tokens": answer, "stream": bool(number % 2)}
        return Action("chat", (name,), _OPTIONS | options)

    def _at_edges(self, before: int) -> Iterator[list[Action]]:
        """A step ends just before an item, within it and just after it."""
        size, room = self._intake.sizes[1], self._limits.length - FRAME
        for inside in (0, 1, size // 2, size - 1):
            lead = (-inside - before - 1) % self._limits.chunk + 1
            if lead + size <= room:
                yield [self._chat(self._text(lead), self._item(1), answer=3)]

    def _crowd(self) -> list[Action]:
        """That cache holds as many tokens as a step, or else the largest item."""
        draws, sizes = self._draws, self._intake.sizes
        actions, items, lacking = [], [self._item(0)], 2 * max(self._limits.chunk, *sizes)
        while len(items) < _LARGEST_CROWD and (lacking > 0 or len(items) <= self._limits.requests):
            is_new = len(items) % 4
            items.append(self._item(draws.choice((0, 0, None))) if is_new else draws.choice(items))
            lacking -= sizes[items[-1].shape] if is_new else 0
        for item in items:
            lead, answer = self._text(draws.randint(1, 20)), draws.randint(4, 12)
            actions.append(self._chat(lead, item, answer=answer, words=draws.choice((0, 2))))
            actions += [Action("step")] * draws.randrange(2)
        return actions

    def _preemption(self, whole: int) -> list[Action]:
        """Each answer soon needs another block. A prompt has `whole` tokens beside its lead."""
        limits = self._limits
        lead = (-whole - 7) % limits.block + 1
        if whole + lead + 12 > limits.length or limits.requests < 2:
            return []
        chats = [self._chat(self._text(lead), self._item(0), answer=12) for _ in range(2)]
        return [*chats, Action("wait", (1,)), Action("squeeze")]

    def _last(self, evicted: Item) -> list[Action]:
        """Its client leaves while an item is half read, and another asks for the same."""
        item = self._item(0)
        leaving = self._chat(self._text(9), item, answer=24)
        again = [self._chat(self._text(9), each) for each in (item, evicted)]
        return [leaving, Action("step"), Action("abort", leaving.arguments), *again]
