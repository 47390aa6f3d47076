"""Draws a miniature's tensors, each from the seed and its name in the checkpoint."""

from __future__ import annotations

import math
import re
import zlib

import numpy as np
import torch

from pytest_vllm_guard.engine.miniature.shrinking import FIRST_ORDINARY_TOKEN, VOCABULARY

_WRITES_TO_THE_STREAM = re.compile(
    r"(^|\.)(o_proj|o_b_proj|out_proj|down_proj|w2|wo|wo_b|dense|dense_4h_to_h|c_proj|fc2|fc_out"
    r"|output_linear|per_layer_projection|fc2_latent_proj)(_bias)?(\.|$)"
)
_MEMORY = (60.0, 300.0)
"""A recurrent state fades to a third within so many tokens. A wrong one must outlast the block
that lies between a hit and its answer under a drafter. Rounding piles up in a longer one."""
_STEP = 0.1


def normal(name: str, seed: int, *shape: int) -> torch.Tensor:
    """NumPy promises never to change this generator's numbers, and torch does not."""
    generator = np.random.RandomState([zlib.crc32(name.encode()), seed % 2**32])
    return torch.from_numpy(generator.standard_normal(math.prod(shape))).float().reshape(shape)


def probe(name: str, seed: int, *shape: int) -> torch.Tensor:
    """Returns ordinary tokens that all differ."""
    order = normal(name, seed, VOCABULARY - FIRST_ORDINARY_TOKEN).argsort(stable=True)
    return FIRST_ORDINARY_TOKEN + order[: math.prod(shape)].reshape(shape)


def writes_to_the_stream(name: str) -> bool:
    return bool(_WRITES_TO_THE_STREAM.search(name))


def seeded(initial: dict[str, torch.Tensor], width: int, seed: int) -> dict[str, torch.Tensor]:
    """Replaces the tensors that training would start from, which hide most faults."""
    return {
        name: _drawn(name, tensor, width, seed) if tensor.is_floating_point() else tensor
        for name, tensor in initial.items()
    }


def _drawn(name: str, initial: torch.Tensor, width: int, seed: int) -> torch.Tensor:
    noise = normal(name, seed, *initial.shape)
    leaf = name.rpartition(".")[2]
    if leaf == "A_log":
        evenly = torch.special.ndtr(noise)
        return -math.log(_STEP * _MEMORY[0]) - evenly * math.log(_MEMORY[1] / _MEMORY[0])
    if leaf == "dt_bias" or name.endswith("dt_proj.bias"):
        # The token's own part of the step, with a spread of 1, raises its mean by a half.
        return math.log(_STEP) - 0.5 + 0.2 * noise
    if "sink" in leaf:
        return 4 + noise  # A sink then takes about as much attention as the best key.
    if "bias" in leaf:
        # A larger bias of a router's scores would leave some experts without tokens.
        return (0.1 if re.search(r"norm|ln_|correction|expert_bias", name) else 0.25) * noise
    if sum(size > 1 for size in initial.shape) < 2 and (initial.dim() < 2 or leaf != "weight"):
        return _near(initial, noise, "norm" in name)
    if name.endswith(".conv1.weight") and initial.dim() == 3:
        # It hears a spectrum, most of which is the same floor in every sound.
        return 4 * (noise - noise.mean(1, keepdim=True)) / math.sqrt(initial[0].numel())
    if "conv" in name and initial.dim() == 3:
        return noise / math.sqrt(initial[0].numel())
    if re.search(r"(wpe|embed_positions|position_embeddings?)\.weight$", name):
        return 0.5 * noise
    if initial.dim() == 3:
        # Fused experts are stored either way round.
        inner = math.prod(initial.shape[1:]) // width
        return noise / math.sqrt(max(inner, 1) if writes_to_the_stream(name) else width)
    return noise / math.sqrt(initial[0].numel())


def _near(initial: torch.Tensor, noise: torch.Tensor, is_norm: bool) -> torch.Tensor:
    """A norm's weight starts at 1, or at 0 if 1 is added to it. Either way it varies by a fifth."""
    noise = 0.2 * noise.clamp(-2.5, 2.5)
    return initial + noise if is_norm or not initial.any() else initial * (1 + noise)
