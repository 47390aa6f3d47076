"""Chooses a miniature's ranks and nodes, and fits a deployment's options to them."""

from __future__ import annotations

import argparse
import copy
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vllm import envs

from pytest_vllm_guard.engine.miniature.widths import WHOLE, Shares
from pytest_vllm_guard.engine.start import nodes
from pytest_vllm_guard.engine.start.launch import Order
from pytest_vllm_guard.engine.start.vllm_serve import gpus_wanted

_KINDS = ("tensor", "pipeline", "data", "prefill_context", "decode_context")
_WITHIN_OTHERS = "decode_context"
_NEED_SEVERAL = ("enable_expert_parallel", "enable_eplb", "enable_dbo")
_THROUGH_NCCL = ("allgather_reducescatter", "naive")
_DIRECT_EXCHANGES = "VLLM_USE_DIRECT_DCP_"
_LAYERS_OF_STAGES = "VLLM_PP_LAYER_PARTITION"


@dataclass(frozen=True)
class Ranks:
    full_size: Any
    """This is vLLM's configuration of the deployment's ranks."""
    sizes: dict[str, int]
    is_simulated: bool
    is_whole: bool = False
    why_one: str = ""

    @classmethod
    def chosen(cls, full_size: Any, order: Order, has_weights: bool) -> Ranks:
        """Each kind of parallelism in use has the fewest ranks that divide its own, or all."""
        is_whole, gpu = order.ranks == "all", order.gpu
        sizes = {kind: _size_of(full_size, kind) for kind in _KINDS}
        if not is_whole:
            sizes = {kind: _least_factor(size) for kind, size in sizes.items()}
            if sizes[_WITHIN_OTHERS] > sizes["prefill_context"]:
                sizes["tensor"] = math.lcm(sizes["tensor"], sizes[_WITHIN_OTHERS])
        ranks = cls(full_size, sizes, gpu.simulated, is_whole)
        if not has_weights:
            why = "since its reference must draw the same weights"
        elif not (gpu.simulated or is_whole or ranks.count <= gpu.count):
            why = f"since this machine has fewer than {ranks.count} GPUs"
        else:
            return ranks
        return cls(full_size, dict.fromkeys(_KINDS, 1), gpu.simulated, why_one=why)

    @property
    def count(self) -> int:
        return math.prod(size for kind, size in self.sizes.items() if kind != _WITHIN_OTHERS)

    @property
    def shares(self) -> Shares:
        if self.count == 1:
            return WHOLE
        stages, is_by_expert = self.sizes["pipeline"], self.full_size.enable_expert_parallel
        of_a_stage = self.count // stages
        slices, holders = (1, of_a_stage) if is_by_expert else (of_a_stage, 1)
        tensors = self.sizes["tensor"], self.full_size.tensor_parallel_size
        return Shares(*tensors, slices, holders, stages)

    def fit(self, options: argparse.Namespace) -> Iterator[str]:
        """Yields sentences on what now differs from the full size."""
        given, full = vars(options), self.full_size
        total, here = gpus_wanted(options)
        nodes_at_full_size, by_replica = total // (here or total), given.get("nnodes", 1) == 1
        gathered = nodes.gather_here(options)
        _set_sizes(options, self.sizes)
        os.environ.pop(_LAYERS_OF_STAGES, None)
        if given.get("enable_elastic_ep"):
            options.enable_elastic_ep = False
            yield "Its number of replicas cannot change."
        if self.count == 1:
            turn_off(options)
            yield from [f"It has one rank of {total}, {self.why_one}."] * (total > 1)
            return
        if self.count < total:
            kinds = ", ".join(
                f"{size} of {_size_of(full, kind)} in {kind.replace('_', ' ')} parallelism"
                for kind, size in self.sizes.items()
                if size > 1
            )
            yield f"It has {self.count} ranks of {total}: {kinds}."
        yield from self._fit_experts(options)
        direct = [name for name in dir(envs) if name.startswith(_DIRECT_EXCHANGES)]
        if direct and self.is_simulated and self.sizes[_WITHIN_OTHERS] > 1:
            os.environ.update(dict.fromkeys(direct, "0"))
            yield "Its shares of a context meet through NCCL, and never in each other's memory."
        spread = self.sizes["data"] if by_replica else self.count
        count = math.gcd(spread, nodes_at_full_size) if self.is_simulated else 1
        count = count if self.is_whole else _least_factor(count)
        if count > 1:
            given |= (
                {"data_parallel_size_local": spread // count} if by_replica else {"nnodes": count}
            )
            yield f"Its {count} nodes run on this machine, and the first takes every request."
        elif gathered:
            yield gathered

    def _fit_experts(self, options: argparse.Namespace) -> Iterator[str]:
        full = self.full_size
        if self.is_simulated and full.all2all_backend not in _THROUGH_NCCL:
            options.all2all_backend, options.enable_dbo = _THROUGH_NCCL[0], False
            if full.enable_expert_parallel and self.sizes["data"] > 1:
                yield f"Its tokens reach their experts through NCCL, not {full.all2all_backend}."
        if full.enable_eplb and full.eplb_config.num_redundant_experts:
            options.eplb_config.num_redundant_experts = self.shares.holders_of_experts


def turn_off(options: argparse.Namespace) -> None:
    nodes.gather_here(options)
    _set_sizes(options, dict.fromkeys(_KINDS, 1))
    vars(options).update({name: False for name in _NEED_SEVERAL if name in options})
    options.distributed_executor_backend = options.data_parallel_size_local = None
    if "eplb_config" in options:
        options.eplb_config.num_redundant_experts = 0


def other_nodes(first: argparse.Namespace) -> Iterator[argparse.Namespace]:
    """Yields the options of each further `vllm serve`. None of them has an API server."""
    replicas, here = first.data_parallel_size, first.data_parallel_size_local
    changes = [{"node_rank": each} for each in range(1, getattr(first, "nnodes", 1))]
    if here and not changes:
        changes = [{"data_parallel_start_rank": each} for each in range(here, replicas, here)]
    for change in changes:
        vars(options := copy.deepcopy(first)).update(change, headless=True, api_server_count=None)
        yield options


def _size_of(parallel: Any, kind: str) -> int:
    return int(getattr(parallel, f"{kind}_parallel_size", 1))


def _set_sizes(options: argparse.Namespace, sizes: dict[str, int]) -> None:
    named = {f"{kind}_parallel_size": size for kind, size in sizes.items()}
    vars(options).update({name: size for name, size in named.items() if name in options})
    options.data_parallel_size_local = None


def _least_factor(size: int) -> int:
    return next((each for each in range(2, size + 1) if size % each == 0), 1)
