"""Reads the first bytes of a repository's files, through huggingface_hub's own client."""

from __future__ import annotations

import fnmatch
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.secrets import hide_in_log
from pytest_vllm_guard.engine.weights.headers import LARGEST_HEADER, LostHeaders, NoHeaders

_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)  # older clients leave out the first two
_TRIES_OF_A_BODY = 3
_CHUNK = 1 << 16


class Hub:
    is_original = True

    def __init__(
        self, repository: str, revision: str | None, token: str | bool | None, ignore: Sequence[str]
    ) -> None:
        self._repository, self._revision, self._token = repository, revision or "main", token
        self._ignore = ignore
        self._sizes: dict[str, int | None] = {}
        self.place = f"the hub's {repository}"

    def list(self) -> dict[str, int]:
        from huggingface_hub import constants

        if constants.HF_HUB_OFFLINE:
            raise NoHeaders(f"HF_HUB_OFFLINE is set, and {self._repository} is not a folder")
        logging.getLogger("huggingface_hub.utils._http").addFilter(hide_in_log)
        # HfApi.model_info asks the same, but only once.
        path = f"api/models/{self._repository}/revision/{quote(self._revision, safe='')}"
        with self._asking():
            info = json.loads(self._get(f"{constants.ENDPOINT}/{path}?blobs=true", LARGEST_HEADER))
            self._revision = info.get("sha") or self._revision  # A branch may move while we read.
            self._sizes = {file["rfilename"]: file.get("size") for file in info["siblings"]}
        return {
            name: size or 0
            for name, size in self._sizes.items()
            if not any(fnmatch.fnmatch(name, pattern) for pattern in self._ignore)
        }

    def read(self, name: str, count: int) -> bytes:
        from huggingface_hub import hf_hub_url

        if self._sizes[name] == 0:  # No range of it can be served.
            return b""
        with self._asking():
            url = hf_hub_url(self._repository, name, revision=self._revision)
            return self._get(
                url, count, {"Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
            )

    def _get(self, url: str, count: int, headers: dict[str, str] | None = None) -> bytes:
        """The client repeats a request until its answer begins. We repeat one that breaks off."""
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        headers = build_hf_headers(token=self._token) | (headers or {})
        for tries_left in reversed(range(_TRIES_OF_A_BODY)):
            with _streaming(url, headers) as answer:
                hf_raise_for_status(answer)
                try:
                    return _first_bytes(answer, count)
                except Exception:
                    if not tries_left:
                        raise
        raise AssertionError

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each release of the client has errors of its own.
            # Their text may hold a signed address.
            status = getattr(getattr(error, "response", None), "status_code", None)
            why = f"HTTP {status}" if status else type(error).__name__
            remedy = "; set HF_TOKEN if it is private or gated" if status in (401, 403) else ""
            raise LostHeaders(f"{self.place} could not be read ({why}{remedy})") from None


def _streaming(url: str, headers: dict[str, str]) -> Any:
    """The answer is streamed, because a mirror may ignore the range and send a whole shard."""
    from huggingface_hub import constants, utils

    options = {
        "headers": headers,
        "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT,
        "retry_on_status_codes": _PASSING_STATUSES,
    }
    if stream := seams.find("weights.hub_stream"):
        return stream("GET", url, **options)
    return utils.http_backoff("GET", url, stream=True, **options)


def _first_bytes(answer: Any, count: int) -> bytes:
    chunks = getattr(answer, "iter_bytes", None) or answer.iter_content
    found = bytearray()
    for chunk in chunks(min(count, _CHUNK)):
        found += chunk
        if len(found) >= count:
            break
    return bytes(found[:count])
