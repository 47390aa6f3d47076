"""Fits the options of a deployment's API server to this machine, and says what then differs."""

from __future__ import annotations

import argparse
import secrets
from collections.abc import Collection, Iterator
from typing import Any

_NO_TLS = dict.fromkeys(("ssl_keyfile", "ssl_certfile", "ssl_ca_certs"))
# Each subject of a check has the values that leave it out.
_WITHOUT: dict[str, dict[str, Any]] = {
    "--chat-template": {"chat_template": None},
    "--ssl-certfile": _NO_TLS | {"enable_ssl_refresh": False, "ssl_cert_reqs": 0},
    "--tool-server": {"tool_server": None},
    "--tool-parser-plugin": {
        "tool_parser_plugin": "",
        "tool_call_parser": None,
        "enable_auto_tool_choice": False,
    },
    "--reasoning-parser-plugin": {"reasoning_parser_plugin": "", "reasoning_parser": ""},
}
_OUT_OF_REACH = {
    "uds": (None, "It listens on a port, and not on a Unix socket."),
    "grpc": (False, "It serves HTTP, and not gRPC."),
    "grpc_port": (None, "It serves HTTP, and not gRPC."),
    "ssl_cert_reqs": (0, "It asks no client for a certificate."),
}
_MOST_API_SERVERS = 2


def fit(options: argparse.Namespace, unusable: Collection[str], has_a_key: bool) -> Iterator[str]:
    """The checks have judged the `unusable` subjects, so the rest is tried without them."""
    given = vars(options)
    middleware = {f"--middleware {name}": name for name in options.middleware or ()}
    options.middleware = [name for flag, name in middleware.items() if flag not in unusable]
    for subject in (each for each in (*middleware, *_WITHOUT) if each in unusable):
        given |= _WITHOUT.get(subject, {})
        yield f"It goes without {subject}."
    for name, (value, sentence) in _OUT_OF_REACH.items():
        if given.get(name):
            given[name] = value
            yield sentence
    if has_a_key or options.api_key:  # vLLM may log its options
        options.api_key = [secrets.token_hex(16)]
    # vLLM spawns each further one, which then imports all of vLLM.
    count = options.api_server_count
    options.api_server_count = min(count or 1, _MOST_API_SERVERS)
    if options.api_server_count != (wanted := count or options.data_parallel_size or 1):
        yield f"It has {options.api_server_count} of {wanted} API servers."
