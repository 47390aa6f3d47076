"""Makes each choice of experts so clear that no rounding changes it.

Each token belongs to one of a few classes. A class has two dimensions of the residual stream,
which only the embedding writes, with opposite signs so that a norm's mean cancels. Routers read
only those, so a router holds one set of logits for each class, and the context can only scale it.
For each router we try many sets on the model's own code, with its biases and groups, and keep
those whose choices have the widest margins at every scale.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.miniature.architectures import added_to, is_norm, layers_in, logits_of
from pytest_vllm_guard.engine.miniature.seeding import normal, probe, writes_to_the_stream
from pytest_vllm_guard.engine.miniature.widths import EXPERTS, count_of

_CLASSES = 16
_RESERVED = list(range(3, 3 + 7 * 2 * _CLASSES, 7))
"""They are spread out, so that no kernel's tile of outputs is all zeros."""
_MARK = 3.0
_CANDIDATES, _LENGTH = 640, 80
_LEAST_MARGIN = 0.03
_RISK = "so that rounding could change its choice of experts"
_SCALES = (0.7, 1.4)
_ROUTER = re.compile(r"(^|\.)(gate|router)(\.(layer|proj|classifier|wg|gate|linear))?\.weight$")


def routers_in(model: Any) -> dict[str, torch.Tensor]:
    width = model.get_input_embeddings().weight.shape[1]
    return {
        name: weight
        for name, weight in layers_in(model).named_parameters()
        if _ROUTER.search(name) and weight.shape[1:] == (width,) and 1 < len(weight) < 128
    }


def reserve(model: Any, seed: int) -> list[int]:
    """Marks each token with its class, and returns the dimensions that hold the marks."""
    routers, embedding = routers_in(model), model.get_input_embeddings().weight
    width = embedding.shape[1]
    layers = layers_in(model)
    if not routers or width <= _RESERVED[-1]:
        experts = count_of(model.config.get_text_config().to_dict(), EXPERTS)
        if experts > 1 and any("expert" in name for name, _ in layers.named_parameters()):
            raise NotChecked(f"The miniature does not know this kind of router, {_RISK}.")
        return []
    mark = _MARK * 2 ** round(float(embedding.std().log2()))
    marks = _pairs(torch.eye(_CLASSES))
    embedding[:, _RESERVED] = mark * marks[torch.arange(len(embedding)) % _CLASSES]
    for name, weight in layers.named_parameters():
        if writes_to_the_stream(name) and width in weight.shape:
            axis = weight.shape.index(width) if "bias" not in name else -1
            weight.index_fill_(axis, torch.tensor(_RESERVED), 0)
        elif name.endswith("router.scale"):
            weight[_RESERVED] = 1
    for norm in filter(is_norm, layers.modules()):
        if norm.weight.shape == (width,):
            norm.weight[_RESERVED] = 1 - added_to(norm)
            if getattr(norm, "bias", None) is not None:
                norm.bias[_RESERVED] = 0
    for name, table in layers.state_dict().items():
        if name.endswith("tid2eid"):  # This router looks its experts up by the token.
            experts = len(next(iter(routers.values())))
            table.copy_(normal(name, seed, len(table), experts).argsort()[:, : table.shape[1]])
    for number, weight in enumerate(routers.values()):
        _write(weight, normal(f"router {number}", seed, _CLASSES, len(weight)) / _MARK)
    return _RESERVED


