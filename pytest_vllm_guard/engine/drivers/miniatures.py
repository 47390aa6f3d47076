"""Gives a set-up its miniature: vLLM's arguments for it, and its reference."""

from __future__ import annotations

import argparse
import random
from collections.abc import Callable, Sequence
from typing import Any

from pytest_vllm_guard.datatypes.engines import EngineSetup
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.drivers.descriptions import Description
from pytest_vllm_guard.engine.drivers.settings import engine_arguments
from pytest_vllm_guard.engine.miniature import architectures, checkpoints
from pytest_vllm_guard.engine.miniature.comparison import Answer, Comparison
from pytest_vllm_guard.engine.miniature.reference import Reference
from pytest_vllm_guard.engine.oracles.known_model import KnownModel
from pytest_vllm_guard.engine.oracles.reference_model import Array
from pytest_vllm_guard.engine.start import configuration
from pytest_vllm_guard.hardware.gpus import GpuTarget

_SAMPLE_TEXTS, _LIKELIEST = 4, 4


class Miniature:
    def __init__(self, described: Description, setup: EngineSetup, target: GpuTarget) -> None:
        if not architectures.is_known(described.config):
            raise NotChecked("transformers lacks this architecture, so a scenario has no reference")
        self._setup, self._target = setup, target
        method = described.method if setup.speculation not in (None, "ngram") else None
        if not method and setup.speculation not in (None, "ngram"):
            raise NotChecked(f"the deployment has no drafter of the kind {setup.speculation!r}")
        drafter = checkpoints.Drafter(method, described.drafter) if method else None
        self._checkpoint = checkpoints.build(described.config, described.hf_quant_config, drafter)
        self.arguments = engine_arguments(setup, target) | described.arguments
        self.arguments["model"] = str(self._checkpoint.folder)
        if described.takes_media:
            configuration.do_without_media(options := argparse.Namespace(), target)
            self.arguments |= vars(options)
        if drafter:
            folder = self._checkpoint.drafter_folder or self._checkpoint.folder
            self.arguments["speculative_config"] |= {"method": method, "model": str(folder)}

    def known(self, config: Any) -> KnownModel:
        reference = Reference.for_engine(self._checkpoint, config, self._target.capability)
        vocabulary = config.model_config.get_vocab_size()
        limit = _limit(reference, vocabulary, self._setup.max_model_len)
        # A copy of a context would copy a method's model too.
        return KnownModel(vocabulary, limit, lambda: _Context(lambda t: reference.next_logits(t)))


class _Context:
    def __init__(self, next_logits: Callable[[list[int]], Any]) -> None:
        self._next_logits, self._tokens = next_logits, list[int]()

    def extend(self, tokens: Sequence[int]) -> Array:
        self._tokens += tokens
        logits: Array = self._next_logits(self._tokens).numpy()
        return logits


def _limit(reference: Reference, vocabulary: int, length: int) -> float:
    """Tokens are judged as they come, so the limit is found beforehand, on texts of its own."""
    draws, samples = random.Random(0), []
    for _ in range(_SAMPLE_TEXTS):
        tokens = draws.choices(range(vocabulary), k=length)
        likeliest = reference.logprobs(tokens[:-1], 0)[0].topk(_LIKELIEST).indices.tolist()
        samples.append(Answer("", "", tokens, [dict.fromkeys(row, 0.0) for row in likeliest]))
    return Comparison(samples, reference.logprobs).limit
