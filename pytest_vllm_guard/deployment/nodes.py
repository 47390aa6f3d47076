"""Runs a deployment of several nodes on this machine's real GPUs alone."""

from __future__ import annotations

import argparse

from pytest_vllm_guard.deployment.vllm_serve import gpus_wanted

# With these values, an option says nothing of other nodes.
_ALONE = {
    "nnodes": 1,
    "node_rank": 0,
    "headless": False,
    "data_parallel_backend": "mp",
    "data_parallel_size_local": None,
    "data_parallel_rank": None,
    "data_parallel_start_rank": None,
    "data_parallel_hybrid_lb": False,
    "data_parallel_external_lb": False,
}
_ADDRESSES = ("master_addr", "data_parallel_address")
_LAUNCHERS = ("ray", "external_launcher")


def obstacle(options: argparse.Namespace, gpus: int) -> str | None:
    total, _ = gpus_wanted(options)
    if total <= gpus or not _spans_nodes(options):
        return None
    return (
        f"it has {total} ranks on several nodes, which we never contact, and this machine has "
        f"{gpus} GPUs"
    )


def gather_here(options: argparse.Namespace) -> str | None:
    """Changes the options so that every rank starts here, and says so if that is a change."""
    spans_nodes, given = _spans_nodes(options), vars(options)
    given |= {name: "127.0.0.1" for name in _ADDRESSES if given.get(name)}
    if not spans_nodes:
        return None
    given |= {name: value for name, value in _ALONE.items() if name in given}
    if options.distributed_executor_backend in _LAUNCHERS:
        options.distributed_executor_backend = "mp"
    return "Every rank ran on this machine, with neither other nodes nor Ray."


def _spans_nodes(options: argparse.Namespace) -> bool:
    total, here = gpus_wanted(options)
    is_launched = options.distributed_executor_backend in _LAUNCHERS
    return total != here or is_launched or getattr(options, "headless", False)
