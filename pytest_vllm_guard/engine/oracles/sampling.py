"""Says what a request's sampling options allow: its next tokens, its end and its text."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_vllm_guard.engine.oracles.known_model import KnownModel
from pytest_vllm_guard.engine.oracles.reference_model import Array, log_softmax
from pytest_vllm_guard.engine.oracles.tiny_models import text_of, tokens_in

GRAMMARS = ("regex", "choice")
PENALTIES = {"frequency_penalty", "presence_penalty", "repetition_penalty"}
MODELLED = {
    *GRAMMARS,
    *("allowed_token_ids", "bad_words", "logit_bias"),
    *("min_p", "seed", "temperature", "top_k", "top_p"),
    *("ignore_eos", "max_tokens", "min_tokens", "repetition_detection", "stop", "stop_token_ids"),
    *("flat_logprobs", "logprob_token_ids", "logprobs", "prompt_logprobs"),
    *("include_stop_str_in_output", "n", "output_kind", "stream_interval"),
    *("adapter", "cache_salt", "embedded", "priority", "skip_reading_prefix_cache"),
}


@dataclass(frozen=True)
class Rules:
    """They hold for one answer, which each method is given as far as it has come."""

    model: KnownModel
    options: Mapping[str, Any]
    prompt: Sequence[int]

    def choices(self, logits: Array, answer: list[int], parsed: Sequence[int] = ()) -> list[int]:
        """A grammar has seen the tokens of `parsed`, which are the answer's by default."""
        logits = self.constrained(logits, answer, parsed)
        kept = self._kept(logits, self.model.tolerance)
        if "".join(map(text_of, parsed or answer)) in (self.options.get("choice") or ()):
            kept = logits > -np.inf  # a grammar may know only some of the ends
        return list(map(int, np.flatnonzero(kept)))

    def logprobs(self, logits: Array, answer: list[int]) -> Array | None:
        """This is None if more than one table would be right."""
        if not self.model.reports_processed:
            return log_softmax(logits)
        logits, tolerance = self.constrained(logits, answer), self.model.tolerance
        if not (temperature := self.options.get("temperature")):
            return log_softmax(logits)
        kept = self._kept(logits, tolerance)
        if (kept & ~self._kept(logits, -tolerance)).any() or temperature < 1:
            return None
        return log_softmax(np.where(kept, logits / temperature, -np.inf))

    def constrained(self, logits: Array, answer: list[int], parsed: Sequence[int] = ()) -> Array:
        options, logits = self.options, logits.copy()
        for token, bias in options.get("logit_bias", {}).items():
            logits[token] += bias
        seen = list({*([] if options.get("embedded") else self.prompt), *answer})
        factor = options.get("repetition_penalty", 1)
        logits[seen] *= np.where(logits[seen] > 0, 1 / factor, factor)
        counts = np.bincount(np.array(answer, int), minlength=len(logits))
        logits -= options.get("frequency_penalty", 0) * counts
        logits -= options.get("presence_penalty", 0) * (counts > 0)
        logits[list(self._banned(answer, parsed or answer))] = -np.inf
        return logits

    def _banned(self, answer: list[int], parsed: Sequence[int]) -> set[int]:
        options, banned, every = self.options, set[int](), set(range(self.model.vocabulary))
        if len(answer) < options.get("min_tokens", 0):
            banned |= {*options.get("stop_token_ids", ()), *self.model.ends}
        if allowed := options.get("allowed_token_ids"):
            banned |= every.difference(allowed)
        for *before, last in map(tokens_in, options.get("bad_words", ())):
            if not before or answer[-len(before) :] == before:
                banned.add(last)
        text = "".join(map(text_of, parsed))
        if pattern := options.get("regex"):
            banned |= {each for each in every if not re.fullmatch(pattern, text + text_of(each))}
        if words := options.get("choice"):
            fit = {t for t in every if any(w.startswith(text + text_of(t)) for w in words)}
            banned |= every - fit - set(self.model.ends if text in words else ())
        return banned

    def _kept(self, logits: Array, slack: float) -> Any:
        """Marks the tokens that may be sampled if their logits are higher by `slack`."""
        options, raised = self.options, logits + slack
        if not (temperature := options.get("temperature")):
            return (raised >= logits.max()) & (logits > -np.inf)
        floor = logits.max() + temperature * np.log(options.get("min_p") or 1e-300)
        order = np.sort(logits[logits >= floor])[::-1][: options.get("top_k") or None]
        # Each error in a logit also moves the sum of the probabilities.
        share = options.get("top_p", 1) * np.exp(2 * slack / temperature)
        if options.get("top_p", 1) < 1:
            sums = np.exp(log_softmax(order / temperature)).cumsum()
            order = order[: 1 + np.searchsorted(sums, share)]
        if slack < 0:  # a token is surely kept if it is clear of all that are not
            return raised > logits[logits < order[-1]].max(initial=-np.inf)
        return (raised >= order[-1]) & (logits > -np.inf)

    def ending(self, answer: list[int], is_at_the_limit: bool) -> str | None:
        """Returns vLLM's `finish_reason`, if the answer ends with its last token."""
        if self._ends_on_a_token(answer) or self._stop_string(answer):
            return "stop"
        if len(answer) == self.options["max_tokens"] or is_at_the_limit:
            return "length"
        return "repetition" if self._repeats(answer) else None

    def text(self, answer: list[int]) -> str:
        """The answer has ended."""
        has_its_stop = self.options.get("include_stop_str_in_output")
        if found := self._stop_string(answer):
            return self._decoded(answer)[: found[0 if has_its_stop else 1]]
        return self._decoded(answer)

    def _decoded(self, answer: list[int]) -> str:
        has_its_stop = self.options.get("include_stop_str_in_output")
        shown = answer[:-1] if self._ends_on_a_token(answer) and not has_its_stop else answer
        return "".join(f" {text_of(each)}" for each in shown if each != self.model.ends[0])

    def _ends_on_a_token(self, answer: list[int]) -> bool:
        ends = () if self.options.get("ignore_eos", True) else self.model.ends
        return answer[-1] in (*self.options.get("stop_token_ids", ()), *ends)

    def _stop_string(self, answer: list[int]) -> tuple[int, int] | None:
        """Returns the end and the start of the first one that the last token has completed."""
        if "stop" not in self.options or len(answer) <= self.options.get("min_tokens", 0):
            return None
        text, old = self._decoded(answer), len(self._decoded(answer[:-1])) if answer[:-1] else 0
        starts = ((text.find(w, max(0, old + 1 - len(w))), w) for w in self.options["stop"])
        return min(((at + len(word), at) for at, word in starts if at >= 0), default=None)

    def _repeats(self, answer: list[int]) -> bool:
        wanted = self.options.get("repetition_detection")
        if not wanted or len(answer) < self.options.get("min_tokens", 0):
            return False
        count, sizes = wanted["min_count"], range(1, wanted["max_pattern_size"] + 1)
        sizes = sizes[: len(answer) // count]
        return any(answer[-size * count :] == answer[-size:] * count for size in sizes)
