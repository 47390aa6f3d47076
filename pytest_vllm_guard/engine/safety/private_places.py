"""Gives each feature that would write or send somewhere a private place on this machine.

The fence refuses whatever these rules miss, and moves every port that is bound.
"""

from __future__ import annotations

import argparse
import os
import re
import socket
import tempfile
import uuid
from pathlib import Path

from pytest_vllm_guard.deployment import hub_cache
from pytest_vllm_guard.deployment.variables import OTHER_HUB_VARIABLE
from pytest_vllm_guard.engine.safety.option_tree import Setting, settings_in

_CONNECTOR = re.compile(r"\w+_transfer_config")
_PATH_OF_A_CONNECTOR = re.compile(r"(.*[_.])?(dirs?|paths?|root|folder)(?<!module_path)")
_OUTPUT = re.compile(r"\w*(dump|profiler|output|save|storage|log)_(dir|path)")
_SEGMENT = re.compile(r"\w*shm\w*_name")
_DRAWN = re.compile(r"vllm_mm_\S{22}")  # vLLM's own name for a segment, which is new each time
_ENDPOINT = re.compile(r"otlp_traces_endpoint|kv_events_config|ec_events_config")
_ADDRESS = re.compile(r"(?P<scheme>\w+://)?(?P<host>[^/]+)(?P<rest>/.*)?")

_held: list[socket.socket] = []


def move_to_private_places(options: argparse.Namespace) -> list[str]:
    """Changes the options, and returns the name of each setting that it changed."""
    if OTHER_HUB_VARIABLE in os.environ:
        options.hf_token = None
    moved = []
    for setting in settings_in(options):
        value = setting.value
        if isinstance(value, str | Path) and value and (place := _place_for(setting, str(value))):
            setting.change(type(value)(place))
            moved.append(str(setting))
    return list(dict.fromkeys(moved))


def describe_moves(moved: list[str]) -> str | None:
    return f"Given a private place on this machine: {', '.join(moved)}." if moved else None


def _place_for(setting: Setting, value: str) -> str | None:
    option, key = setting.path[0], setting.key
    if key == "download_dir":
        return str(hub_cache.view_of(Path(value)))
    if (option, key) == ("compilation_config", "cache_dir"):
        return tempfile.mkdtemp()  # vLLM would load what another model left in a lasting one
    if _SEGMENT.fullmatch(key) and not _DRAWN.search(value):
        return f"vllm-guard-{uuid.uuid4().hex}"
    if _ENDPOINT.fullmatch(option) and key.endswith("endpoint"):
        return _private_address(value)
    if _CONNECTOR.fullmatch(option) and _PATH_OF_A_CONNECTOR.fullmatch(key):
        is_an_input = os.path.isfile(value) and "config" in key  # noqa: PTH113
        return None if is_an_input else _private_path(value)
    return _private_path(value) if _OUTPUT.fullmatch(key) else None


def _private_path(named: str) -> str:
    """A folder stays a folder. Anything else may be a file that vLLM makes."""
    folder = tempfile.mkdtemp()
    return folder if os.path.isdir(named) else f"{folder}/private"  # noqa: PTH112


def _private_address(address: str) -> str | None:
    """Nothing listens there, which publishers and exporters put up with."""
    if address.startswith(("ipc://", "unix:")):
        return f"{address.partition(':')[0]}://{tempfile.mkdtemp()}/socket"
    if address.startswith("inproc://") or not (parts := _ADDRESS.fullmatch(address)):
        return None
    if "*" in address or "::" in address:  # vLLM binds these
        return address
    _held.append(held := socket.socket())
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # vLLM may listen there itself
    held.bind(("127.0.0.1", 0))
    return f"{parts['scheme'] or ''}127.0.0.1:{held.getsockname()[1]}{parts['rest'] or ''}"
