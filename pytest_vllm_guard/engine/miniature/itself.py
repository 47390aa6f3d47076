"""Lets vLLM be its own reference, for an architecture that transformers lacks.

That reference is a second engine. It is eager, takes each text alone and whole, and has neither a
prefix cache nor drafts. A fault that both engines share cannot show.
"""

from __future__ import annotations

import copy
import json
import multiprocessing
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import register_model_loader

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.cache import build_once, fingerprint
from pytest_vllm_guard.core.findings import message_of
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.drivers.front_end import Call
from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.engine.miniature import architectures, fitting, muting, seeding, shrinking
from pytest_vllm_guard.engine.miniature.checkpoints import Checkpoint, Drafter
from pytest_vllm_guard.engine.start import engine_core
from pytest_vllm_guard.engine.start.missing_files import Lacks
from pytest_vllm_guard.formats.rounding import Rounding

LOAD_FORMAT = "guard_seeded"
_DIFFERS = (
    "transformers lacks this architecture, so the reference is a plain engine of this vLLM. Its "
    "weights are not quantised, and no checkpoint is loaded."
)
SURE_DRAFT = 0
"""A drafter's weights are zero, so it proposes the first token. Drawn ones would never be right."""
_LOGIT_SPREAD = 2
_FORKING = multiprocessing.get_context("fork")


def without_weights(config: dict[str, Any], drafter: Drafter | None, full_size: Any) -> Checkpoint:
    """Only vLLM knows the names of these weights, so they are drawn as it loads."""
    if drafter and drafter.config:
        raise NotChecked("transformers lacks this architecture, so we cannot make its drafter")

    def complete(given: dict[str, Any]) -> dict[str, Any]:
        with architectures.asking_transformers("read the model's config"):
            parsed = type(full_size.model_config.hf_config).from_dict(copy.deepcopy(given))
            return dict(json.loads(json.dumps(parsed.to_dict(), default=str)))

    plain = architectures.unquantised(config)
    small = shrinking.shrink(plain, complete)
    text = json.dumps(small, indent=1)
    digest = fingerprint(text, *(Path(each).read_text() for each in (__file__, seeding.__file__)))
    folder = build_once(f"models/miniature-{digest}", lambda draft: _write(draft, text))
    differs = [*shrinking.differences(plain, small, complete), _DIFFERS]
    return Checkpoint(folder, folder, None, digest, Rounding(), differs)


def _write(folder: Path, config: str) -> None:
    (folder / "config.json").write_text(config)


@register_model_loader(LOAD_FORMAT)
class _SeededLoader(seams.get("miniature.dummy_loader")):  # type: ignore[misc]
    def load_weights(self, model: Any, model_config: Any) -> None:
        is_tied = getattr(model_config.hf_text_config, "tie_word_embeddings", False)
        for name, parameter in model.named_parameters():
            if model_config.runner_type == "draft":
                parameter.data.zero_()
            elif parameter.is_floating_point():
                parameter.data.copy_(_drawn(name, parameter.data, is_tied))


def _drawn(name: str, initial: torch.Tensor, is_tied: bool) -> torch.Tensor:
    """vLLM gives a norm's weight a first value, and nothing else."""
    if name.endswith(".A"):  # its loader would have made this of A_log
        return -_drawn(f"{name}_log", initial, is_tied).exp()
    if initial.dim() < 2 or "conv" in name or name.endswith(("bias", "A_log")):
        first = initial.cpu().float() if "norm" in name else torch.ones(initial.shape, device="cpu")
        return seeding.seeded({name: first}, 0, 0)[name]
    noise = seeding.normal(name, 0, *initial.shape)
    if "embed" in name and not is_tied:
        return noise
    is_head = "embed" in name or "lm_head" in name
    return noise * (_LOGIT_SPREAD if is_head else 1) / initial.shape[-1] ** 0.5


class Itself:
    """Make it before the engine under test starts, as it forks."""

    def __init__(self, lacks: Lacks, journal: Journal, layers: int) -> None:
        self.layers = layers
        self._pipe, theirs = _FORKING.Pipe()
        _FORKING.Process(target=_serve, args=(theirs, lacks, journal)).start()
        theirs.close()

    def logprobs(
        self, tokens: list[int], first: int, **prompt: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The second result is the first with other roundings.

        With media, `prompt` is what vLLM expands into these tokens.
        """
        exact, rounded = self._ask("logprobs", tokens, first, prompt)
        return torch.from_numpy(exact), torch.from_numpy(rounded)

    def silence(self, layers: set[int]) -> None:
        self._ask("silence", layers)

    def _ask(self, *order: Any) -> Any:
        try:
            self._pipe.send(order)
            answer = self._pipe.recv()
        except (EOFError, OSError):
            answer = "its process ended"
        if isinstance(answer, str):
            raise NotChecked(f"the plain engine, which is the reference, failed: {answer}")
        return answer


def _serve(pipe: Connection, lacks: Lacks, journal: Journal) -> None:
    options = lacks.options
    for feature in fitting.FEATURES:
        fitting.turn_off(feature, options)
    options.enforce_eager, options.async_scheduling = True, False
    options.max_num_batched_tokens, options.long_prefill_token_threshold = options.max_model_len, 0
    plain = None
    while True:
        method, *arguments = pipe.recv()
        try:
            plain = plain or _PlainEngine(engine_core.start(lacks.configure(), journal))
            pipe.send(getattr(plain, method)(*arguments))
        except Exception as error:
            pipe.send(message_of(error))


class _PlainEngine:
    def __init__(self, driver: Any) -> None:
        self._driver, self._is_nudged = driver, False
        driver.begin()
        (self._model,) = driver.executor.collective_rpc(lambda each: each.model_runner.get_model())
        self._model.register_forward_hook(self._keep_states)
        for module in self._model.modules():
            if isinstance(module, VocabParallelEmbedding):
                module.register_forward_hook(self._nudge)

    def _keep_states(self, _model: Any, _inputs: Any, states: Any) -> None:
        self._states = (states[0] if isinstance(states, tuple) else states).clone()

    def _nudge(self, _embedding: Any, _inputs: Any, rows: torch.Tensor) -> torch.Tensor:
        """It moves the rows as far as two roundings are apart, and later ones then fall anew."""
        if not self._is_nudged:
            return rows
        noise = seeding.normal("nudge", 0, *rows.shape).to(rows.device)
        return (rows * (1 + torch.finfo(rows.dtype).eps / 4 * noise)).to(rows.dtype)

    def logprobs(self, tokens: list[int], first: int, prompt: dict[str, Any]) -> list[Any]:
        rows = slice(first, len(tokens))
        return [self._rows(prompt or tokens, rows, is_nudged) for is_nudged in (False, True)]

    def _rows(self, prompt: Any, rows: slice, is_nudged: bool) -> Any:
        driver, self._is_nudged = self._driver, is_nudged
        call = Call(driver.llm, driver.loop, "reference", prompt, {"max_tokens": 1})
        driver.settle()
        while not driver.error and driver.advance(True, bool):
            driver.recorder.take_report()
        if error := driver.error or call.error:
            raise error
        with torch.inference_mode():
            logits = self._model.compute_logits(self._states[rows])
            return logits.float().cpu().log_softmax(-1).numpy()

    def silence(self, layers: set[int]) -> None:
        self._driver.executor.collective_rpc(muting.silence, args=(layers,))
