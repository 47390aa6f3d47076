"""Has an encoder-decoder transcribe sounds."""

from __future__ import annotations

import itertools
import random
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import transformers

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes.engines import Action
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.engine.miniature import architectures, choices
from pytest_vllm_guard.engine.miniature.checkpoints import Checkpoint
from pytest_vllm_guard.engine.miniature.comparison import Answer
from pytest_vllm_guard.engine.miniature.media import processors, sound_files
from pytest_vllm_guard.engine.miniature.media.base import Judged, Media, text_of_size
from pytest_vllm_guard.engine.miniature.media.player import MediaPlayer
from pytest_vllm_guard.engine.miniature.tokenizer import Tokenizer
from pytest_vllm_guard.engine.server.core_observer import Observer
from pytest_vllm_guard.engine.workloads.workload import Part
from pytest_vllm_guard.live.client import Form
from pytest_vllm_guard.live.kinds import samples

_LOGPROBS = 4
_CROWD = 9


@dataclass
class _Heard:
    """An engine core had this request."""

    arrival: float
    prompt: list[int]
    is_free: bool
    """It may choose any token."""
    is_greedy: bool
    wants_logprobs: bool
    tokens: list[int] = field(default_factory=list)
    tables: list[dict[int, float]] = field(default_factory=list)


_heard: dict[str, _Heard] = {}


def _listen(observer: Observer) -> None:
    """A transcription has no log-probabilities, so the core asks for them, and keeps them."""
    seams.around("media.arrivals", _note_arrival, on=observer.core.scheduler)
    seams.around("media.outputs", _note_outputs, on=observer.core.scheduler)


def _note_arrival(add: Callable[[Any], None], request: Any) -> None:
    asked, prompt = request.sampling_params, list(request.prompt_token_ids)
    how = not asked.allowed_token_ids, not asked.temperature, asked.logprobs is not None
    _heard[request.request_id] = _Heard(time.monotonic(), prompt, *how)
    asked.logprobs = _LOGPROBS if asked.logprobs is None else asked.logprobs
    add(request)


def _note_outputs(update: Callable[..., Any], batch: Any, result: Any) -> Any:
    rows = result.logprobs
    if not any(_heard[each].wants_logprobs for each in result.req_ids):
        result.logprobs = None  # the front end expects none
    for index, sampled in enumerate(result.sampled_token_ids if rows else ()):
        own = rows.slice_request(index, len(sampled))
        pairs = zip(own.logprob_token_ids.tolist(), own.logprobs.tolist(), strict=True)
        _heard[result.req_ids[index]].tables += [dict(zip(*e, strict=True)) for e in pairs]
    outputs = update(batch, result)
    for each in (each for of_a_client in outputs.values() for each in of_a_client.outputs):
        _heard[each.request_id].tokens += each.new_token_ids
    return outputs


def _take_heard(_: Observer) -> list[_Heard]:
    taken = list(_heard.values())
    _heard.clear()
    return taken


