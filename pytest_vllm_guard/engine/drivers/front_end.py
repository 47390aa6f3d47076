"""Uses vLLM's public AsyncLLM as a client does."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any

from vllm import PoolingParams, SamplingParams, sampling_params
from vllm.v1.engine.async_llm import AsyncLLM

from pytest_vllm_guard import seams

StreamingInput = seams.find("engine.streaming_input")


def start(config: Any) -> Any:
    is_traced = bool(config.observability_config.otlp_traces_endpoint)  # a span is made of stats
    return AsyncLLM.from_vllm_config(config, disable_log_stats=not is_traced)


def _parameters(options: Mapping[str, Any]) -> Any:
    fields = {"temperature": 0, "ignore_eos": True, **options}
    if pattern := fields.pop("regex", None):
        fields["structured_outputs"] = sampling_params.StructuredOutputsParams(regex=pattern)
    return SamplingParams(output_kind=sampling_params.RequestOutputKind.DELTA, **fields)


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
        self.received: list[tuple[int, float | None]] = []
        """Each entry is a token and its log probability, if vLLM gave one."""
        self.tables: list[dict[int, float]] = []
        self.prompt_tables: list[dict[int, float]] = []
        """These have every log probability that vLLM gave, with a table for each position."""
        self._chunks: asyncio.Queue[Any] = asyncio.Queue()
        source: Any = self._stream() if prompt is None else prompt
        if isinstance(prompt, Sequence):
            source = {"prompt_token_ids": list(prompt)}
        self._task = loop.create_task(self._read(self._ask(llm, source, options, name)))

    def _ask(self, llm: Any, source: Any, options: Mapping[str, Any], name: str) -> Any:
        return llm.generate(source, _parameters(options), name)

    @property
    def has_ended(self) -> bool:
        return self._task.done()

    @property
    def error(self) -> BaseException | None:
        return self._task.exception() if self.has_ended and not self._task.cancelled() else None

    def send(self, prompt: Sequence[int], options: Mapping[str, Any]) -> None:
        chunk = StreamingInput({"prompt_token_ids": list(prompt)}, _parameters(options))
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
            self.prompt_tables += map(_plain, filter(None, output.prompt_logprobs or ()))
            for part in output.outputs:
                tables = part.logprobs or ()
                self.tables += map(_plain, tables)
                for index, token in enumerate(part.token_ids):
                    entry = tables[index].get(token) if len(tables) == len(part.token_ids) else None
                    self.received.append((token, entry.logprob if entry else None))


def _plain(table: Mapping[int, Any]) -> dict[int, float]:
    return {token: entry.logprob for token, entry in table.items()}


class PoolingCall(Call):
    """Makes one call of `encode`. Its result counts as one token."""

    def _ask(self, llm: Any, source: Any, options: Mapping[str, Any], name: str) -> Any:
        return llm.encode(source, PoolingParams(**options), name)

    async def _read(self, outputs: AsyncGenerator[Any]) -> None:
        async for output in outputs:
            if output.outputs.data.numel():
                self.received.append((0, None))


def is_refusal(error: BaseException) -> bool:
    """Whether validation turned a request away, as a server does with status 400."""
    return isinstance(error, ValueError) or "Validation" in type(error).__name__


def is_lack_of_support(error: BaseException) -> bool:
    """Whether validation turned a request away for an option that this release lacks."""
    error = getattr(error, "cause", error)  # a stream wraps it
    return is_refusal(error) and bool(seams.pattern("engine.lacked_option").search(str(error)))
