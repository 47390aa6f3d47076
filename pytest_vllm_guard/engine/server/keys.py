"""Checks that a server with an API key turns away a client that lacks it."""

from __future__ import annotations

from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.engine.server.running import RunningServer
from pytest_vllm_guard.live.client import ServerClient

_PATIENCE_SECONDS = 600


def require_the_key(server: RunningServer) -> None:
    for words, key in (("no key", None), ("a wrong key", "wrong")):
        stranger = ServerClient(server.url, key, _PATIENCE_SECONDS, sends_key_unverified=True)
        if (status := stranger.reply_to("/v1/models")[0]) != 401:
            message = f"a client with {words} got the status {status}, and not 401"
            raise CheckFailed("requests", message, "no_key", status=status)
