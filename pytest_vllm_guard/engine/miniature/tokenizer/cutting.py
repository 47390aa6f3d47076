"""Cuts a tokenizer.json down to the miniature's vocabulary. All but its tokens stays as it is."""

from __future__ import annotations

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from tokenizers.pre_tokenizers import ByteLevel

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.miniature.shrinking import FIRST_ORDINARY_TOKEN, VOCABULARY

Json = dict[str, Any]

_MOST_ADDED = 320
_LARGEST_FAMILY, _KEPT_OF_A_LARGER = 64, 2
"""Tokens that differ only in their numbers are a family, and a large one is a reserve."""
_LETTER = re.compile(r"<0x[0-9A-F]{2}>|(##)?[\t\n -~▁](</w>)?")
_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)


def cut(
    backend: Any, special: list[tuple[str, int, int]], texts: list[str], mentions: str
) -> tuple[Json, dict[int, int]]:
    """Returns the small one's JSON, and the new ids of its added tokens by their old ones.

    `special` is from `shrinking.special_tokens`. An added token that is in `mentions` is kept.
    """
    whole: Json = json.loads(backend.to_str())
    model, old_ids = whole["model"], backend.get_vocab(with_added_tokens=True)
    added = {each["content"]: each for each in whole["added_tokens"]}
    places: dict[int, str] = {}
    for key, old, new in special:
        token = backend.id_to_token(old) or stand_in(key, new)
        if places.setdefault(new, token) == token and token not in old_ids:
            added[token] = {"content": token, "special": True, **_FLAGS}
    merges = _Merges(model)
    kept = dict.fromkeys(part for token in places.values() for part in merges.steps_to(token))
    kept |= dict.fromkeys([*_worth_keeping(added, mentions), *_unknown_of(model)])
    for token in kept:  # some classes take the ids of their first tokens for granted
        if token not in places.values() and old_ids.get(token, VOCABULARY) < FIRST_ORDINARY_TOKEN:
            places.setdefault(old_ids[token], token)
    by_age = sorted(old_ids.keys() - added.keys(), key=old_ids.__getitem__)
    is_bytes = '"ByteLevel"' in json.dumps([whole["pre_tokenizer"], whole["decoder"]])
    alphabet = set(ByteLevel.alphabet() if is_bytes else ())
    kept |= dict.fromkeys(
        token
        for token in by_age
        if token.removesuffix("</w>") in alphabet or _LETTER.fullmatch(token)
    )
    used = Counter(
        backend.id_to_token(each)
        for text in texts
        for each in backend.encode(text, add_special_tokens=False).ids
    )
    dearest = sorted(used, key=lambda token: -used[token] * len(token))
    for token in itertools.chain(dearest, (each for each in by_age if "unused" not in each)):
        if len(kept) >= VOCABULARY:
            break
        more = [each for each in merges.steps_to(token) if each not in kept]
        if len(kept) + len(more) <= VOCABULARY:
            kept |= dict.fromkeys(more)
    if len(kept) != VOCABULARY:
        raise NotChecked(f"Its tokenizer cannot be cut to {VOCABULARY:,} tokens")
    others = (token for token in kept if token not in places.values())
    ids = {places.get(number) or next(others): number for number in range(VOCABULARY)}
    small = whole | {
        "model": _model_with(model, ids, merges),
        "added_tokens": [added[token] | {"id": ids[token]} for token in ids if token in added],
        "post_processor": _renumbered(whole["post_processor"], ids),
    }
    if padding := whole.get("padding"):
        small["padding"] = padding | {"pad_id": ids.get(padding["pad_token"], 0)}
    return small, {old_ids[token]: ids[token] for token in added.keys() & ids & old_ids.keys()}


def stand_in(key: str, number: int) -> str:
    """Spells a token that the config names and no tokenizer has."""
    return f"<|{key.partition('_token')[0]}_{number}|>"


def _worth_keeping(added: Iterable[str], mentions: str) -> list[str]:
    families: dict[str, list[str]] = {}
    for token in added:
        families.setdefault(re.sub(r"\d+", "0", token), []).append(token)
    tokens = [token for token in added if token in mentions]
    for family in sorted(families.values(), key=len):
        tokens += family if len(family) <= _LARGEST_FAMILY else family[:_KEPT_OF_A_LARGER]
    return list(dict.fromkeys(tokens))[:_MOST_ADDED]


def _unknown_of(model: Json) -> list[str]:
    if model.get("unk_id") is not None:
        return [model["vocab"][model["unk_id"]][0]]
    return [model["unk_token"]] if model.get("unk_token") in model["vocab"] else []


class _Merges:
    """Any model but BPE has none, so that each of its tokens stands alone."""

    def __init__(self, model: Json) -> None:
        self._prefix = model.get("continuing_subword_prefix") or ""
        pairs = (e.split(" ") if isinstance(e, str) else e for e in model.get("merges", ()))
        self.ranks = {(left, right): rank for rank, (left, right) in enumerate(pairs)}
        self._halves = {self.joined(pair): pair for pair in reversed(self.ranks)}

    def joined(self, pair: tuple[str, str]) -> str:
        return pair[0] + pair[1].removeprefix(self._prefix)

    def _letters(self, token: str) -> list[str]:
        halves = self._halves.get(token)
        return [each for half in halves for each in self._letters(half)] if halves else [token]

    def steps_to(self, token: str) -> list[str]:
        """Returns the token, and all that merging passes through on its way there."""
        pieces = self._letters(token)
        steps = [*pieces]
        while ranked := [
            (self.ranks[pair], at)
            for at, pair in enumerate(itertools.pairwise(pieces))
            if pair in self.ranks
        ]:
            _, at = min(ranked)
            pieces[at : at + 2] = [self.joined((pieces[at], pieces[at + 1]))]
            steps.append(pieces[at])
        return list(dict.fromkeys([*steps, token]))


def _model_with(model: Json, ids: dict[str, int], merges: _Merges) -> Json:
    """Added tokens are in its vocabulary too, for they would otherwise be numbered after it."""
    if model["type"] == "Unigram":
        scores = dict(model["vocab"])
        unknown = next((ids[token] for token in _unknown_of(model)), None)
        return model | {"vocab": [[t, scores.get(t, 0.0)] for t in ids], "unk_id": unknown}
    if "merges" in model:
        pairs = [pair for pair in merges.ranks if ids.keys() >= {*pair, merges.joined(pair)}]
        model = model | {"merges": pairs}
    return model | {"vocab": ids}


def _renumbered(processor: Json | None, ids: dict[str, int]) -> Json | None:
    if processor is None:
        return None
    small = dict(processor)
    for key, value in processor.items():
        if key == "processors":
            small[key] = [_renumbered(each, ids) for each in value]
        elif key in ("sep", "cls"):
            small[key] = [value[0], ids[value[0]]]
        elif key == "special_tokens":
            small[key] = {
                name: each | {"ids": [ids[token] for token in each["tokens"]]}
                for name, each in value.items()
            }
    return small
