"""Gives a miniature the model's own tokenizer, cut to its vocabulary, or else a small new one."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from pytest_vllm_guard.core import cache
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.miniature import architectures, shrinking
from pytest_vllm_guard.engine.miniature.depth import Config
from pytest_vllm_guard.engine.miniature.tokenizer import corpus, cutting, making

_FILES = (
    *("tokenizer*", "*.model", "vocab.*", "merges.txt", "tekken.json", "*tiktoken*"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.*", "config.json"),
)
_OF_THE_WHOLE = ("added_tokens_decoder", "auto_map", "tokenizer_file", "vocab_file", "merges_file")
_LISTS_OF_TOKENS = ("additional_special_tokens", "extra_special_tokens")
_ANY_CONFIG = {"model_type": "mamba", "architectures": ["MambaForCausalLM"]}
_FACTS = "facts.json"


@dataclass(frozen=True)
class Tokenizer:
    folder: Path
    differs: list[str]
    is_own: bool
    """It was cut from the model's. If not, a parser or a template may miss its tokens."""
    ids: dict[int, int]
    """This has the new id of each added token that was kept, by its old one."""


def build(
    source: str | None,
    revision: str | None,
    original_config: Config,
    trust_code: bool,
    template: str | None = None,
    markers: Sequence[str] = (),
) -> Tokenizer:
    """`template` is the text of a chat template that the deployment gives in place of its own.

    `markers` are words that must be one token each. Only a new tokenizer gains those it lacks.
    """
    is_known = architectures.is_known(original_config)
    special = shrinking.special_tokens(
        original_config, architectures.complete if is_known else dict
    )
    files = files_of(source, revision, _FILES) if source else []
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    ours = [cache.contents_of(Path(__file__).parent), corpus.OURS, transformers.__version__]
    key = cache.fingerprint(stamps, special, trust_code, template, list(markers), ours)

    def write(folder: Path) -> None:
        write_its_files(folder)
        # vLLM waits for a config beside a tokenizer, and tries again. This one changes no class.
        (folder / "config.json").write_text(json.dumps(_ANY_CONFIG))

    def write_its_files(folder: Path) -> None:
        reason = "No tokenizer could be had"
        if source and any(path.name != "config.json" for path in files):
            try:
                with architectures.asking_transformers("cut its tokenizer"):
                    whole = _loaded(source, revision, trust_code)
                    return _write(folder, whole, special, template, markers, None)
            except (NotChecked, OSError) as error:
                reason = str(error).partition("\n")[0].rstrip(".")
                for path in folder.iterdir():
                    cache.remove(path)
        with architectures.asking_transformers("make a tokenizer"):
            made, its_special = making.make(special, template, markers)
            return _write(folder, made, its_special, template, markers, reason)

    folder = cache.build_once(f"models/tokenizer-{key}", write)
    facts = json.loads((folder / _FACTS).read_text())
    return Tokenizer(folder, facts["differs"], facts["is_own"], dict(facts["ids"]))


def files_of(source: str, revision: str | None, patterns: Sequence[str]) -> list[Path]:
    if not Path(source).is_dir():
        from huggingface_hub import snapshot_download

        try:
            source = snapshot_download(source, revision=revision, allow_patterns=list(patterns))
        except Exception:  # the hub's client has many kinds, and each means the same here
            return []
    return sorted({path for name in patterns for path in Path(source).glob(name) if path.is_file()})


def _loaded(source: str, revision: str | None, trust_code: bool) -> Any:
    """Only a tokenizer of the `tokenizers` library can be cut, which most can be read as."""
    try:
        whole = transformers.AutoTokenizer.from_pretrained(
            source, revision=revision, trust_remote_code=trust_code
        )
    except (ImportError, ValueError):
        whole = None
    if hasattr(whole, "backend_tokenizer"):
        return whole
    return transformers.PreTrainedTokenizerFast.from_pretrained(source, revision=revision)


def _write(
    folder: Path,
    whole: Any,
    special: list[tuple[str, int, int]],
    template: str | None,
    markers: Sequence[str],
    why_made: str | None,
) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        whole.save_pretrained(scratch)
        settings = json.loads(Path(scratch, "tokenizer_config.json").read_text())
    settings = {key: value for key, value in settings.items() if key not in _OF_THE_WHOLE}
    named = json.dumps(
        {key: value for key, value in settings.items() if not isinstance(value, list)},
        ensure_ascii=False,
    )
    mentions = f"{named} {whole.chat_template} {template} {' '.join(markers)}"
    texts = corpus.texts(whole, template)
    small, ids = cutting.cut(whole.backend_tokenizer, special, texts, mentions)
    kept = {each["content"] for each in small["added_tokens"]}
    for key in _LISTS_OF_TOKENS:
        if isinstance(tokens := settings.get(key), list):
            settings[key] = [each for each in tokens if isinstance(each, str) and each in kept]
    if "extra_ids" in settings:  # its class would add that many tokens again
        settings["extra_ids"] = sum(token.startswith("<extra_id_") for token in kept)
    differs = [f"Its tokenizer is the model's, cut from {len(whole):,} tokens."]
    if why_made:
        whose = "your" if template else "a plain"
        differs = [f"{why_made}, so it has a small one of our own, with {whose} chat template."]
    if not type(whole).__module__.startswith("transformers."):
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        differs.append(f"Its tokenizer's own class, {type(whole).__name__}, is left out.")
    if isinstance(own := whole.chat_template, dict):
        own = [{"name": name, "template": text} for name, text in own.items()]
    settings |= {"chat_template": own} if own else {}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=1))
    (folder / "tokenizer.json").write_text(json.dumps(small))
    size = len(transformers.AutoTokenizer.from_pretrained(folder))
    if size != shrinking.VOCABULARY:
        raise NotChecked(f"Its tokenizer has {size:,} tokens once it is cut")
    facts = {"differs": differs, "is_own": not why_made, "ids": [] if why_made else [*ids.items()]}
    (folder / _FACTS).write_text(json.dumps(facts))