class Speech(Media):
    generates_from_text = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._class = seams.get("media.model_class")(self._model)
        if not getattr(self._class, "supports_transcription", False):
            raise NotChecked("of encoder-decoders, only one that transcribes has a miniature")
        if not (architectures.is_known(self.config) and "num_mel_bins" in self.config):
            raise NotChecked("we cannot make a miniature of this encoder-decoder")
        self._is_listening = False

    def fit(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> list[str]:
        folder, is_own = processors.folder_for(self._model, self.config, checkpoint, tokenizer, {})
        if not (is_own and tokenizer.is_own):
            raise NotChecked("put the model's processor and tokenizer beside its config.json")
        self._serve_from(folder)
        self._processor = processors.Processor(folder, {}, {})
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        sound_files.stand_in_if_need_be(self._journal)
        return [
            f"Its encoder hears {self._processor.extractor.chunk_length} seconds at a time.",
            "It gets no request for timestamps, and no sound that must be resampled.",
        ]

    def serve(self, player: MediaPlayer, draws: random.Random) -> Judged:
        if not self._is_listening:
            player.server.ask(_listen)
        self._is_listening, self._draws, self._model_name = True, draws, player.server.model
        self._sounds: dict[str, bytes | None] = {}
        self._names = map("sound{}".format, itertools.count())
        answers: list[Answer] = []
        for name, wave in self._waves(player.server.limits.length):
            player.play_parts([Part(name, [wave])])
            of_the_cores = itertools.chain(*player.server.ask(_take_heard))
            heard = sorted(of_the_cores, key=lambda each: each.arrival)
            # Only a request that is alone has several in the engine.
            shares = [heard] if len(player.played) == 1 else [[each] for each in heard]
            for (_, call), own in zip(player.played, shares, strict=True):
                self._check_text(call, own)
                answers += self._answers(name, call.name, own)
        yield "audio", answers

    def _waves(self, length: int) -> Iterator[tuple[str, list[Action]]]:
        draws, first = self._draws, self._sound(0.95)
        for is_streamed in (False, True):
            yield "a sound that repeats", [self._upload(first, 24, stream=is_streamed)]
        # vLLM may try a greedy one again and again, each time at a higher temperature.
        yield "a greedy transcription", [self._upload(self._sound(0.8), 4, temperature="0")]
        crowd = []
        for number in range(_CROWD):
            sound = first if number % 4 == 3 else self._sound(draws.uniform(0.5, 1))
            prompt = text_of_size(self._tokenizer, draws.randint(1, length // 5), draws)
            most, prompt = draws.randint(6, 16), prompt if number % 3 == 1 else ""
            greedy: dict[str, Any] = {"stream": True, "temperature": "0"} if number % 2 else {}
            crowd += [self._upload(sound, most, prompt=prompt, **greedy)]
            crowd += [Action("step")] * draws.randrange(2)
        yield "sounds that share steps", crowd
        yield "a translation", [self._upload(self._sound(0.8), 6, "translations")]
        languages = {f"<|{code}|>" for code in self._class.supported_languages}
        can_detect = getattr(self._class, "supports_explicit_language_detection", False)
        if can_detect and languages <= self._tokenizer.get_vocab().keys():
            yield "a sound in an unknown language", [self._upload(self._sound(0.8), 6, language="")]
        for is_streamed in (False, True):
            long = self._upload(self._sound(2.2), 6, stream=is_streamed)
            self._sounds[long.arguments[0]] = None  # vLLM chooses where to cut it
            yield "a sound that is cut into pieces", [long]

    def _sound(self, windows: float) -> bytes:
        extractor = self._processor.extractor
        seconds = windows * extractor.chunk_length
        return samples.sound(self._draws.randrange(1 << 31), seconds, extractor.sampling_rate)

    def _upload(self, sound: bytes, most: int, to: str = "transcriptions", **fields: Any) -> Action:
        self._sounds[name := next(self._names)] = sound
        plain = {"model": self._model_name, "language": "en", "temperature": "1", "seed": 1}
        given = {key: value for key, value in (plain | fields).items() if value}
        form = Form.of(given | {"max_completion_tokens": most}, "sound.wav", sound)
        return Action("post", (name, f"/v1/audio/{to}", form, 1, "stream" in given))

    def _check_text(self, call: Any, heard: list[_Heard]) -> None:
        """vLLM trims a piece's text, and holds back a character that is cut short."""
        given = "".join(map(samples.text_in, call.replies))
        decode = self._tokenizer.backend_tokenizer.decode
        texts = [decode(each.tokens) for each in heard if each.is_free]
        said = "".join(texts[-1:] if self._sounds[call.name] else texts)
        if re.sub(r"[^!-~]", "", given) != re.sub(r"[^!-~]", "", said):
            message = f"request {call.name} got the text {given!r}, and its tokens spell {said!r}"
            raise CheckFailed("answers", message, "other_text")

    def _answers(self, part: str, name: str, heard: list[_Heard]) -> Iterator[Answer]:
        for each in heard:
            del each.tables[len(each.tokens) :]  # a scheduler may run ahead of the end
            options = {"temperature": not (each.is_free and each.is_greedy)}
            choices.check_choices(name, each.tokens, each.tables, options)
            if sound := self._sounds[name]:
                _, inputs = self._processor.read("audio", [sound_files.samples_of(sound)])
                yield Answer(part, name, each.prompt + each.tokens, each.tables, inputs)
