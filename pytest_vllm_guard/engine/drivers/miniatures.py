"""Gives a set-up its miniature: vLLM's arguments for it, and its reference."""

from __future__ import annotations

import argparse
import functools
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_vllm_guard.core.cache import build_once, fingerprint
from pytest_vllm_guard.datatypes.engines import EngineSetup
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.drivers.descriptions import Description
from pytest_vllm_guard.engine.drivers.settings import engine_arguments
from pytest_vllm_guard.engine.miniature import architectures, checkpoints, shrinking
from pytest_vllm_guard.engine.miniature.adapters import writing
from pytest_vllm_guard.engine.miniature.comparison import Answer, Comparison
from pytest_vllm_guard.engine.miniature.reference import Reference
from pytest_vllm_guard.engine.miniature.widths import Shares
from pytest_vllm_guard.engine.oracles.known_model import KnownModel
from pytest_vllm_guard.engine.oracles.reference_model import Array
from pytest_vllm_guard.engine.oracles.tiny_models import END_OF_TEXT, tokenizer_for
from pytest_vllm_guard.engine.start import configuration
from pytest_vllm_guard.hardware.gpus import GpuTarget

_SAMPLE_TEXTS, _LIKELIEST = 4, 4
_SLOTS, _RANK = 2, 8
"""There is one more adapter than slots, so that one must make room for another."""


class Miniature:
    def __init__(self, described: Description, setup: EngineSetup, target: GpuTarget) -> None:
        if not architectures.is_known(described.config):
            raise NotChecked("transformers lacks this architecture, so a scenario has no reference")
        self._setup, self._target = setup, target
        method = described.method if setup.speculation not in (None, "ngram") else None
        if not method and setup.speculation not in (None, "ngram"):
            raise NotChecked(f"the deployment has no drafter of the kind {setup.speculation!r}")
        drafter = checkpoints.Drafter(method, described.drafter) if method else None
        tensors, by_expert = setup.tensor_parallel, setup.arguments.get("enable_expert_parallel")
        experts = (1, tensors) if by_expert else (tensors, 1)
        shares = Shares(tensors, tensors, *experts, setup.pipeline_parallel)
        own = described.config, described.hf_quant_config, drafter
        self._checkpoint = checkpoints.build(*own, shares=shares)
        self.arguments = engine_arguments(setup, target) | described.arguments
        self.arguments["model"] = str(self._checkpoint.folder)
        special = shrinking.special_tokens(described.config, architectures.complete)
        ends = [new for key, _, new in special if key == "eos_token_id"] or [END_OF_TEXT]
        self._ends = tuple(dict.fromkeys(ends))
        self.arguments["tokenizer"] = str(tokenizer_for(shrinking.VOCABULARY, ends[0]))
        if setup.adapters:
            self.arguments |= {"enable_lora": True, "max_loras": _SLOTS, "max_lora_rank": _RANK}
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

        def of(own: Reference) -> KnownModel:
            # A copy of a context would copy a method's model too.
            context = functools.partial(_Context, lambda tokens: own.next_logits(tokens))
            return KnownModel(vocabulary, limit, context, self._ends)

        adapters = (
            (folder, of(Reference.for_engine(merged, config, self._target.capability)))
            for folder, merged in map(
                self._adapter, range(_SLOTS + 1) if self._setup.adapters else ()
            )
        )
        return replace(of(reference), adapters=tuple(adapters))

    def _adapter(self, seed: int) -> tuple[Path, checkpoints.Checkpoint]:
        checkpoint = self._checkpoint

        def write(root: Path) -> None:
            outline = writing.plain_outline(checkpoint, _RANK, None)
            writing.write(root, outline, checkpoint, seed, None)

        key = fingerprint(str(checkpoint.folder), seed, _RANK, Path(writing.__file__).read_text())
        root = build_once(f"models/adapter-{key}", write)
        return root / "adapter", replace(checkpoint, plain=root / "plain")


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
