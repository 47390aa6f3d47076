"""Says what a miniature needs beside its checkpoint, and what it gets beside text."""

from __future__ import annotations

import json
import random
import string
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import transformers

from pytest_vllm_guard.core import cache
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.engine.miniature import towers
from pytest_vllm_guard.engine.miniature.checkpoints import Checkpoint
from pytest_vllm_guard.engine.miniature.comparison import Answer, Logprobs
from pytest_vllm_guard.engine.miniature.depth import Config
from pytest_vllm_guard.engine.miniature.media.player import MediaPlayer
from pytest_vllm_guard.engine.miniature.tokenizer import Tokenizer
from pytest_vllm_guard.engine.start import configuration
from pytest_vllm_guard.engine.start.missing_files import Lacks
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.live.kinds import words

Judged = Iterator[tuple[str, list[Answer]]]
"""Answers that share their limits come together, with the name of the check that they are for."""


class Media:
    """As it stands, this is of a model that gets only text."""

    generates_from_text = True
    can_be_left_out = False
    """It has been fitted to get media, and could also run without them."""

    def __init__(
        self, config: Config, full_size: Any, lacks: Lacks, gpu: GpuTarget, journal: Journal
    ) -> None:
        """`config` is the model's config.json, and `full_size` is vLLM's whole configuration."""
        self.config = config
        """The checkpoint is built from this."""
        self.markers: list[str] = []
        """The tokenizer must keep each of these as one token."""
        self._model, self._lacks, self._options = full_size.model_config, lacks, lacks.options
        self._gpu, self._journal = gpu, journal

    def fit(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> list[str]:
        """Changes the options, which serve the checkpoint by now. Says what differs."""
        if not self._model.is_multimodal_model:
            return []
        configuration.do_without_media(self._options, self._gpu)
        return ["It gets only text, so its encoder does not run."]

    def serve(self, player: MediaPlayer, draws: random.Random) -> Judged:
        return iter(())

    def expected_by(self, reference: Any) -> Logprobs:
        expected: Logprobs = reference.logprobs
        return expected

    def _serve_from(self, folder: Path) -> None:
        """vLLM tells layers that predict further tokens by their being in the model's folder."""
        options, speculation = self._options, self._options.speculative_config or {}
        if speculation.get("model") == options.model:
            speculation["model"] = str(folder)
        options.model = str(folder)


def folder_beside(checkpoint: Checkpoint, inputs: object, write: Callable[[Path], None]) -> Path:
    """Returns a folder with the checkpoint and what `write` adds, which `inputs` decide."""

    def build(folder: Path) -> None:
        for path in checkpoint.folder.glob("[!.]*"):
            if path.suffix == ".json":
                (folder / path.name).write_bytes(path.read_bytes())
            else:
                (folder / path.name).symlink_to(path)
        write(folder)

    ours = cache.contents_of(Path(__file__).parent), Path(towers.__file__).read_bytes()
    key = cache.fingerprint(
        str(checkpoint.folder), json.dumps(inputs, default=str), ours, transformers.__version__
    )
    return cache.build_once(f"models/media-{key}", build)


def text_of_size(tokenizer: Any, size: int, draws: random.Random) -> str:
    """It begins with a letter, since a word with no space before it may be several tokens."""

    def count(text: str) -> int:
        return len(tokenizer.encode(text, add_special_tokens=False))

    def single(among: Iterable[str]) -> list[str]:
        return [word for word in among if count(f"a {word}") == count("a") + 1]

    if not (usable := single(words.PLAIN) + single(string.ascii_lowercase)):
        raise NotChecked("the miniature's tokenizer has none of our words as one token")
    return " ".join([draws.choice(string.ascii_lowercase), *draws.choices(usable, k=size - 1)])
