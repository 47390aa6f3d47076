"""Talks to a `vllm serve` over HTTP. `http.client` knows no proxy, and follows no redirect."""

from __future__ import annotations

import contextlib
import http.client
import json
import math
import ssl
import time
import urllib.parse
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from pytest_vllm_guard.core.files import MIB
from pytest_vllm_guard.core.text import fit_to_show
from pytest_vllm_guard.live.metrics import Metrics

PROBE_SECONDS = 5.0
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_HEADERS = {"Content-Type": "application/json", "Connection": "close", "User-Agent": "vllm-guard"}
_LONGEST_REPLY = 32 * MIB
_LONGEST_METRIC = 1 << 14
_LONGEST_QUOTE = 200
_NAN_IN_JSON = "Out of range float values are not JSON compliant"  # the words of Python's json
_SAMPLES = {
    "prompt_tokens_total": "tokens",
    "generation_tokens_total": "tokens",
    "num_requests_running": "running",
    "num_requests_waiting": "waiting",
    "spec_decode_num_draft_tokens_total": "drafts",
    "prefix_cache_hits_total": "cache_hits",
    "kv_cache_usage_perc": "kv_usage",
    "num_preemptions_total": "preemptions",
    "spec_decode_num_accepted_tokens_total": "accepted_drafts",
    "request_success_total": "finished",
    "engine_sleep_state": "asleep",
    "num_requests_waiting_by_reason": "waiting_for_room",
}


class RequestFailed(Exception):
    """The server answered with an error, or not at all."""

    def __init__(
        self, message: str, status: int | None = None, timed_out: bool = False, body: str = ""
    ) -> None:
        super().__init__(message)
        self.status, self.timed_out, self.body = status, timed_out, body

    @property
    def stated_status(self) -> int | None:
        """A stream has sent its own status long before, so its error states another."""
        with contextlib.suppress(LookupError, RecursionError, TypeError, ValueError):
            return int(json.loads(self.body)["error"]["code"])
        return self.status

    @property
    def is_of_nan(self) -> bool:
        return _NAN_IN_JSON in self.body


class Form(bytes):
    """This is a body that uploads one file, with some fields."""

    BOUNDARY = "vllm-guard-form-boundary"

    @classmethod
    def of(cls, fields: Mapping[str, object], file_name: str, content: bytes) -> Form:
        parts = {f'name="{name}"': str(value).encode() for name, value in fields.items()}
        parts[f'name="file"; filename="{file_name}"'] = content
        body = b"".join(
            f"--{cls.BOUNDARY}\r\nContent-Disposition: form-data; {head}\r\n\r\n".encode()
            + value
            + b"\r\n"
            for head, value in parts.items()
        )
        return cls(body + f"--{cls.BOUNDARY}--\r\n".encode())


def _encoded(body: object) -> bytes:
    return body if isinstance(body, Form) else json.dumps(body).encode()


def _metrics_of(samples: list[Sample]) -> Metrics:
    sums = defaultdict(float, dict.fromkeys(_SAMPLES.values(), 0.0))
    del sums["waiting_for_room"]  # older releases do not say
    for sample in samples:
        if not math.isfinite(sample.value):  # it would differ from itself, and pass for progress
            raise RequestFailed(f"{sample.value} as the value of {sample.name}", 200)
        name = _SAMPLES[sample.name.removeprefix("vllm:")]
        if name == "asleep":
            sums[name] += sample.labels.get("sleep_state") == "awake" and not sample.value
        elif name != "waiting_for_room" or sample.labels.get("reason") == "capacity":
            sums[name] += sample.value
    return Metrics(**sums)


def _quoted(text: str) -> str:
    return repr(fit_to_show(text[:MIB])[:_LONGEST_QUOTE])


def _too_long() -> RequestFailed:
    return RequestFailed(f"a reply past the limit of {_LONGEST_REPLY // MIB} MiB", 200)


