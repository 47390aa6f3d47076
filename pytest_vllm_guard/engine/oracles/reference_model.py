"""Implements the tiny model's forward pass in NumPy. It shares no code with vLLM or torch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pytest_vllm_guard.engine.oracles import tiny_models
from pytest_vllm_guard.engine.oracles.tiny_models import HEAD_SIZE, HEADS, LAYERS

Array = NDArray[np.float32]

_HALF = HEAD_SIZE // 2
_FREQUENCIES = tiny_models.ROPE_BASE ** -(np.arange(_HALF) / _HALF)


class Context:
    """Holds a growing sequence of tokens, and computes the logits of the next one."""

    def __init__(self, window: int | None = None) -> None:
        """The first layer sees only the last `window` tokens."""
        self.length, self._window = 0, window
        self._keys = [np.empty((0, HEAD_SIZE), np.float32)] * LAYERS
        self._values = list(self._keys)

    def extend(self, tokens: Sequence[int]) -> Array:
        weights = tiny_models.target_weights()
        positions = np.arange(self.length, self.length + len(tokens))
        self.length += len(tokens)
        turn = np.exp(1j * positions[:, None] * _FREQUENCIES).astype(np.complex64)
        ages = positions[:, None] - np.arange(self.length)
        state = weights["model.embed_tokens.weight"][list(tokens)]
        for layer in range(LAYERS):

            def project(name: str, rows: Array, layer: int = layer) -> Array:
                return rows @ weights[f"model.layers.{layer}.{name}_proj.weight"].T

            normal = _normalise(state)
            queries = project("self_attn.q", normal).reshape(-1, HEADS, HEAD_SIZE).swapaxes(0, 1)
            keys = np.concatenate(
                [self._keys[layer], _rotate(project("self_attn.k", normal), turn)]
            )
            values = np.concatenate([self._values[layer], project("self_attn.v", normal)])
            self._keys[layer], self._values[layer] = keys, values
            hidden = (ages < 0) | (ages >= (self._window if self._window and not layer else np.inf))
            scores = np.where(hidden, -np.inf, _rotate(queries, turn) @ keys.T / HEAD_SIZE**0.5)
            attended = np.exp(log_softmax(scores)) @ values
            state = state + project("self_attn.o", attended.swapaxes(0, 1).reshape(state.shape))
            normal = _normalise(state)
            gate = project("mlp.gate", normal)
            state = state + project(
                "mlp.down", gate / (1 + np.exp(-gate)) * project("mlp.up", normal)
            )
        logits: Array = weights["lm_head.weight"] @ _normalise(state[-1])
        return logits


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return result


def _normalise(rows: Array) -> Array:
    """Applies RMSNorm. Every norm weight in the tiny model is one."""
    mean_square = (rows * rows).sum(-1, keepdims=True) / rows.shape[-1]
    result: Array = rows / np.sqrt(mean_square + tiny_models.NORM_EPSILON)
    return result


def _rotate(rows: Array, turn: NDArray[np.complex64]) -> Array:
    turned = (rows[..., :_HALF] + 1j * rows[..., _HALF:]) * turn
    return np.concatenate([turned.real, turned.imag], -1)
