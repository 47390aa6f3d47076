"""Draws a miniature's requests, which cross each edge of its blocks, chunks and windows."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from typing import Any

from pytest_vllm_guard.datatypes.engines import Action
from pytest_vllm_guard.engine.manifest import LOAD
from pytest_vllm_guard.engine.miniature.shrinking import FIRST_ORDINARY_TOKEN
from pytest_vllm_guard.engine.oracles.step_report import EngineLimits
from pytest_vllm_guard.engine.workloads import workload
from pytest_vllm_guard.engine.workloads.workload import Part

CROWDED = _SHARING, _ARRIVING = "prompts that share steps", "arrivals and aborts"
_LOGPROBS = 4
_PROBE_TOKENS = 150
_ARRIVALS = 7
LEAVES_AFTER = "leaves_after"
"""A streaming client with this option hangs up once it has so many tokens."""
# With so few tokens to choose from, n-grams recur in some steps and not in others.
_FEW = [20, 21, 22]


class Traffic:
    def __init__(
        self,
        limits: EngineLimits,
        seed: int,
        texts: list[list[int]],
        window: int | None = None,
        sure_draft: int | None = None,
    ) -> None:
        """Whoever plays the parts adds each prompt with its answer to `texts`.

        If the drafter always proposes one token, that is the `sure_draft`.
        """
        self._allowed = _FEW if sure_draft is None else [sure_draft, *_FEW[1:]]
        self._limits, self._texts, self._draws = limits, texts, random.Random(seed)
        self._block = limits.block
        self._names, self._window = map(str, itertools.count()), window

    def parts(self) -> Iterator[Part]:
        yield Part("the log-probabilities of a prompt", [[self._probe()]])
        # A state fades slowly, so a fault in that shows only after many steps.
        has_a_state = not (self._window or all(each.keeps_all for each in self._limits.groups))
        yield Part("a long answer", [[self._request(self._text(5), 160 if has_a_state else 40)]])
        yield Part(_SHARING, [self._long_prompts()])
        yield Part("prefix hits and follow-up turns", [self._follow_ups()], "prefix hits")
        yield Part(_ARRIVING, [self._arrivals(), [self._top_k()]], "full batches")
        waves = [self._repeating(1), self._repeating(3) + self._foreseeable()]
        yield Part("answers that repeat themselves", waves)
        yield Part("a preemption", [self._preemption()], "preemptions")
        yield Part("the longest context", [[self._request(self._text(self._limits.length), 6)]])
        if self._window:
            size = self._block + self._window - 4
            passing = [self._request(self._text(size), 7) for _ in range(3)]
            yield Part("answers whose window leaves a block", [passing])

    def with_adapters(self, base: str, adapters: list[str]) -> Part:
        """All get one prompt, so none may take another's blocks from the prefix cache."""
        models, prompt = [base, *adapters], self._text(self._limits.chunk + 9)
        waves = [
            [self._request(prompt + self._text(3), 8, model=each) for each in order]
            for order in (models[:1], models[1:2], models[::-1])
        ]
        return Part("LoRA adapters", waves)

    def twice(self, name: str) -> tuple[Part, Part]:
        """The second part's prompts begin with whole blocks of the first's."""
        prompts = [self._text(count * self._block + 5) for count in (2, 3, 3)]
        first, again = (
            Part(name, [[self._request(each + self._text(4), 8) for each in prompts]])
            for _ in range(2)
        )
        return first, again

    def load(self, models: list[str], seed: int, count: int) -> Part:
        """Its prompts share a few beginnings, and some of its clients leave early."""
        self._draws = random.Random(f"load {seed}")
        draws, limits, requests = self._draws, self._limits, []
        beginnings = [[], *(self._text(count * self._block) for count in (1, 2))]
        for number in range(count):
            prompt = draws.choice(beginnings) + self._text(draws.choice((9, 30, limits.chunk + 9)))
            sampling = {"temperature": 1.0} if number % 3 else {}
            each = self._request(
                prompt, draws.randint(4, 12), model=draws.choice(models), **sampling
            )
            if each.options["stream"] and number % 3 == 0:
                each.options[LEAVES_AFTER] = 1
            requests.append(each)
        return Part(LOAD, [requests])

    def _text(self, size: int) -> list[int]:
        return self._draws.choices(
            range(FIRST_ORDINARY_TOKEN, self._limits.vocabulary), k=max(size, 1)
        )

    def _request(self, prompt: list[int], answer: int, **options: Any) -> Action:
        answer = min(answer, self._limits.length // 2)
        if options.get("temperature"):
            options["seed"] = self._draws.randrange(1 << 31)
        name = next(self._names)
        options |= {"max_tokens": answer, "logprobs": _LOGPROBS, "stream": int(name) % 2 == 1}
        return Action("add", (name, prompt[: self._limits.length - answer]), options)

    def _probe(self) -> Action:
        """This is the same for every seed and release, so that two records can be compared."""
        tokens = range(FIRST_ORDINARY_TOKEN, self._limits.vocabulary)
        prompt = random.Random(0).choices(tokens, k=_PROBE_TOKENS)
        return self._request(prompt, 2, prompt_logprobs=1)

    def _long_prompts(self) -> list[Action]:
        """The last two begin with what is left of a step.

        One is cut early in its first block, and its answer fills a second. A hit then resumes after
        the first, even under a drafter, which drops the last block of a hit.
        """
        limits, block, draw = self._limits, self._block, self._draws.randrange
        before = limits.chunk - block // 4 - draw(block // 4 + 1)
        # Under a drafter, a hybrid's scheduler cuts any prompt of two blocks where it likes.
        count = min(before // (2 * block) + 1, max(limits.requests - 1, 1)) if limits.drafts else 1
        sizes = *[before // count] * count, 2 * block - 4, 3 * block + 40 + draw(block)
        return [self._request(self._text(max(size, 2)), 8) for size in sizes]

    def _follow_ups(self) -> list[Action]:
        """They go on from an earlier answer, or part from its prompt just after a block."""
        prompts = []
        for text in self._texts[-3:]:
            edges = range(self._block, len(text), self._block)
            cuts = [len(text), *self._draws.sample(edges, min(len(edges), 2))]
            prompts += [text[: cut + self._draws.randint(0, 3)] + self._text(4) for cut in cuts]
        return [self._request(each, 6) for each in prompts]

    def _arrivals(self) -> list[Action]:
        """No prompt has only one token. A hybrid model can answer that wrongly on several
        releases, which would hide each of its other faults."""
        actions = []
        for number in range(_ARRIVALS):
            size, answer = self._draws.choice((2, 3, 9, 30, 70)), self._draws.randint(8, 24)
            sampling = {"temperature": 1.0} if number % 2 else {}
            actions += [self._request(self._text(size), answer, **sampling), Action("step")]
        leaving = self._request(self._text(self._limits.chunk + 9), 24)
        return [*actions, leaving, Action("step", (2,)), Action("abort", leaving.arguments[:1])]

    def _top_k(self) -> Action:
        """It is short and alone, since its kernel sorts the vocabulary."""
        return self._request(self._text(9), 3, temperature=2.0, top_k=2)

    def _repeating(self, count: int) -> list[Action]:
        prompts = (self._text(9) + self._draws.choices(_FEW, k=6 * (n + 1)) for n in range(count))
        return [
            self._request(p, 30, temperature=2.0, allowed_token_ids=self._allowed) for p in prompts
        ]

    def _foreseeable(self) -> list[Action]:
        """Its answer is one token over and over, so that even a long n-gram gets a draft right."""
        if not self._limits.drafts:
            return []
        prompt, only = self._text(9) + _FEW[:1] * 12, self._allowed[:1]
        return [self._request(prompt, 12, temperature=1.0, allowed_token_ids=only)]

    def _preemption(self) -> list[Action]:
        """The full size has the same, without log-probabilities."""
        parts = workload.draw(self._limits, self._draws.randrange(1 << 31))
        ((wave,),) = (each.waves for each in parts if each.aim == "preemptions")
        return [
            self._request(e.arguments[1], e.options["max_tokens"]) if e.verb == "add" else e
            for e in wave
        ]