def _decoded(text: str) -> Any:
    try:
        value = json.loads(text)
    except (RecursionError, ValueError):
        raise RequestFailed(f"a reply that is not JSON: {_quoted(text)}", 200, body=text) from None
    if isinstance(value, dict) and value.get("error"):  # a stream has sent its status long before
        raise RequestFailed(f"an error within its reply: {_quoted(text)}", 500, body=text)
    return value


def _require_success(response: http.client.HTTPResponse) -> None:
    if not 200 <= response.status < 300:
        text = ""
        with contextlib.suppress(OSError, http.client.HTTPException):
            text = response.read1(MIB).decode(errors="replace")
        raise RequestFailed(f"HTTP {response.status}: {_quoted(text)}", response.status, body=text)


def _body_of(response: http.client.HTTPResponse, deadline: float) -> str:
    """A socket's timeout alone would wait for ever on a reply that trickles in."""
    body = bytearray()
    while piece := response.read1(MIB):
        body += piece
        if len(body) > _LONGEST_REPLY:
            raise _too_long()
        if time.monotonic() > deadline:
            raise TimeoutError("timed out")
    return body.decode(errors="replace")


class ServerClient:
    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        probe_seconds: float = PROBE_SECONDS,
        sends_key_unverified: bool = False,
    ) -> None:
        """The key goes only over TLS with a trusted certificate, or plain HTTP on loopback."""
        self.url, self._probe_seconds = url, probe_seconds
        self._key, self._sends_key_unverified = api_key, sends_key_unverified
        self._address = urllib.parse.urlsplit(url)
        self._trust = ssl.create_default_context() if self._address.scheme == "https" else None

    @property
    def withholds_key(self) -> bool:
        return bool(self._key) and not self._key_for(self._trust)

    def reply_to(self, path: str, extra_seconds: float = 0) -> tuple[int | None, Any]:
        """Returns the status of a probe, and its JSON if it has any."""
        status: int | None
        try:
            status, text = 200, self._fetch(path, None, self._probe_seconds + extra_seconds)
        except RequestFailed as error:
            status, text = error.status, error.body
        with contextlib.suppress(RecursionError, ValueError):
            return status, json.loads(text)
        return status, None

    def health(self) -> int | None:
        """Returns the HTTP status of /health. A 200 means only that no error has been recorded."""
        return self.reply_to("/health")[0]

    def metrics(self) -> Metrics | None:
        """Returns the sums over all engines, or None if /metrics cannot be read."""
        try:
            return _metrics_of(self._samples())
        except RequestFailed:
            return None

    def engines(self) -> dict[str, Metrics]:
        """Returns each engine's metrics by its label, or nothing if there are none of vLLM's."""
        by_engine = defaultdict(list)
        for sample in self._samples():
            by_engine[sample.labels.get("engine", "0")].append(sample)
        return {name: _metrics_of(samples) for name, samples in by_engine.items()}

    def metric_names(self) -> list[str]:
        names = {family.name.removesuffix("_created") for family in self._families("vllm:")}
        return sorted(name for name in names if name.startswith("vllm:"))

    def reports(self, sample: str) -> bool:
        """Whether the server has this figure, for `metrics` gives zero if it has not."""
        with contextlib.suppress(RequestFailed):
            return any(each.name == f"vllm:{sample}" for each in self._samples())
        return False

    def cache_settings(self) -> dict[str, str]:
        families = self._families("vllm:cache_config_info")
        return next((each.labels for family in families for each in family.samples), {})

    def _samples(self) -> list[Sample]:
        wanted = tuple(f"vllm:{name}" for name in _SAMPLES)
        return [
            each
            for family in self._families(wanted)
            for each in family.samples
            if each.name in wanted
        ]

    def _families(self, prefixes: str | tuple[str, ...]) -> list[Metric]:
        lines = self._fetch("/metrics", None, self._probe_seconds).splitlines()
        ours = [line for line in lines if line.removeprefix("# TYPE ").startswith(prefixes)]
        if any(len(line) > _LONGEST_METRIC for line in ours):
            raise RequestFailed(f"a line past the limit of {_LONGEST_METRIC >> 10} KiB", 200)
        try:
            return list(text_string_to_metric_families("\n".join(ours)))
        except (IndexError, ValueError) as error:
            raise RequestFailed(
                f"metrics that cannot be read ({_quoted(str(error))})", 200
            ) from error

    def complete(self, prompt: list[int], max_tokens: int, timeout: float = 600) -> list[int]:
        """Returns the token ids of a greedy completion."""
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True}
        reply = self._fetch("/v1/completions", json.dumps(body).encode(), timeout)
        try:
            return list(json.loads(reply)["choices"][0]["token_ids"])
        except (LookupError, RecursionError, TypeError, ValueError):
            raise RequestFailed(f"a reply with no tokens: {_quoted(reply)}") from None

    def ask(self, path: str, body: object, timeout: float, engine: int | None = None) -> Any:
        """Posts `body` as JSON, or gets the path if that is None. Returns the reply's JSON."""
        encoded = None if body is None else _encoded(body)
        return _decoded(self._fetch(path, encoded, timeout, engine))

    def stream(self, path: str, body: object, timeout: float) -> Iterator[Any]:
        """Yields the JSON of each event of a streamed reply, as it comes."""
        deadline, room = time.monotonic() + timeout, _LONGEST_REPLY
        with self._opened(path, _encoded(body), timeout) as response:
            while (line := response.readline(MIB)).strip() != b"data: [DONE]":
                if not line:
                    raise ConnectionError("the stream ended early")
                if time.monotonic() > deadline:
                    raise TimeoutError("timed out")
                if (room := room - len(line)) < 0:
                    raise _too_long()
                if line.startswith(b"data:"):
                    yield _decoded(line.removeprefix(b"data:").decode(errors="replace"))

    def _fetch(
        self, path: str, body: bytes | None, timeout: float, engine: int | None = None
    ) -> str:
        deadline = time.monotonic() + timeout
        with self._opened(path, body, timeout, engine) as response:
            return _body_of(response, deadline)

    def _key_for(self, trust: ssl.SSLContext | None) -> str | None:
        is_verified = trust.check_hostname if trust else self._address.hostname in _LOOPBACK
        return self._key if is_verified or self._sends_key_unverified else None

    def _connect(self, timeout: float) -> tuple[http.client.HTTPConnection, str | None]:
        """Returns a connection, and the key if that may go over it."""
        host, trust = self._address.netloc, self._trust
        connection = (
            http.client.HTTPSConnection(host, timeout=timeout, context=trust)
            if trust
            else http.client.HTTPConnection(host, timeout=timeout)
        )
        try:
            connection.connect()
        except ssl.SSLCertVerificationError:
            if self._address.hostname not in _LOOPBACK:
                raise
            # A pod's certificate names its service, and vLLM gives its metrics without a key.
            anyone = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            anyone.check_hostname, anyone.verify_mode = False, ssl.CERT_NONE
            self._trust = anyone
            return self._connect(timeout)
        return connection, self._key_for(trust)

    @contextlib.contextmanager
    def _opened(
        self, path: str, body: bytes | None, timeout: float, engine: int | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        headers, is_sent = dict(_HEADERS), False
        if isinstance(body, Form):
            headers["Content-Type"] = f"multipart/form-data; boundary={Form.BOUNDARY}"
        if engine is not None:
            headers["X-data-parallel-rank"] = str(engine)
        try:
            connection, key = self._connect(timeout)
            if key:
                headers["Authorization"] = f"Bearer {key}"
            with contextlib.closing(connection):
                method = "GET" if body is None else "POST"
                connection.request(method, self._address.path + path, body, headers)
                is_sent = True
                with connection.getresponse() as response:
                    _require_success(response)
                    yield response
        except (OSError, http.client.HTTPException) as error:
            # Only a timeout after the request was taken shows that a server is there.
            raise RequestFailed(
                f"no reply ({fit_to_show(str(error))[:_LONGEST_QUOTE]})",
                timed_out=is_sent and isinstance(error, TimeoutError),
            ) from error
