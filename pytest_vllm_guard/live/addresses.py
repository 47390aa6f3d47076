"""Makes a client from what the user gives: a URL, and a key in the environment."""

from __future__ import annotations

import contextlib
import os
import re
import ssl
import urllib.parse

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.live.client import RequestFailed, ServerClient

_ROUTES = r"(/(v1(/models|(/chat)?/completions)?|metrics|health|health_generate))?/*$"
EPILOG = "The server's key is read from VLLM_API_KEY."


def client_for(url: str, probe_seconds: float) -> ServerClient:
    key = os.environ.get("VLLM_API_KEY", "").strip()
    if not re.fullmatch(r"[ -~]*", key):
        raise SetupError("VLLM_API_KEY has a character that a header cannot carry; set it again")
    base = _base_of(url)
    return ServerClient(base, key, probe_seconds, _trust_for(base))


def why_unusable(url: str, path: str, failure: RequestFailed) -> str:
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
    flag = ", or has --disable-log-stats" * (path == "/metrics")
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


def _trust_for(base: str) -> ssl.SSLContext | None:
    """A pod's certificate names its service, and nobody can come between us and loopback."""
    if urllib.parse.urlsplit(base).hostname not in ("localhost", "127.0.0.1", "::1"):
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
