"""Scales a seeded model by what it computes, whatever multipliers its config has.

Each factor is rounded to a coarse grid, so that all stacks come to the same weights.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.miniature import routing
from pytest_vllm_guard.engine.miniature.architectures import (
    added_to,
    generates,
    is_norm,
    layers_in,
    logits_of,
)
from pytest_vllm_guard.engine.miniature.seeding import normal, probe, writes_to_the_stream
from pytest_vllm_guard.engine.miniature.shrinking import VOCABULARY

_ATTENTION_SPREAD = 1.7
_LOGIT_SPREAD = 2.0
_SUCCESSOR_LOGIT = 9.0
_ALL_BRANCHES = 1.3
"""This is the size of all that the layers add to the stream, if the embedding's is 1."""

_QUERY_NORM = re.compile(r"(q|query)_(layer_?)?norm$")
_QUERY = re.compile(r"(q_proj|q_b_proj|wq|wq_b|^query)$")
_FUSED_QUERY = re.compile(r"(qkv_proj|query_key_value|c_attn|Wqkv)$")


def tune(model: Any, seed: int) -> None:
    tokens = probe("tuning", seed, 1, 128)
    for module in model.modules():
        if type(module).__name__ == "Conv1D":  # Its matrix is stored transposed.
            module.weight *= math.sqrt(module.weight.shape[1] / module.weight.shape[0])
    _scale_embedding(model, tokens)
    reserved = routing.reserve(model, seed)
    _scale_attention(model, tokens)
    _balance_branches(model, tokens)
    _scale_branches(model, tokens)
    if generates(model):
        _shape_logits(model, tokens, reserved, seed)
    routing.settle(model, seed)
    if not logits_of(model, tokens).isfinite().all():
        raise NotChecked("The miniature's logits are not finite in transformers.")


def is_attention(module: torch.nn.Module) -> bool:
    name = type(module).__name__
    return bool(re.search(r"(Attention|MLA)$", name)) and not re.search(r"Linear|Delta", name)


def _coarse(factor: float) -> float:
    return 2 ** (round(4 * math.log2(factor)) / 4) if 0 < factor < math.inf else 1.0


def _size(tensor: torch.Tensor) -> float:
    return float(tensor.square().mean().sqrt()) or math.nan


def _amplify(module: Any, factor: float | torch.Tensor) -> None:
    """Multiplies what a norm or a linear layer returns."""
    added = added_to(module) if is_norm(module) else 0.0
    module.weight.add_(added).mul_(factor).sub_(added)
    if getattr(module, "bias", None) is not None:
        module.bias.mul_(factor)


