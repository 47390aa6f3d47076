"""Fits the model's processor to its miniature, or makes one from the defaults of its class."""

from __future__ import annotations

import inspect
import json
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.miniature import architectures, shrinking, tokenizer, towers
from pytest_vllm_guard.engine.miniature.checkpoints import Checkpoint
from pytest_vllm_guard.engine.miniature.depth import Config
from pytest_vllm_guard.engine.miniature.media.base import folder_beside
from pytest_vllm_guard.engine.miniature.tokenizer.cutting import stand_in
from pytest_vllm_guard.engine.miniature.tokenizer.making import CONTENT

_FILES = ("*processor_config.json", "chat_template.json")
_OF_IMAGES, _OF_THE_WHOLE = "preprocessor_config.json", "processor_config.json"
_TOKEN = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")
_OPENS, _CLOSES = re.compile(r"start|begin|^bo[iav]$"), re.compile(r"end|^eo[iav]$")
_SYNONYMS = {
    "merge_size": "spatial_merge_size",
    "image_seq_length": "mm_tokens_per_image",
    "feature_size": "num_mel_bins",
}


def folder_for(
    model: Any,
    config: Config,
    checkpoint: Checkpoint,
    words: tokenizer.Tokenizer,
    placeholders: Mapping[str, str],
) -> tuple[Path, bool]:
    """Returns a folder to serve, and whether its processor is the model's.

    `model` is vLLM's configuration of the full size, and `config` is its config.json.
    """
    own = tokenizer.files_of(model.model, model.revision, _FILES)

    def write(folder: Path) -> None:
        copy_tokenizer(words.folder, folder, config, None if words.is_own else placeholders)
        _write(folder, own, config)
        if not words.is_own:
            _name_the_tokenizers_class(folder)

    inputs = [path.read_bytes() for path in own], config, words.folder, placeholders
    is_own = any(path.name in (_OF_IMAGES, _OF_THE_WHOLE) for path in own)
    return folder_beside(checkpoint, inputs, write), is_own


def without_sizes(options: Config) -> Config:
    """The sizes in --mm-processor-kwargs are those of the whole tower."""
    return {
        key: without_sizes(value) if isinstance(value, dict) else value
        for key, value in towers.following(options, 1).items()
        if not key.endswith(("size", "_pixels"))
    }


def _write(folder: Path, own: Sequence[Path], config: Config) -> None:
    files = {path.name: json.loads(path.read_text()) for path in own}
    for settings in files.values():
        settings.pop("auto_map", None)  # it names the model's own code
    whole = architectures.complete(config) if architectures.is_known(config) else config
    if not files.keys() & {_OF_IMAGES, _OF_THE_WHOLE}:
        files |= _made(folder, whole)
    elif _OF_IMAGES in files:  # a size that the file leaves to its class must be cut too
        defaults = _as_loaded(folder, whole, files[_OF_IMAGES])
        files[_OF_IMAGES] = {k: v for k, v in defaults.items() if type(v) is int} | files[
            _OF_IMAGES
        ]
    for name, settings in files.items():
        small = towers.for_a_processor(settings, towers.divisor_of(towers.vision_of(whole)))
        small = towers.briefer(small) if whole.get("is_encoder_decoder") else small
        (folder / name).write_text(json.dumps(small, indent=1))


def _as_loaded(folder: Path, config: Config, settings: Config) -> Config:
    (folder / _OF_IMAGES).write_text(json.dumps(settings))
    with architectures.asking_transformers("load the miniature's processor"):
        sees = towers.vision_of(config)
        kind = transformers.AutoImageProcessor if sees else transformers.AutoFeatureExtractor
        return dict(json.loads(kind.from_pretrained(folder).to_json_string()))


def _made(folder: Path, config: Config) -> dict[str, Config]:
    """Returns the files that the full size would have."""
    name, tower = PROCESSOR_MAPPING_NAMES.get(config["model_type"]), towers.vision_of(config)
    if not name:
        raise NotChecked("No processor could be had, and transformers has none for this model.")
    known = (config.get("audio_config") or {}) | tower | config

    def given(keys: Any) -> Config:
        values = {key: known.get(key, known.get(_SYNONYMS.get(key, ""))) for key in keys}
        return {key: value for key, value in values.items() if type(value) in (int, float, str)}

    settings = _as_loaded(folder, config, {})
    with architectures.asking_transformers("make a processor"):
        parameters = inspect.signature(getattr(transformers, name).__init__).parameters
    settings |= given(key for key, value in settings.items() if type(value) is int)
    if side := tower.get("image_size"):
        for key in {"size", "crop_size", "max_image_size"} & settings.keys():
            settings[key] = settings[key] and dict.fromkeys(settings[key], side)
    defaults = {key: each.default for key, each in parameters.items() if type(each.default) is int}
    named = {"processor_class": name}
    return {_OF_IMAGES: settings | named, _OF_THE_WHOLE: defaults | given(parameters) | named}


