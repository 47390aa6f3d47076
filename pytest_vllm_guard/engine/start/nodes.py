"""Fits a deployment onto this machine's real GPUs, away from other nodes and other servers."""

from __future__ import annotations

import argparse
import importlib.util

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.engine.start.vllm_serve import gpus_wanted
from pytest_vllm_guard.hardware.machine import inspect_machine
from pytest_vllm_guard.hardware.memory import used_mib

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
_IDLE_MIB = 2560  # the driver's own share, and the contexts of a test's processes
_LAUNCHERS = ("ray", "external_launcher")


def obstacle(options: argparse.Namespace, gpus: int) -> str | None:
    """Says why the deployment cannot be tried on this machine's `gpus` cards, if that is so."""
    total, _ = gpus_wanted(options)
    if total > gpus and _spans_nodes(options):
        return (
            f"it has {total} ranks on several nodes, which we never contact, and this machine has "
            f"{gpus} GPUs"
        )
    for uuid in inspect_machine().uuids[:total]:
        if (used := used_mib([uuid])) > _IDLE_MIB:
            return f"{used} MiB of {uuid} are in use, and we take no memory from a running server"
    return None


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


def fit_to_rehearse(options: argparse.Namespace, gpus: int, journal: Journal) -> None:
    if problem := obstacle(options, gpus):
        raise NotChecked(f"{problem}; add --guard-gpu=sim")
    if sentence := gather_here(options):
        journal.leave_out(sentence)


def needs_absent_ray(options: argparse.Namespace) -> bool:
    backends = (options.distributed_executor_backend, options.data_parallel_backend)
    return "ray" in backends and not importlib.util.find_spec("ray")


def _spans_nodes(options: argparse.Namespace) -> bool:
    total, here = gpus_wanted(options)
    is_launched = options.distributed_executor_backend in _LAUNCHERS
    return total != here or is_launched or getattr(options, "headless", False)
