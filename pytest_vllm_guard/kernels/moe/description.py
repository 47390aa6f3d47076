"""Describes a layer of experts by what vLLM needs to build it again."""

from __future__ import annotations

from dataclasses import dataclass

SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")
ACTIVATIONS = ("silu", "swigluoai", "gelu", "gelu_tanh")


@dataclass(frozen=True)
class Router:
    scoring: str = "softmax"
    renormalises: bool = True
    groups: int = 0
    chosen_groups: int = 0
    has_bias: bool = False
    """The bias counts for the choice, and not for the weight."""
    is_hashed: bool = False
    """A table chooses the experts of each token id."""
    scale: float = 1.0
    has_wide_logits: bool = True
    """They are in fp32, and not in the model's type."""


@dataclass(frozen=True)
class ExpertLayer:
    """Stands for a model's layers of experts that are alike. Sizes are those of one rank."""

    backend: str = ""
    """vLLM chose this method and backend."""
    experts: int = 0
    top_k: int = 0
    hidden_size: int = 0
    expert_size: int = 0
    ranks: int = 1
    """The experts are divided among so many."""
    router: Router = Router()
    activation: str = "silu"
    limit: float | None = None
    """The activation clamps its inputs to this."""
    has_biases: bool = False
    exchanges_tokens: bool = False
    gap: str = ""
    """No case can build the layer again, since it has this."""
    prefix: str = "model.layers.0.mlp.experts"
    setting: str = "{}"
    """This JSON has the model's `config`, its `hf_quant_config` and the engine's `options`."""
