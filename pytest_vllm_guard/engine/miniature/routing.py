"""Makes each choice of experts so clear that no rounding changes it.

Each token belongs to one of a few classes. A class has two dimensions of the residual stream,
which only the embedding writes, with opposite signs so that a norm's mean cancels. Routers read
only those, so a router holds one set of logits for each class, and the context can only scale it.
For each router we try many sets on the model's own code, with its biases and groups, and keep
those whose choices have the widest margins at every scale.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.miniature.architectures import added_to, is_norm, layers_in, logits_of
from pytest_vllm_guard.engine.miniature.seeding import normal, writes_to_the_stream
from pytest_vllm_guard.engine.miniature.shrinking import FIRST_ORDINARY_TOKEN

_CLASSES = 16
_RESERVED = list(range(3, 3 + 7 * 2 * _CLASSES, 7))
"""They are spread out, so that no kernel's tile of outputs is all zeros."""
_MARK = 3.0
_CANDIDATES = 768
_SCALES = (0.6, 1.0, 1.6)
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
    if not routers or width <= _RESERVED[-1]:
        return []
    mark = _MARK * 2 ** round(float(embedding.std().log2()))
    marks = _pairs(torch.eye(_CLASSES))
    embedding[:, _RESERVED] = mark * marks[torch.arange(len(embedding)) % _CLASSES]
    layers = layers_in(model)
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
    for name, weight in routers.items():
        _write(
            weight, normal(f"router {name[: name.index('.')]}", seed, _CLASSES, len(weight)) / _MARK
        )
    return _RESERVED


def settle(model: Any, seed: int) -> None:
    """Gives each router its logits, once the rest of the model has its final sizes."""
    routers = routers_in(model)
    if not routers:
        return
    vocabulary = len(model.get_input_embeddings().weight)
    order = normal("routing", seed, vocabulary - FIRST_ORDINARY_TOKEN).argsort()
    tokens = (FIRST_ORDINARY_TOKEN + order)[:256].reshape(2, -1)
    with _Inputs(list(routers.values())) as inputs:
        logits_of(model, tokens)
    for number, (name, weight) in enumerate(routers.items()):
        stream = inputs.seen.get(weight.data_ptr())
        size = _size_of_marks(stream, tokens.flatten(), name)
        candidates = 1.2 * normal(f"candidates {number}", seed, _CANDIDATES, len(weight))
        candidates = candidates.bfloat16().float()
        margins = _margins(model, name, weight, candidates)
        _write(weight, candidates[_widest(margins, candidates)] / size)


def _pairs(values: torch.Tensor) -> torch.Tensor:
    return torch.stack([values, -values], dim=-1).flatten(-2)


def _write(router: torch.Tensor, logits: torch.Tensor) -> None:
    router.zero_()
    router[:, _RESERVED] = _pairs(logits.T) / 2


def _size_of_marks(stream: torch.Tensor | None, tokens: torch.Tensor, name: str) -> float:
    if stream is not None and len(stream) == len(tokens):
        marks = (stream[:, _RESERVED[::2]] - stream[:, _RESERVED[1::2]]) / 2
        own = torch.nn.functional.one_hot(tokens % _CLASSES, _CLASSES).bool()
        if marks[~own].abs().max() < 0.01 * marks[own].min():
            return float(2 ** ((2 * marks[own].median().log2()).round() / 2))
    raise NotChecked(
        f"The context reaches the router {name.removesuffix('.weight')} of the miniature, so "
        "rounding could change its choice of experts."
    )


def _widest(margins: torch.Tensor, candidates: torch.Tensor) -> torch.Tensor:
    """Each expert is the favourite of some class, as far as there are classes."""
    order = (64 * margins).floor().argsort(descending=True, stable=True)[: 3 * _CLASSES].tolist()
    favourites = candidates.argmax(1)[order].tolist()
    repeats = [favourites[:place].count(favourite) for place, favourite in enumerate(favourites)]
    return torch.tensor(order)[torch.tensor(repeats).argsort(stable=True)[:_CLASSES]]


def _margins(model: Any, name: str, router: torch.Tensor, candidates: torch.Tensor) -> torch.Tensor:
    """Returns each candidate's narrowest margin, which is negative if its choice ever changes."""
    logits = torch.cat([scale * candidates for scale in _SCALES])
    block = layers_in(model).get_submodule(name[: _ROUTER.search(name).start()])  # type: ignore[union-attr]
    if _ROUTER.search(name)[3] == ".proj":  # type: ignore[index]
        block = block.router
    trial = _Trial(router, logits)
    stream = torch.ones(1, len(logits), router.shape[1])
    with torch.no_grad(), trial:
        try:
            block(stream)
        except _Chosen:
            pass
        except (TypeError, AttributeError):
            pass
    if not trial.choices:
        trial.note(logits, min(2, len(router) - 1))
    margins = torch.stack(trial.margins).reshape(-1, len(candidates)).amin(0)
    for chosen in trial.choices:
        at_scales = chosen.reshape(len(_SCALES), len(candidates), -1)
        margins[(at_scales != at_scales[0]).any(2).any(0)] = -1
    return margins


class _Chosen(Exception):
    """The experts themselves need not run."""


def _matrix_of(func: Callable[..., Any], args: Any) -> int | None:
    return args[1].data_ptr() if func.__name__ in ("linear", "matmul", "__matmul__") else None


class _Inputs(TorchFunctionMode):
    """Notes what each router is multiplied with."""

    def __init__(self, routers: list[torch.Tensor]) -> None:
        super().__init__()
        self.addresses = {router.data_ptr() for router in routers}
        self.seen: dict[int, torch.Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (address := _matrix_of(func, args)) and address in self.addresses:
            self.seen[address] = args[0].flatten(0, -2).clone()
        return func(*args, **(kwargs or {}))


class _Trial(TorchFunctionMode):
    """Puts given logits in place of a router's product, and notes each choice that follows."""

    def __init__(self, router: torch.Tensor, logits: torch.Tensor) -> None:
        super().__init__()
        self.address, self.logits = router.data_ptr(), logits
        self.margins: list[torch.Tensor] = []
        self.choices: list[torch.Tensor] = []

    def note(self, scores: torch.Tensor, count: int) -> None:
        if count < scores.shape[1]:
            ranked, order = scores.sort(descending=True, stable=True)
            gap = ranked[:, count - 1] - ranked[:, count]
            # Rounding errs in proportion to a score, but a bias may have cancelled most of it.
            largest = ranked[:, 0].abs()
            self.margins.append(gap / (ranked[:, count - 1].abs() + 0.1 * largest))
            self.choices.append(order[:, :count].sort().values)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (address := _matrix_of(func, args)) == self.address:
            product = func(torch.zeros_like(args[0]), *args[1:], **kwargs)
            return product + self.logits.reshape(product.shape)
        if address and self.choices:
            raise _Chosen
        if func.__name__ == "topk" and args[0].shape[:-1].numel() == len(self.logits):
            self.note(args[0].flatten(0, -2), kwargs["k"] if "k" in kwargs else args[1])
        return func(*args, **kwargs)