def settle(model: Any, seed: int) -> None:
    """Gives each router its logits, once the rest of the model has its final sizes."""
    routers = routers_in(model)
    if not routers:
        return
    tokens = probe("routing", seed, _CANDIDATES // _LENGTH, _LENGTH)
    candidates = {
        # The best scores then lie where a sigmoid is steep.
        name: 1.2 * normal(f"candidates {number}", seed, _CANDIDATES, len(weight)) - 1
        for number, (name, weight) in enumerate(routers.items())
    }
    trials = [
        _watched(model, tokens, {name: scale * each for name, each in candidates.items()})
        for scale in _SCALES
    ]
    # A choice that the groups change is less clear, and may prove too close in a real context.
    for least in (2 * _LEAST_MARGIN, 3 * _LEAST_MARGIN, math.inf):
        for name, weight in routers.items():
            size = _size_of_marks(trials[0][name].stream, tokens.flatten(), name)
            margins = torch.stack([trial[name].margins() for trial in trials]).amin(0)
            choices = torch.stack([trial[name].choices() for trial in trials])
            margins[(choices != choices[0]).any(2).any(0)] = -1
            _write(weight, candidates[name][_widest(margins, trials[0][name], least)] / size)
        if narrowest_margin(model, tokens[:2]) >= _LEAST_MARGIN:
            return
    raise NotChecked(f"The miniature has a near tie between experts, {_RISK}.")


def narrowest_margin(model: Any, tokens: torch.Tensor) -> float:
    """This is the share by which a score must move to change any choice for these tokens."""
    return min(float(seen.margins().min()) for seen in _watched(model, tokens, {}).values())


def _pairs(values: torch.Tensor) -> torch.Tensor:
    return torch.stack([values, -values], dim=-1).flatten(-2)


def _write(router: torch.Tensor, logits: torch.Tensor) -> None:
    router.zero_()
    router[:, _RESERVED] = _pairs(logits.T) / 2


def _size_of_marks(stream: torch.Tensor, tokens: torch.Tensor, name: str) -> float:
    marks = (stream[:, _RESERVED[::2]] - stream[:, _RESERVED[1::2]]) / 2
    own = torch.nn.functional.one_hot(tokens % _CLASSES, _CLASSES).bool()
    if not marks[~own].abs().max() < 0.01 * marks[own].min():
        raise NotChecked(f"The context reaches the miniature's layers.{name}, {_RISK}.")
    return float(2 ** ((2 * marks[own].median().log2()).round() / 2))


def _widest(margins: torch.Tensor, seen: _Seen, least: float) -> list[int]:
    """Of the candidates with the widest margins, takes those that spread the tokens most evenly.

    In the clearest choices the groups change nothing, so a few in which they do are taken first.
    """
    order = (64 * margins).floor().argsort(descending=True, stable=True)
    is_wanted = seen.is_changed_by_groups() & (margins > least)
    taken: list[int] = order[is_wanted[order]][: _CLASSES // 4].tolist()
    best = [each for each in order[: 3 * _CLASSES].tolist() if each not in taken]
    experts = seen.experts()
    loads = experts[taken].flatten().bincount(minlength=int(experts.max()) + 1).float()
    while len(taken) < _CLASSES:
        taken.append(best.pop(int((0.25 ** loads[experts[best]]).sum(1).argmax())))
        loads[experts[taken[-1]]] += 1
    return taken


@dataclass
class _Seen:
    """What one router got and made, with a row for each token."""

    stream: torch.Tensor
    logits: torch.Tensor
    selections: list[tuple[torch.Tensor, int]] = field(default_factory=list)
    """Each is some scores, and how many of the best were taken."""
    biased: torch.Tensor | None = None
    """These are the scores of all experts, by which their groups were ranked."""

    def _ranked(self) -> list[tuple[torch.Tensor, torch.Tensor, int]]:
        # A router that calls no `topk` takes the best expert, and perhaps then the next.
        selections = self.selections or [(self.logits, 1), (self.logits, 2)]
        return [
            (*scores.sort(descending=True, stable=True), count)
            for scores, count in selections
            if count < scores.shape[1]
        ]

    def margins(self) -> torch.Tensor:
        """Rounding errs in proportion to a score, unless a bias has cancelled most of it."""
        margins = [
            (best[:, count - 1] - best[:, count])
            / (best[:, count - 1].abs() + 0.1 * best[:, 0].abs())
            for best, _, count in self._ranked()
        ]
        return torch.stack([torch.ones(len(self.logits)), *margins]).amin(0)

    def choices(self) -> torch.Tensor:
        chosen = [order[:, :count].sort().values for _, order, count in self._ranked()]
        return torch.cat([torch.zeros(len(self.logits), 1), *chosen], 1)

    def experts(self) -> torch.Tensor:
        scores, count = self.selections[-1] if self.selections else (self.logits, 1)
        return scores.topk(count).indices

    def is_changed_by_groups(self) -> torch.Tensor:
        chosen = self.experts().sort().values
        free = (self.logits if self.biased is None else self.biased).topk(chosen.shape[1]).indices
        return (chosen != free.sort().values).any(1) & (len(self.selections) > 1)


def _watched(model: Any, tokens: torch.Tensor, logits: dict[str, torch.Tensor]) -> dict[str, _Seen]:
    routers = routers_in(model)
    with _Watch(routers, logits) as watch:
        logits_of(model, tokens)
    for name in routers:
        if name not in watch.seen or len(watch.seen[name].stream) != tokens.numel():
            raise NotChecked(f"The miniature cannot watch its layers.{name}, {_RISK}.")
    return dict(watch.seen)


class _Watch(TorchFunctionMode):  # type: ignore[misc]
    """Notes each router's input and choices, and may put given logits in place of its product."""

    def __init__(self, routers: dict[str, torch.Tensor], logits: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self._names = {router.data_ptr(): name for name, router in routers.items()}
        self._logits = logits
        self._latest: _Seen | None = None
        self.seen: dict[str, _Seen] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_product = func.__name__ in ("linear", "matmul", "__matmul__")
        if is_product and (name := self._names.get(args[1].data_ptr())):
            if name in self._logits:
                bias = func(torch.zeros_like(args[0]), *args[1:], **kwargs)
                result = bias + self._logits[name].reshape(bias.shape)
            else:
                result = func(*args, **kwargs)
            rows = (each.flatten(0, -2).clone() for each in (args[0], result))
            self._latest = self.seen[name] = _Seen(*rows)
            return result
        if func.__name__ == "topk" and self._latest:
            scores, (tokens, experts) = args[0].flatten(0, -2), self._latest.logits.shape
            # A group's best two are summed, so that a tie between others in it does no harm.
            if len(scores) == tokens and scores.shape[1] <= experts:
                count = kwargs["k"] if "k" in kwargs else args[1]
                self._latest.selections.append((scores.clone(), count))
            elif scores.numel() == tokens * experts:
                self._latest.biased = scores.reshape(tokens, experts).clone()
        return func(*args, **kwargs)
