"""Makes a miniature say given tokens. `collective_rpc` calls each public function with a worker.

Only the model's logits change. The grammar's mask, the sampler and the drafts' verifier follow.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from pytest_vllm_guard import seams

_PUSH, _FAVOUR = 200.0, 100.0
_BETWEEN_FAVOURITES = 2.0

_prompters: dict[Any, _Prompter] = {}


class Script(NamedTuple):
    tokens: Sequence[int]
    favourites: Sequence[int]
    """These are preferred, in this order, wherever the script's own token is forbidden."""


def give(worker: Any, request: str, script: Script) -> None:
    """It applies to every later request whose id contains `request`."""
    runner = worker.model_runner
    if runner not in _prompters:
        _prompters[runner] = _Prompter(runner)
    _prompters[runner].scripts[request] = script


class _Prompter:
    def __init__(self, runner: Any) -> None:
        self.scripts: dict[str, Script] = {}
        self._runner = runner
        self._cast: dict[str, tuple[Script, int]] = {}
        """Each scripted request has its script and the length of its prompt."""
        self._cues: list[tuple[Script, int] | None] = []
        """Each row of the coming logits may have a script, and a place in it."""
        seams.around("server.batches", self._note_requests, on=runner)
        is_v2 = hasattr(runner, "req_states")
        seams.around("engine.inputs", self._after_v2 if is_v2 else self._after_v1, on=runner)
        seams.around("server.logits", self._push, on=runner.get_model())

    def _note_requests(self, execute: Callable[..., Any], batch: Any, *a: Any, **k: Any) -> Any:
        self._cues = []
        for ended in getattr(batch, "finished_req_ids", ()):
            self._cast.pop(ended, None)
        for new in getattr(batch, "scheduled_new_reqs", ()):
            if keys := [key for key in self.scripts if key in new.req_id]:
                script = self.scripts[max(keys, key=len)]
                self._cast[new.req_id] = script, len(new.prompt_token_ids)
        return execute(batch, *a, **k)

    def _after_v2(self, prepare: Callable[..., Any], batch: Any) -> Any:
        self._find_cues(batch.req_ids, batch.query_start_loc, batch.positions, batch.logits_indices)
        return prepare(batch)

    def _after_v1(self, prepare: Callable[..., Any], *arguments: Any) -> Any:
        prepared, runner = prepare(*arguments), self._runner
        positions = runner.positions if torch.is_tensor(runner.positions) else runner.positions.cpu
        names, starts = runner.input_batch.req_ids, runner.query_start_loc.gpu
        self._find_cues(names, starts, positions, prepared[0])
        return prepared

    def _find_cues(self, names: list[str], starts: Any, positions: Any, rows: Any) -> None:
        if self._cast.keys().isdisjoint(names):
            return
        starts, rows = starts[: len(names)].tolist(), rows.tolist()
        positions = positions[: max(rows, default=0) + 1].tolist()
        for row in rows:
            cast = self._cast.get(names[bisect.bisect_right(starts, row) - 1])
            self._cues.append(cast and (cast[0], positions[row] + 1 - cast[1]))

    def _push(self, compute: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        logits, cues, self._cues = compute(*arguments, **options), self._cues, []
        if logits is None or len(logits) != len(cues):
            return logits
        pushed = torch.zeros(logits.shape, device="cpu")
        for row, cue in zip(pushed, cues, strict=True):
            if cue:
                script, place = cue
                for rank, token in enumerate(script.favourites):
                    row[token] = _FAVOUR - _BETWEEN_FAVOURITES * rank
                if 0 <= place < len(script.tokens):
                    row[script.tokens[place]] = _PUSH
        pushed = pushed.to(logits)  # in a sum, the model's own logits would reorder the favourites
        return torch.where(pushed > 0, pushed, logits)