@contextmanager
def _inputs_of(modules: list[Any]) -> Iterator[dict[Any, torch.Tensor]]:
    """Yields each module's first input, in the order in which they run."""
    seen: dict[Any, torch.Tensor] = {}

    def note(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        seen[module] = (args[0] if args else kwargs["hidden_states"]).clone()

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        yield seen


def _scale_embedding(model: Any, tokens: torch.Tensor) -> None:
    embedding, first = model.get_input_embeddings().weight, layers_in(model)[0]
    if len(embedding) < VOCABULARY:
        raise NotChecked("The model's config gives no size of its vocabulary.")
    embedding *= _coarse(1 / _size(embedding))
    with _inputs_of([first]) as seen:
        logits_of(model, tokens[:, :8])
    embedding *= _coarse(1 / _size(seen[first]))


class _Scores(TorchFunctionMode):  # type: ignore[misc]
    """Notes how far the scores spread in the first softmax of each module that is announced."""

    def __init__(self) -> None:
        super().__init__()
        self.spreads: dict[Any, float] = {}
        self.module: Any = None

    def announce(self, module: Any, args: Any) -> None:
        self.module = module

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self.module is not None and "softmax" in func.__name__ and args[0].dim() == 4:
            # The keys just before the query are within any window, and exclude a sink.
            length = args[0].shape[2]
            self.spreads[self.module] = float(args[0][..., -1, length - 32 : length].std(-1).mean())
            self.module = None
        return func(*args, **(kwargs or {}))


def _scale_attention(model: Any, tokens: torch.Tensor) -> None:
    """Flat attention hides positions and windows, and sharp attention magnifies rounding."""
    for _ in range(3):  # A soft cap makes the first measure too low.
        scores = _Scores()
        with ExitStack() as hooks:
            for module in filter(is_attention, layers_in(model).modules()):
                hooks.enter_context(module.register_forward_pre_hook(scores.announce))
            with scores:
                logits_of(model, tokens)
        factors = {m: _ATTENTION_SPREAD / (s or math.nan) for m, s in scores.spreads.items()}
        for module, factor in factors.items():
            _scale_queries(module, factor)
        if all(0.7 < factor < 1.4 for factor in factors.values()):
            return


def _scale_queries(attention: Any, factor: float) -> None:
    parts = [
        (n, m) for n, m in attention.named_children() if getattr(m, "weight", None) is not None
    ]
    weightless = any(
        "Norm" in type(module).__name__ and not is_norm(module) and name.startswith("q")
        for name, module in attention.named_children()
    )
    for pattern, power in ((_QUERY_NORM, 1.0), (_QUERY, 1.0), (_FUSED_QUERY, 0.5)):
        for name, module in parts:
            if pattern.search(name) and not weightless:
                return _amplify(module, _coarse(factor**power))
    return None


def _final_norm(model: Any, tokens: torch.Tensor) -> tuple[Any, torch.Tensor, torch.Tensor]:
    """Returns the last norm, and the stream before the layers and after them."""
    first = layers_in(model)[0]
    with _inputs_of([first, *filter(is_norm, model.modules())]) as seen:
        logits_of(model, tokens)
    last = list(seen)[-1]
    inside = last in set(layers_in(model).modules())
    return None if inside else last, seen[first], seen[last]


def _post_norms(layer: Any) -> list[Any]:
    """Returns the norms that set the sizes of a layer's branches, if it has such norms."""
    norms = {name: module for name, module in layer.named_children() if is_norm(module)}
    names = ("post_attention_layernorm", "post_feedforward_layernorm")
    return [norms[name] for name in names if name in norms and names[1] in norms]


def _writers(name: str, branch: Any) -> list[torch.Tensor]:
    return [weight for own, weight in branch.named_parameters(name) if writes_to_the_stream(own)]


def _balance_branches(model: Any, tokens: torch.Tensor) -> None:
    """Attention together adds as much as all else, however few of the layers have it."""
    layers = [layer for layer in layers_in(model) if not _post_norms(layer)]
    branches = {
        branch: writers
        for layer in layers
        for name, branch in layer.named_children()
        if (writers := _writers(name, branch))
    }
    sizes: dict[Any, float] = {}

    def note(branch: Any, args: Any, result: Any) -> None:
        sizes[branch] = _size(result[0] if isinstance(result, tuple) else result)

    with ExitStack() as hooks:
        for branch in branches:
            hooks.enter_context(branch.register_forward_hook(note))
        logits_of(model, tokens)
    for branch, size in sizes.items():
        alike = sum(is_attention(other) == is_attention(branch) for other in sizes)
        for weight in branches[branch]:
            weight *= _coarse(1 / math.sqrt(alike) / size)


def _scale_branches(model: Any, tokens: torch.Tensor) -> None:
    """The token must stay a large part of the stream, or no drafter could guess what follows."""
    _, before, after = _final_norm(model, tokens)
    if before.shape != after.shape:
        return
    kept = (before * after).sum() / before.square().sum()
    factor = _coarse(_ALL_BRANCHES * _size(kept * before) / _size(after - kept * before))
    for layer in layers_in(model):
        for norm in _post_norms(layer):
            _amplify(norm, factor)
        for weight in [] if _post_norms(layer) else _writers("", layer):
            weight *= factor


def _shape_logits(model: Any, tokens: torch.Tensor, reserved: list[int], seed: int) -> None:
    """Gives the logits their spread, and half of the tokens a likely successor.

    The last norm gets random signs, since a tied head would otherwise repeat each token.
    """
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    norm, before, after = _final_norm(model, tokens)
    width = head.shape[1]
    if norm is not None and norm.weight.shape == (width,) == embedding.shape[1:]:
        signs = normal("signs", seed, width).sign()
        signs[reserved] = 0
        _amplify(norm, signs)
        share = 0.5
        if before.shape == after.shape:
            share = max(0.2, float(torch.cosine_similarity(before, after, dim=-1).mean()))
        likeness = min(0.8, _coarse(_SUCCESSOR_LOGIT / (_LOGIT_SPREAD * math.sqrt(width) * share)))
        # A tied head makes a token the successor of its successor. Other heads get the same
        # pairs, so that any draft model agrees with any target.
        pairs = probe("successors", seed, VOCABULARY // 4, 2)
        tied = head.data_ptr() == embedding.data_ptr()
        leaders, successors = (pairs if tied else torch.cat([pairs, pairs.flip(1)])).T
        pull = embedding[leaders] * signs * _coarse(_size(head) / _size(embedding))
        mixed = likeness * pull + math.sqrt(1 - likeness**2) * head[successors]
        head[successors] = torch.where(signs == 0, head[successors], mixed)
    for _ in range(4):  # A soft cap makes the first measure too low.
        factor = _coarse(
            _LOGIT_SPREAD / (float(logits_of(model, tokens).std(-1).mean()) or math.nan)
        )
        if head.data_ptr() != embedding.data_ptr():
            head *= factor
        elif norm is not None:
            _amplify(norm, factor)
        if 0.7 < factor < 1.4:
            return
