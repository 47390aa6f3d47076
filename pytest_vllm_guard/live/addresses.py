"""Makes a client from what the user gives: a URL, and a key in the environment."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import urllib.parse

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.live.client import RequestFailed, ServerClient

_ROUTES = r"(/(v1(/models|(/chat)?/completions)?|metrics|health|health_generate))?/*$"
KEY_VARIABLE = "VLLM_API_KEY"
EPILOG = f"The server's key is read from {KEY_VARIABLE}."


def add_key_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--send-key-unverified",
        action="store_true",
        help="send the key over plain HTTP to another host, or to any certificate on loopback",
    )


def client_for(
    url: str, probe_seconds: float, sends_key_unverified: bool, variable: str = KEY_VARIABLE
) -> ServerClient:
    key = os.environ.get(variable, "").strip()
    if not re.fullmatch(r"[ -~]*", key):
        raise SetupError(f"{variable} has a character that a header cannot carry; set it again")
    return ServerClient(_base_of(url), key, probe_seconds, sends_key_unverified)


def why_unusable(server: ServerClient, path: str, failure: RequestFailed) -> str:
    url = server.url
    if failure.status in (401, 403) and server.withholds_key:
        return (
            f"{url} wants a key, which was not sent as the connection is not verified; use https "
            "with a certificate for that name from an authority in SSL_CERT_FILE, or a tunnel to "
            "loopback, or accept the risk with --send-key-unverified"
        )
    if failure.status in (401, 403):
        return f"{url} refused us with HTTP {failure.status}; put its key in VLLM_API_KEY"
    if "CERTIFICATE_VERIFY_FAILED" in str(failure):
        return f"{url} is not trusted: {failure}; name its authority's file in SSL_CERT_FILE"
    if failure.status is None:
        return (
            f"{url} is unreachable: {failure}; check the address, whether it is http or https, "
            "and that the server has started"
        )
    if 300 <= failure.status < 400:
        return f"{url} redirects, and only the address given is contacted; give the server's own"
    got = failure if failure.status == 200 else f"HTTP {failure.status}"
    flag = ", or has --disable-log-stats" if path == "/metrics" else ""
    return f"{url} is no vLLM server{flag}: its {path} gives {got}"


def _base_of(url: str) -> str:
    """Finds the server's root, since people give the URL that their clients or probes use."""
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
        is_plain = re.fullmatch(r"[!-~]+", url) and "@" not in parts.netloc
        if is_plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            parts.hostname.encode("idna")
            return f"{parts.scheme}://{parts.netloc}{re.sub(_ROUTES, '', parts.path)}"
    raise SetupError("the URL must be like http://127.0.0.1:8000, with any key in VLLM_API_KEY")
