"""What the engine rounds when it runs a quantised checkpoint."""

from __future__ import annotations

import re
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from pytest_vllm_guard.formats.grids import LARGEST, nearest, power_of_two_above
from pytest_vllm_guard.formats.streams import IN_TRANSFORMERS

TOKEN, TENSOR = 0, -1
_FIRST_GPU_WITH = {"int8": (7, 5), "fp8": (8, 9), "fp4": (10, 0)}


@dataclass(frozen=True)
class Rounder:
    """Calling it rounds a tensor to a narrow type and back."""

    number: str
    """This is `fp8`, `fp4` or `int8`."""
    group: int = TOKEN
    """So many neighbours in the last dimension share a scale, unless it is TOKEN or TENSOR."""
    scale: float | None = None
    """This is the checkpoint's static scale. With groups, it scales their own FP8 scales."""
    powers_of_two: bool = False

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.numel():
            return tensor
        width = tensor.shape[-1]
        size = {TOKEN: width, TENSOR: tensor.numel()}.get(self.group, self.group)
        padded = torch.nn.functional.pad(tensor.float(), (0, -width % max(self.group, 1)))
        groups = padded.reshape(-1, size)
        scales = groups.abs().amax(1, keepdim=True) / LARGEST[self.number]
        if self.scale and self.group == TENSOR:
            scales = torch.full_like(scales, self.scale)
        elif self.scale:
            scales = nearest(scales / self.scale, "fp8") * self.scale
        elif self.powers_of_two:
            scales = power_of_two_above(scales)
        rounded = nearest(groups / scales.clamp(min=1e-20), self.number) * scales
        return rounded.reshape(padded.shape)[..., :width].to(tensor.dtype)


def place_of(module: str) -> str:
    """Names a module so that its names in the checkpoint and in transformers agree."""
    module = module.removesuffix(".weight")
    if found := re.search(r"(?:^|\.)(\d+)\.(.*)", module):
        number, rest = found.groups()
        rest = IN_TRANSFORMERS.get(rest, rest)
        return f"{number}.experts" if "experts" in rest.split(".") else f"{number}.{rest}"
    return module.rpartition(".")[2]


@dataclass(frozen=True)
class Rounding:
    inputs: dict[str, Rounder] = field(default_factory=dict)
    """The keys come from `place_of`."""
    cache_scales: dict[int, tuple[float, float]] = field(default_factory=dict)
    """These are the scales of keys and values, for each layer that has them."""

    def input_of(self, module: str, capability: tuple[int, int] = (10, 0)) -> Rounder | None:
        """A GPU that cannot multiply in a type uses the weights alone, and rounds no input.

        All of a layer's routed experts have one rounder, for both of their products.
        """
        rounder = self.inputs.get(place_of(module))
        return rounder if rounder and capability >= _FIRST_GPU_WITH[rounder.number] else None

    def cache_of(self, layer: int) -> tuple[Rounder, Rounder]:
        """Returns the rounders of keys and values in an FP8 cache."""
        key, value = self.cache_scales.get(layer, (1.0, 1.0))
        return Rounder("fp8", TENSOR, key), Rounder("fp8", TENSOR, value)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Rounding:
        inputs = {place: Rounder(**fields) for place, fields in saved["inputs"].items()}
        scales = {int(layer): (key, value) for layer, (key, value) in saved["cache_scales"].items()}
        return cls(inputs, scales)
