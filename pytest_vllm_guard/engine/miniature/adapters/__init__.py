"""Serves a deployment's LoRA adapters in miniature, beside requests that name none."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.engine.judgements import Judgement
from pytest_vllm_guard.engine.miniature import architectures, shrinking
from pytest_vllm_guard.engine.miniature.adapters import outlines, writing
from pytest_vllm_guard.engine.miniature.adapters.outlines import Outline
from pytest_vllm_guard.engine.miniature.checkpoints import Checkpoint
from pytest_vllm_guard.engine.miniature.comparison import Answer
from pytest_vllm_guard.engine.miniature.depth import Config
from pytest_vllm_guard.engine.start.errors import Explained, Refused
from pytest_vllm_guard.engine.weights.headers import NoHeaders

_MOST = 8
_MOST_SLOTS = 2
"""One adapter more than vLLM's slots is served, so that one must make room for another."""


class Adapters:
    def __init__(self, options: argparse.Namespace, journal: Journal) -> None:
        """Takes the deployment's adapters out of the options, and reads their headers."""
        self._options, self._journal = options, journal
        self._given = {each.name: each for each in options.lora_modules or ()}
        self._theirs: dict[str, Outline] = {}
        self._strays: dict[str, str] = {}
        """These adapters have a tensor of this name, which fits no module of the model."""
        self.merged: dict[str, Checkpoint] = {}
        """For each adapter that is served, this has a reference's weights with it added."""
        options.lora_modules = options.default_mm_loras = None
        refused = {each.subject for each in journal.deployment.those("failed")}
        for name, module in self._given.items():
            if _subject(name) not in refused and len(self._theirs) < _MOST:
                try:
                    self._theirs[name] = outlines.read(module.path, options.hf_token)
                except NoHeaders as error:
                    self._judge(name, "not_checked", f"its weights were not loaded: {error}")

    def _judge(self, name: str, outcome: Any, text: str = "", code: str = "") -> None:
        found = self._journal.deployment
        found.judgements = [each for each in found.judgements if each.subject != _subject(name)]
        found.judgements.append(Judgement(_subject(name), outcome, text, code))

    def shrink(self, model: Config, checkpoint: Checkpoint) -> Iterator[str]:
        """Puts the small adapters into the options, and says what differs."""
        options, root = self._options, Path(tempfile.mkdtemp())
        if not architectures.is_known(model):
            yield "No request names an adapter, since transformers lacks the architecture."
            return
        small = self._small_outlines(model, checkpoint)
        theirs, options.lora_modules = len(small), []
        options.max_loras = min(options.max_loras, _MOST_SLOTS)
        options.max_cpu_loras = options.max_cpu_loras and options.max_loras + 1
        targets = getattr(options, "lora_target_modules", None)
        like = next(iter(small.values()), None)
        while len(small) <= options.max_loras:
            own = like or writing.plain_outline(checkpoint, options.max_lora_rank, targets)
            small[f"vllm-guard-{len(small)}"] = own
        for seed, (name, outline) in enumerate(small.items()):
            adapter, plain = writing.write(root / str(seed), outline, checkpoint, seed, targets)
            module = copy.copy(self._given.get(name)) or seams.get("server.adapter")(name, "")
            module.path = str(adapter)
            options.lora_modules.append(module)
            self.merged[name] = dataclasses.replace(checkpoint, plain=plain)
        yield f"Its adapters have seeded weights, and we added {len(small) - theirs} of our own."

    def _small_outlines(self, model: Config, checkpoint: Checkpoint) -> dict[str, Outline]:
        small = {}
        sizes = outlines.sizes_in(model) if self._theirs else {}
        for name, outline in list(self._theirs.items()):
            try:
                if misfit := outline.misfit(sizes):
                    self._judge(name, "failed", misfit, "adapter_of_another_model")
                else:
                    kept = shrinking.original_layers(model, architectures.complete)
                    small[name] = writing.cut(outline, checkpoint, kept)
                    if stray := writing.stray_of(small[name], checkpoint):
                        self._strays[name] = stray
                    continue
            except NotChecked as error:
                self._judge(name, "not_checked", f"its weights were not loaded: {error}")
            del self._theirs[name]
        return small

    def blame(self, error: Explained) -> Exception:
        """vLLM does not say which adapter it refused, so those with strange tensors are named."""
        loaders = seams.table()["server.static_adapters"].places
        is_of_a_loader = any(f"in {each.rpartition('.')[2]}" in error.detail for each in loaders)
        if not (self._theirs and is_of_a_loader):
            return error
        names = " or ".join(self._strays or self._theirs)
        message = f"the server cannot load the adapter {names}: {error.finding}"
        return Refused("adapters", message, "refused", error=error.finding)

    def judge(self, by_model: dict[str, list[Answer]], compare: Callable[..., None]) -> None:
        """`compare` takes answers, and the checkpoint of their reference."""
        for name, answers in by_model.items():
            try:
                compare(answers, self.merged.get(name))
            except CheckFailed as failure:
                if stray := self._strays.get(name):
                    raise NotChecked(f"vLLM applies {stray}, and we cannot tell where") from None
                words = f"it names the adapter {name}" if name in self.merged else "it names none"
                raise failure.with_clue("with_adapters", words) from None
        for name in self._theirs.keys() & by_model.keys() if not self._journal.found.gaps else ():
            if stray := self._strays.get(name):
                text = f"vLLM loads it, and ignores tensors such as {stray}, which name no module"
                self._judge(name, "failed", text, "adapter_ignored")
            else:
                self._judge(name, "passed")


def _subject(name: str) -> str:
    return f"--lora-modules {name}"
