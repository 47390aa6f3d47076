"""Uses vLLM's public AsyncLLM as a client does."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm import PoolingParams
from vllm.v1.engine.async_llm import AsyncLLM

from pytest_vllm_guard import seams
from pytest_vllm_guard.engine.drivers import asking

StreamingInput = seams.find("engine.streaming_input")


def start(config: Any) -> Any:
    is_traced = bool(config.observability_config.otlp_traces_endpoint)  # a span is made of stats
    return AsyncLLM.from_vllm_config(config, disable_log_stats=not is_traced)


@dataclass
class Reply:
    """Holds what has come of one answer. A call has `n` of them."""

    received: list[tuple[int, float | None]] = field(default_factory=list)
    """Each entry is a token and its log probability, if vLLM gave one."""
    tables: list[dict[int, float]] = field(default_factory=list)
    text: str = ""
    reason: str | None = None

    def take(self, part: Any, is_whole: bool) -> None:
        """A part that `is_whole` repeats what came before."""
        known = len(self.received) if is_whole else 0
        tables = list(map(_plain, part.logprobs or ()))
        has_tables = len(tables) == len(part.token_ids)
        self.tables += tables[known:]
        for index, token in list(enumerate(part.token_ids))[known:]:
            self.received.append((token, tables[index].get(token) if has_tables else None))
        self.text = part.text if is_whole else self.text + part.text
        self.reason = part.finish_reason


class Call:
    """Makes one call of `generate`, and reads its outputs in a task on the event loop."""

    def __init__(
        self,
        llm: Any,
        loop: asyncio.AbstractEventLoop,
        name: str,
        prompt: Sequence[int] | dict[str, Any] | None,
        options: Mapping[str, Any],
    ) -> None:
        """If `prompt` is None, the call is a stream, and `send` gives it its chunks."""
        self.name, self._llm = name, llm
        self.replies = [Reply() for _ in range(options.get("n", 1))]
        self.prompt_tables: list[dict[int, float]] = []
        self._repeats_itself = options.get("output_kind", "DELTA") != "DELTA"
        self._chunks: asyncio.Queue[Any] = asyncio.Queue()
        source: Any = self._stream() if prompt is None else prompt
        if isinstance(prompt, Sequence):
            source = asking.prompt_of(llm, prompt, options)
        self._task = loop.create_task(self._read(self._ask(llm, source, options, name)))

    def _ask(self, llm: Any, source: Any, options: Mapping[str, Any], name: str) -> Any:
        return asking.generate(llm, source, options, name)

    @property
    def has_ended(self) -> bool:
        return self._task.done()

    @property
    def error(self) -> BaseException | None:
        return self._task.exception() if self.has_ended and not self._task.cancelled() else None

    def send(self, prompt: Sequence[int], options: Mapping[str, Any]) -> None:
        chunk = StreamingInput(
            asking.prompt_of(self._llm, prompt, options), asking.parameters(options)
        )
        self._chunks.put_nowait(chunk)

    def close(self) -> None:
        self._chunks.put_nowait(None)

    def abort(self) -> None:
        """Cancels the call, as happens when a client hangs up."""
        self._task.cancel()

    async def _stream(self) -> AsyncGenerator[Any]:
        while chunk := await self._chunks.get():
            yield chunk

    async def _read(self, outputs: AsyncGenerator[Any]) -> None:
        async for output in outputs:
            tables = list(map(_plain, filter(None, output.prompt_logprobs or ())))
            repeats = self._repeats_itself or len(self.replies) > 1  # each answer brings them
            self.prompt_tables = tables if tables and repeats else self.prompt_tables + tables
            for part in output.outputs:
                self.replies[part.index].take(part, self._repeats_itself)


def _plain(table: Mapping[int, Any]) -> dict[int, float]:
    return {token: entry.logprob for token, entry in table.items()}


class PoolingCall(Call):
    """Makes one call of `encode`. Its result counts as one token."""

    def _ask(self, llm: Any, source: Any, options: Mapping[str, Any], name: str) -> Any:
        return llm.encode(source, PoolingParams(**options), name)

    async def _read(self, outputs: AsyncGenerator[Any]) -> None:
        async for output in outputs:
            if output.outputs.data.numel():
                self.replies[0].received.append((0, None))


def is_refusal(error: BaseException) -> bool:
    """Whether validation turned a request away, as a server does with status 400."""
    return isinstance(error, ValueError) or "Validation" in type(error).__name__


def is_lack_of_support(error: BaseException) -> bool:
    """Whether validation turned a request away for an option that this release lacks."""
    error = getattr(error, "cause", error)  # a stream wraps it
    return is_refusal(error) and bool(seams.pattern("engine.lacked_option").search(str(error)))
