"""Computes a recurrent layer in plain fp32 torch, a token at a time, up to its last projection."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch.nn.functional import normalize, silu, softplus

from pytest_vllm_guard.kernels.recurrent import CONVOLUTION_WIDTH, EPSILON, RecurrentCase


class Request:
    """Keeps one request's state. The weights have the names of vLLM's parameters."""

    def __init__(self, case: RecurrentCase, weights: Mapping[str, torch.Tensor]) -> None:
        self._case, self._weights = case, weights
        self._window = torch.zeros(CONVOLUTION_WIDTH, len(weights["conv1d.weight"]))
        self._state = torch.zeros(case.value_heads, case.value_size, case.key_size)
        self._group = case.value_heads // case.key_heads

    def advance(self, hidden: torch.Tensor, kept: int) -> torch.Tensor:
        """Returns [token, head, element] for all tokens, and remembers only the first `kept`."""
        one = self._mamba2 if self._case.layer == "mamba2" else self._delta_net
        outputs = list(map(one, hidden[:kept]))
        remembered = self._window, self._state
        outputs += map(one, hidden[kept:])
        self._window, self._state = remembered
        return torch.stack(outputs)

    def _project(self, name: str, hidden: torch.Tensor) -> torch.Tensor:
        """The kernels get this in the model's type, so its rounding is no error of theirs."""
        return (self._weights[f"{name}.weight"] @ hidden.float()).to(hidden.dtype).float()

    def _convolve(self, channels: torch.Tensor) -> torch.Tensor:
        self._window = torch.cat([self._window[1:], channels[None]])
        mixed = (self._window * self._weights["conv1d.weight"].flatten(1).T).sum(0)
        return silu(mixed + self._weights.get("conv1d.bias", 0))

    def _for_value_heads(self, of_key_heads: torch.Tensor) -> torch.Tensor:
        return of_key_heads.view(self._case.key_heads, -1).repeat_interleave(self._group, 0)

    def _delta_net(self, hidden: torch.Tensor) -> torch.Tensor:
        case, weights = self._case, self._weights
        keys, values = case.key_heads * case.key_size, case.value_heads * case.value_size
        # Interleaved, a projection has all parts of one key head's group before the next group's.
        groups = case.key_heads if case.layer == "gdn_interleaved" else 1

        def parts(name: str, *sizes: int) -> list[torch.Tensor]:
            by_group = self._project(name, hidden).view(groups, -1)
            return [each.flatten() for each in by_group.split([n // groups for n in sizes], 1)]

        *channels, gate = parts("in_proj_qkvz", keys, keys, values, values)
        strength, rate = parts("in_proj_ba", case.value_heads, case.value_heads)
        query, key, value = self._convolve(torch.cat(channels)).split([keys, keys, values])
        query, key = (normalize(self._for_value_heads(each), dim=-1) for each in (query, key))
        decay = (-weights["A_log"].exp() * softplus(rate + weights["dt_bias"])).exp()
        state = self._state * decay[:, None, None]
        surprise = value.view(case.value_heads, -1) - (state @ key[..., None])[..., 0]
        self._state = state + (strength.sigmoid()[:, None] * surprise)[..., None] * key[:, None]
        output = (self._state @ query[..., None])[..., 0] * case.key_size**-0.5
        return _rms_norm(output) * weights["norm.weight"] * silu(gate.view_as(output))

    def _mamba2(self, hidden: torch.Tensor) -> torch.Tensor:
        case, weights = self._case, self._weights
        keys, values = case.key_heads * case.key_size, case.value_heads * case.value_size
        sizes = [values, values + 2 * keys, case.value_heads]
        gate, channels, rate = self._project("in_proj", hidden).split(sizes)
        value, key, query = self._convolve(channels).split([values, keys, keys])
        value, step = value.view(case.value_heads, -1), softplus(rate + weights["dt_bias"])
        added = (step[:, None] * value)[..., None] * self._for_value_heads(key)[:, None]
        self._state = self._state * (step * weights["A"]).exp()[:, None, None] + added
        output = (self._state @ self._for_value_heads(query)[..., None])[..., 0]
        gated = (output + weights["D"][:, None] * value).flatten() * silu(gate)
        normalised = _rms_norm(gated.view(case.key_heads, -1)).flatten() * weights["norm.weight"]
        return normalised.view(case.key_heads, -1)


def _rms_norm(rows: torch.Tensor) -> torch.Tensor:
    return rows * (rows.square().mean(-1, keepdim=True) + EPSILON).rsqrt()
