"""Talks to a `vllm serve` over HTTP."""

from __future__ import annotations

import contextlib
import http.client
import json
import urllib.error
import urllib.request
from collections import defaultdict
from typing import Any

from prometheus_client import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from pytest_vllm_guard.live.metrics import Metrics

PROBE_SECONDS = 5.0
_LONGEST_REPLY = 64 << 20
_SAMPLES = {
    "prompt_tokens_total": "tokens",
    "generation_tokens_total": "tokens",
    "num_requests_running": "running",
    "num_requests_waiting": "waiting",
    "spec_decode_num_draft_tokens_total": "drafts",
    "prefix_cache_hits_total": "cache_hits",
    "kv_cache_usage_perc": "kv_usage",
    "num_preemptions_total": "preemptions",
}


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any) -> None:
        return None


# Only the address that we were given is contacted, and sees the key.
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}), _NoRedirects)


class RequestFailed(Exception):
    """The server answered with an error, or not at all."""

    def __init__(self, message: str, status: int | None = None, timed_out: bool = False) -> None:
        super().__init__(message)
        self.status, self.timed_out = status, timed_out


def _metrics_of(samples: list[Sample]) -> Metrics:
    sums = dict.fromkeys(_SAMPLES.values(), 0.0)
    for sample in samples:
        sums[_SAMPLES[sample.name.removeprefix("vllm:")]] += sample.value
    return Metrics(**sums)


class ServerClient:
    def __init__(
        self, url: str, api_key: str | None = None, probe_seconds: float = PROBE_SECONDS
    ) -> None:
        self.url = url
        self._probe_seconds = probe_seconds
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def health(self) -> int | None:
        """Returns the HTTP status of /health. A 200 means only that no error has been recorded."""
        try:
            self._fetch("/health", None, self._probe_seconds)
        except RequestFailed as error:
            return error.status
        return 200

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
        ours = (line for line in lines if line.removeprefix("# TYPE ").startswith(prefixes))
        try:
            return list(text_string_to_metric_families("\n".join(ours)))
        except (IndexError, ValueError) as error:
            raise RequestFailed(f"metrics that cannot be read ({error})") from error

    def complete(self, prompt: list[int], max_tokens: int, timeout: float = 600) -> list[int]:
        """Returns the token ids of a greedy completion."""
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True}
        reply = self._fetch("/v1/completions", json.dumps(body).encode(), timeout)
        try:
            return list(json.loads(reply)["choices"][0]["token_ids"])
        except (LookupError, TypeError, ValueError):
            raise RequestFailed(f"a reply with no tokens: {reply[:200]!r}") from None

    def _fetch(self, path: str, body: bytes | None, timeout: float) -> str:
        request = urllib.request.Request(self.url + path, body, self._headers)
        try:
            with _OPENER.open(request, timeout=timeout) as response:
                return str(response.read(_LONGEST_REPLY).decode(errors="replace"))
        except urllib.error.HTTPError as error:
            text = b""
            with error, contextlib.suppress(OSError, http.client.HTTPException):
                text = error.read(200)
            raise RequestFailed(f"HTTP {error.code}: {text!r}", error.code) from error
        except (OSError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            # Only a timeout after the connection was accepted shows that a server is there.
            raise RequestFailed(
                f"no reply ({reason})", timed_out=isinstance(error, TimeoutError)
            ) from error
