"""Sends a decoder images or sounds within a chat, where its encoder's outputs join the prompt."""

from __future__ import annotations

import copy
import random
from pathlib import Path
from typing import Any

import torch
import transformers

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.findings import message_of
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.engine.miniature import architectures, choices, shrinking, towers
from pytest_vllm_guard.engine.miniature.checkpoints import Checkpoint
from pytest_vllm_guard.engine.miniature.comparison import Answer
from pytest_vllm_guard.engine.miniature.media import processors, sound_files
from pytest_vllm_guard.engine.miniature.media.base import Judged, Media, text_of_size
from pytest_vllm_guard.engine.miniature.media.chats import FRAME, SHAPES, Chats, Intake, Item
from pytest_vllm_guard.engine.miniature.media.player import MediaPlayer
from pytest_vllm_guard.engine.miniature.tokenizer import Tokenizer

_CHECKS = {"image": "images", "audio": "audio"}
_ONE = {"image": "an image", "audio": "a sound"}
_MOST_IN_A_PROMPT = 2
_NO_CACHE = (
    "The processor's cache was turned off. With this transformers, your server may need "
    "--mm-processor-cache-gb 0 too, since with the cache on,"
)
_LINE_BREAKS = ["\n" * count for count in range(1, 5)]  # some processors look these tokens up


