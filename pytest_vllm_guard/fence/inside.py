"""Runs as each Python behind a fence starts: opens its two gates, and keeps untrusted code out."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.machinery
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt

FOLDER_VARIABLE = "GUARD_FENCE"
TRUST = "trusts-code"

_HOOKS_VARIABLE = "GUARD_FENCE_HOOKS"
_KERNELS = os.environ.get("FLASHINFER_CUBINS_REPOSITORY") or "https://edge.urm.nvidia.com/"


def install() -> None:
    wrapt.register_post_import_hook(_open_for_the_hub, "huggingface_hub.utils._http")
    wrapt.register_post_import_hook(_open_for_kernels, "requests.sessions")
    for entry in os.environ.get(_HOOKS_VARIABLE, "").split():
        wrapt.register_post_import_hook(*entry.split("@"))
    if not trusts_code():
        _refuse_named_code(Path(os.environ[FOLDER_VARIABLE]))


def trusts_code() -> bool:
    """Whether whoever runs us has consented to running the code that the deployment names."""
    return FOLDER_VARIABLE in os.environ and Path(os.environ[FOLDER_VARIABLE], TRUST).exists()


def on_import_everywhere(module: str, hook: Callable[[ModuleType], None]) -> None:
    """Calls the hook once the module is imported, here and in each Python started from here."""
    entry = f"{hook.__module__}:{hook.__name__}@{module}"
    os.environ[_HOOKS_VARIABLE] = f"{os.environ.get(_HOOKS_VARIABLE, '')} {entry}"
    wrapt.register_post_import_hook(hook, module)


def _through_the_gate(send: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    open_gate = ctypes.CDLL(None).guard_open_gate
    open_gate.argtypes, open_gate.restype = [ctypes.c_bool], ctypes.c_bool
    was_open = open_gate(True)
    try:
        return send(*arguments, **options)
    finally:
        open_gate(was_open)


def _open_for_the_hub(http: ModuleType) -> None:
    """This client asks only our own shell's hub, and follows its redirects and our proxy."""

    @wrapt.patch_function_wrapper(http, "get_session")
    def _(get: Callable[[], Any], *_: Any) -> Any:
        client = get()
        if "send" not in vars(client):
            client.send = functools.partial(_through_the_gate, client.send)
        return client


def _open_for_kernels(sessions: ModuleType) -> None:
    """FlashInfer downloads its kernels with this, and vLLM asks whether it could."""

    @wrapt.patch_function_wrapper(sessions, "Session.send")
    def _(send: Callable[..., Any], _: Any, arguments: Any, options: Any) -> Any:
        if _origin(arguments[0].url) == _origin(_KERNELS):
            return _through_the_gate(send, *arguments, **options)
        return send(*arguments, **options)


def _origin(url: str) -> list[str]:
    return url.lower().split("/")[:3]


def _refuse_named_code(folder: Path) -> None:
    """This stands behind deployment/consent.py, for the options that it does not know."""
    rules = os.fsdecode((folder / "rules").read_bytes()).split("\0")[:-1]
    is_named = {rule[1:]: rule[0] == "-" for rule in rules}
    is_named |= {os.path.realpath(entry): False for entry in sys.path if entry}
    loader = importlib.machinery.SourceFileLoader
    get_code = loader.get_code

    def get_trusted_code(self: Any, name: str) -> Any:
        path = place = os.path.realpath(self.path)
        while place and place not in is_named:
            place = place.rpartition("/")[0]
        if is_named.get(place):
            with contextlib.suppress(FileExistsError):
                (folder / "refused-code" / Path(path).name).symlink_to(path)
            raise ImportError(f"{path} is the deployment's code, and runs only with --trust-code")
        return get_code(self, name)

    loader.get_code = get_trusted_code  # type: ignore[method-assign, assignment]