def copy_tokenizer(
    source: Path, folder: Path, config: Config, placeholders: Mapping[str, str] | None
) -> None:
    """With `placeholders`, which vLLM writes into a prompt, a made tokenizer learns to spell them.

    Processors also look their tokens up by the names that the config has for them.
    """
    for path in source.glob("tokenizer*.json"):
        shutil.copy(path, folder)
    if placeholders is None:
        return
    complete = architectures.complete if architectures.is_known(config) else dict
    special = shrinking.special_tokens(config, complete)
    by_number = {new: stand_in(key, new) for key, _, new in reversed(special)}
    roles = {key.partition("_token")[0]: by_number[new] for key, _, new in reversed(special)}
    spellings = {
        roles[role]: token
        for modality, text in placeholders.items()
        for role, token in _roles_in(text, modality, list(roles))
    }
    names = {
        f"{role}_token": spellings.get(token, token)
        for role, token in roles.items()
        if role not in ("bos", "eos", "pad")
    }
    for path in folder.glob("tokenizer*.json"):
        text = path.read_text()
        for old, new in spellings.items():
            text = text.replace(json.dumps(old), json.dumps(new))
        settings = json.loads(text)
        if "config" in path.name:
            template = settings["chat_template"].replace(CONTENT, _parts(placeholders))
            # The model's config may choose a class, which would add tokens of its own for these.
            settings = dict.fromkeys(("bos_token", "unk_token", "pad_token")) | settings
            settings |= {"extra_special_tokens": names, "chat_template": template}
        path.write_text(json.dumps(settings))


def _parts(placeholders: Mapping[str, str]) -> str:
    """A real template puts each placeholder where its part is. vLLM would put all of them first."""
    each = "{{ part.text or " + json.dumps(dict(placeholders)) + ".get(part.type, '') }}"
    loop = "{% for part in message.content %}" + each + "{% endfor %}"
    return (
        "{% if message.content is string or not message.content %}"
        + CONTENT
        + "{% else %}"
        + loop
        + "{% endif %}"
    )


def _name_the_tokenizers_class(folder: Path) -> None:
    """An older processor takes only the classes that it lists."""
    files = [json.loads(path.read_text()) for path in folder.glob(_FILES[0])]
    name = next(filter(None, (each.get("processor_class") for each in files)), "")
    with architectures.asking_transformers("load the miniature's processor"):
        listed = getattr(getattr(transformers, str(name), None), "tokenizer_class", None)
    if isinstance(listed, tuple):
        settings = json.loads((path := folder / "tokenizer_config.json").read_text())
        path.write_text(json.dumps(settings | {"tokenizer_class": listed[-1]}))


def _roles_in(placeholder: str, modality: str, roles: list[str]) -> list[tuple[str, str]]:
    """A placeholder is the token that stands for the medium, what opens that, or all three."""
    tokens = _TOKEN.findall(placeholder)
    letter = modality[0]

    def role_of(edge: re.Pattern[str]) -> str:
        found = [role for role in roles if edge.search(role) and "decoder" not in role]
        own = (role for role in found if modality in role or role[2:] == letter)
        return next(own, next((role for role in found if "vision" in role), ""))

    if len(tokens) == 3:
        named = [role_of(_OPENS), modality, role_of(_CLOSES)]
    else:
        named = [role_of(_OPENS) if _OPENS.search(placeholder) else modality]
    return [(role, token) for role, token in zip(named, tokens, strict=False) if role in roles]


class Processor:
    """transformers' own, which gives the reference its inputs."""

    def __init__(self, folder: Path, placeholders: Mapping[str, str], options: Config) -> None:
        """`options` are those of --mm-processor-kwargs."""
        self._placeholders, self._options = placeholders, options
        with architectures.asking_transformers("load the miniature's processor"):
            self._own = transformers.AutoProcessor.from_pretrained(folder)

    @property
    def extractor(self) -> Any:
        return self._own.feature_extractor

    @property
    def template(self) -> str | None:
        return getattr(self._own, "chat_template", None)

    def placeholder(self, modality: str) -> list[int]:
        return list(
            self._own.tokenizer.encode(self._placeholders[modality], add_special_tokens=False)
        )

    def read(self, modality: str, items: list[Any]) -> tuple[list[int], dict[str, Any]]:
        """Returns the tokens that stand for the items, and the model's other inputs."""
        with architectures.asking_transformers("process the miniature's media"):
            arguments: dict[str, Any] = {"images": [items]}
            if modality == "audio":
                arguments = {"audio": items, "sampling_rate": self.extractor.sampling_rate}
            if text := self._placeholders.get(modality, "") * len(items):
                arguments["text"] = [text]
            inputs = dict(self._own(**arguments, **self._options, return_tensors="pt"))
        inputs.pop("attention_mask", None)
        inputs |= {
            k: v.float() for k, v in inputs.items() if torch.is_tensor(v) and v.is_floating_point()
        }
        return inputs.pop("input_ids")[0].tolist() if text else [], inputs


def for_a_text(inputs: Mapping[str, Any], read: list[int], tokens: list[int]) -> dict[str, Any]:
    """Some inputs say of each token whether it stands for a medium. `read` were their tokens."""
    fitted = dict(inputs)
    for name in filter(lambda name: name.endswith("token_type_ids"), inputs):
        types = dict(zip(read, inputs[name][0].tolist(), strict=True))
        fitted[name] = torch.tensor([[types.get(token, 0) for token in tokens]], device="cpu")
    return fitted
