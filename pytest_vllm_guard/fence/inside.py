"""Runs as each Python behind a fence starts: opens its two gates, and keeps untrusted code out."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from pytest_vllm_guard import seams

FOLDER_VARIABLE = "GUARD_FENCE"
TRUST = "trusts-code"

_HOOKS_VARIABLE = "GUARD_FENCE_HOOKS"
_KERNELS = os.environ.get("FLASHINFER_CUBINS_REPOSITORY") or "https://edge.urm.nvidia.com/"


def install() -> None:
    seams.on_import("fence.hub_client", lambda _: seams.around("fence.hub_client", _gated_client))
    seams.on_import("fence.downloads", lambda _: seams.around("fence.downloads", _send_request))
    for entry in os.environ.get(_HOOKS_VARIABLE, "").split():
        seams.on_import(*entry.split("@"))
    if not trusts_code():
        _refuse_named_code(Path(os.environ[FOLDER_VARIABLE]))


def trusts_code() -> bool:
    """Whether whoever runs us has consented to running the code that the deployment names."""
    return FOLDER_VARIABLE in os.environ and Path(os.environ[FOLDER_VARIABLE], TRUST).exists()


def on_import_everywhere(seam_id: str, hook: Callable[[ModuleType], None]) -> None:
    """Calls the hook on that module's import, here and in each Python started from here."""
    entry = f"{seam_id}@{hook.__module__}:{hook.__name__}"
    if entry not in (entries := os.environ.get(_HOOKS_VARIABLE, "")).split():
        os.environ[_HOOKS_VARIABLE] = f"{entries} {entry}"
        seams.on_import(seam_id, hook)


def _through_the_gate(send: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    open_gate = ctypes.CDLL(None).guard_open_gate
    open_gate.argtypes, open_gate.restype = [ctypes.c_bool], ctypes.c_bool
    was_open = open_gate(True)
    try:
        return send(*arguments, **options)
    finally:
        open_gate(was_open)


def _gated_client(get: Callable[[], Any]) -> Any:
    """This client asks only our own shell's hub, and follows its redirects and our proxy."""
    client = get()
    if "send" not in vars(client):
        seams.around("fence.hub_requests", _through_the_gate, on=client)
    return client


def _send_request(send: Callable[..., Any], session: Any, request: Any, **options: Any) -> Any:
    """FlashInfer downloads its kernels with this, and vLLM asks whether it could."""
    if _origin(request.url) == _origin(_KERNELS):
        return _through_the_gate(send, session, request, **options)
    return send(session, request, **options)


def _origin(url: str) -> list[str]:
    return url.lower().split("/")[:3]


def _refuse_named_code(folder: Path) -> None:
    """This stands behind engine/safety/consent.py, for the options that it does not know."""
    rules = os.fsdecode((folder / "rules").read_bytes()).split("\0")[:-1]
    is_named = {rule[1:]: rule[0] == "-" for rule in rules}
    is_named |= {os.path.realpath(entry): False for entry in sys.path if entry}

    def get_trusted_code(get_code: Callable[..., Any], self: Any, name: str) -> Any:
        path = place = os.path.realpath(self.path)
        while place and place not in is_named:
            place = place.rpartition("/")[0]
        if is_named.get(place):
            with contextlib.suppress(FileExistsError):
                (folder / "refused-code" / Path(path).name).symlink_to(path)
            raise ImportError(f"{path} is the deployment's code, and runs only with --trust-code")
        return get_code(self, name)

    seams.around("fence.named_code", get_trusted_code)