class Attachments(Media):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.markers = _LINE_BREAKS
        self._counts: dict[str, int] = {}
        """A prompt may have so many items of each modality that runs."""
        self._sizes: dict[str, list[int]] = {}
        """These count the tokens of an item of each shape."""

    def fit(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> list[str]:
        limit_of = self._model.multimodal_config.get_limit_per_prompt
        present = {"image": towers.vision_of(self.config), "audio": self.config.get("audio_config")}
        wanted = {name: limit_of(name) for name in _CHECKS if present[name] and limit_of(name)}
        if not wanted:
            return super().fit(checkpoint, tokenizer)
        as_it_was = copy.deepcopy(vars(self._options))
        try:
            return self._fit_to(wanted, checkpoint, tokenizer)
        except NotChecked as error:
            vars(self._options).update(as_it_was)
            self._counts = {}
            return [*super().fit(checkpoint, tokenizer), str(error).rstrip(".") + "."]

    def _fit_to(
        self, wanted: dict[str, int], checkpoint: Checkpoint, tokenizer: Tokenizer
    ) -> list[str]:
        options, placeholders = self._options, self._placeholders()
        folder, is_own = processors.folder_for(
            self._model, self.config, checkpoint, tokenizer, placeholders
        )
        self._serve_from(folder)
        options.tokenizer, self._is_own = str(folder), is_own and tokenizer.is_own
        given = processors.without_sizes(options.mm_processor_kwargs or {})
        options.mm_processor_kwargs = given or None
        self._counts = {name: min(count, _MOST_IN_A_PROMPT) for name, count in wanted.items()}
        options.limit_mm_per_prompt = dict.fromkeys((*_CHECKS, "video"), 0) | self._counts
        self._processor = processors.Processor(folder, placeholders, given)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        if (size := len(self._tokenizer)) != shrinking.VOCABULARY:
            raise NotChecked(f"Beside its processor, its tokenizer would have {size:,} tokens")
        templates = options.chat_template, self._processor.template, self._tokenizer.chat_template
        if not any(templates):
            raise NotChecked("It has no chat template, and only a chat can have media")
        text_of_size(self._tokenizer, 1, random.Random(0))
        self._has_a_reference = architectures.is_known(self.config)
        for modality in self._counts:
            self._measure(modality, checkpoint.plain)
        others = self._try_in_vllm()
        if "audio" in self._counts:
            sound_files.stand_in_if_need_be(self._journal)
        self.can_be_left_out = True
        whose = "the model's" if is_own else "made from the defaults of its class"
        sizes = (
            f"{_ONE[name]} takes up to {max(self._sizes[name])} tokens" for name in self._counts
        )
        return [
            f"Its encoder is cut too. Its processor is {whose}, and {' and '.join(sizes)}.",
            *([f"It gets no {' and no '.join(others)}."] if others else []),
        ]

    def _placeholders(self) -> dict[str, str]:
        """vLLM writes these into a chat's text, and the processor then expands them."""
        found, model_class = {}, seams.get("media.model_class")(self._model)
        for modality in (*_CHECKS, "video"):
            try:
                found[modality] = model_class.get_placeholder_str(modality, 1) or ""
            except (ValueError, NotImplementedError):  # it takes none
                continue
        return found

    def _measure(self, modality: str, plain: Path) -> None:
        """What transformers cannot do with our sizes, vLLM is not asked to do."""
        items = [Item(modality, 0, shape) for shape in range(len(SHAPES[modality]))]
        read = [self._processor.read(modality, [item.decoded()]) for item in items]
        self._sizes[modality] = [len(tokens) for tokens, _ in read]
        if self._has_a_reference:
            tokens, inputs = read[0]
            ids = torch.tensor([tokens], device="cpu")
            architectures.logits_of(architectures.load(plain), ids, **inputs)

    def _try_in_vllm(self) -> list[str]:
        """Makes room for the largest item, and returns the modalities that do not run."""
        options = self._options
        config = self._lacks.configure()
        supported, largest = _largest_in_vllm(config.model_config, list(self._counts))
        if not self._is_own and config.model_config.multimodal_config.mm_processor_cache_gb:
            try:
                _largest_in_vllm(config.model_config, list(self._counts), is_cached=True)
            except NotChecked as error:
                options.mm_processor_cache_gb = 0
                self._journal.leave_out(f"{_NO_CACHE} {error}", "no_processor_cache")
        for name, count in self._counts.items():
            self._counts[name] = min(count, supported[name] or count)
            largest = max(largest, *self._sizes[name])
        length = max(options.max_model_len, _MOST_IN_A_PROMPT * largest + FRAME)
        options.max_model_len = min(length, shrinking.CONTEXT, self._model.max_model_len)
        if largest + FRAME > options.max_model_len:
            raise NotChecked(f"One of its items would still take {largest:,} tokens")
        if _MOST_IN_A_PROMPT * largest + FRAME > options.max_model_len:
            self._counts = dict.fromkeys(self._counts, 1)
        if not config.scheduler_config.enable_chunked_prefill:
            largest = options.max_model_len
        elif not config.scheduler_config.disable_chunked_mm_input:
            largest = 0
        options.max_num_batched_tokens = max(options.max_num_batched_tokens, largest)
        return sorted(supported.keys() - self._counts.keys())

    def serve(self, player: MediaPlayer, draws: random.Random) -> Judged:
        def text(size: int) -> str:
            return text_of_size(self._tokenizer, size, draws)

        def place_in(name: str, item: Item) -> tuple[int, int]:
            prompt = next(call.prompt for _, call in player.played if call.name == name)
            token = _placeholder_in(self._processor.read(item.modality, [item.decoded()])[0])
            return prompt.index(token) if token in prompt else 0, len(prompt)

        for modality, most in self._counts.items():
            intake = Intake(modality, most, self._sizes[modality])
            chats = Chats(intake, player.server.limits, draws, text, place_in)
            try:
                player.play_parts(chats.parts())
            except CheckFailed as failure:
                if self._is_own or player.played or failure.check != "requests":
                    raise
                self._journal.leave_out(
                    f"It got only text, since vLLM did not take our own processor: {failure}"
                )
                continue
            answers = [self._answer(*each, chats.items[each[1].name]) for each in player.played]
            yield _CHECKS[modality], answers

    def _answer(self, part: str, call: Any, items: tuple[Item, ...]) -> Answer:
        choices.check_choices(call.name, call.tokens, call.tables, call.options)
        # The reference would take a placeholder in the answer for a further item.
        special = (n for n, each in enumerate(call.tokens) if each < shrinking.FIRST_ORDINARY_TOKEN)
        count = next(special, len(call.tokens)) + 1
        modality, tokens = items[0].modality, call.prompt + call.tokens[:count]
        decoded = [item.decoded() for item in items]
        read, inputs = self._processor.read(modality, decoded)
        if not self._has_a_reference:
            short = self._unexpanded(tokens, items)
            inputs = {"prompt_token_ids": short, "multi_modal_data": {modality: decoded}}
        else:
            self._check_placeholders(call, read)
            inputs = processors.for_a_text(inputs, read, tokens[:-1])
        return Answer(part, call.name, tokens, call.tables[:count], inputs)

    def _check_placeholders(self, call: Any, read: list[int]) -> None:
        token = _placeholder_in(read)
        if (given := call.prompt.count(token)) != read.count(token):
            message = (
                f"the prompt of request {call.name} has {given} placeholders, and transformers' "
                f"processor makes {read.count(token)}"
            )
            raise CheckFailed("answers", message, "placeholders")

    def _unexpanded(self, tokens: list[int], items: tuple[Item, ...]) -> list[int]:
        """An engine expands the placeholders by itself."""
        text = "".join(map(chr, tokens[:-1]))
        for item in items:
            expanded, _ = self._processor.read(item.modality, [item.decoded()])
            short = self._processor.placeholder(item.modality)
            text = text.replace("".join(map(chr, expanded)), "".join(map(chr, short)), 1)
        return list(map(ord, text))


def _largest_in_vllm(
    model: Any, modalities: list[str], is_cached: bool = False
) -> tuple[dict[str, int | None], int]:
    """Does as the profile run will. Returns the model's own limits, and the most tokens."""
    registry, dummy_of = seams.get("media.registry"), seams.get("media.dummy_inputs")
    cache = seams.get("media.processor_cache")(model) if is_cached else None
    try:
        processor = registry.create_processor(model)
        owner = [processor] if hasattr(processor, dummy_of.__name__) else [registry, model]
        places = [
            dummy_of(*owner, {name: 1}, cache=cache)["mm_placeholders"][name] for name in modalities
        ]
    except Exception as error:  # the full size has tried the model's own processor
        raise NotChecked(f"vLLM's processor failed with {message_of(error):.200}") from error
    return dict(processor.info.supported_mm_limits), max(each[0].length for each in places)


def _placeholder_in(tokens: list[int]) -> int:
    return max(tokens, key=tokens.count)
