"""Makes a byte-level tokenizer for a model whose own cannot be had."""

from __future__ import annotations

import itertools
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from pytest_vllm_guard.engine.miniature.tokenizer import corpus
from pytest_vllm_guard.engine.miniature.tokenizer.cutting import stand_in

CONTENT = "{{ message.content or '' }}"
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: " + CONTENT + "{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def make(
    special: list[tuple[str, int, int]], template: str | None, markers: Sequence[str]
) -> tuple[Any, list[tuple[str, int, int]]]:
    """Returns it, still to be cut, and `special` with its ids in place of the model's."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    text = " ".join([*corpus.OURS, template or _TEMPLATE])
    merges = _learned(Counter(tuple(word) for word, _ in splitter.pre_tokenize_str(text)))
    spare = itertools.product("Ġ" + string.ascii_letters, string.ascii_lowercase)
    merges = list(dict.fromkeys([*merges, *spare]))
    tokens = dict.fromkeys([*sorted(splitter.alphabet()), *map("".join, merges)])
    backend = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer, backend.decoder = splitter, decoders.ByteLevel()
    spelled: dict[int, str] = {}
    for key, _, new in special:
        spelled.setdefault(new, stand_in(key, new))
    roles = {key.partition("_token")[0]: spelled[new] for key, _, new in reversed(special)}
    roles.setdefault("eos", "<|eos|>")
    backend.add_special_tokens([*spelled.values(), roles["eos"]])
    backend.add_tokens([AddedToken(marker, normalized=False) for marker in markers])
    named = {f"{role}_token": roles[role] for role in ("bos", "eos", "pad") if role in roles}
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=_TEMPLATE, **named
    )
    return made, [(key, backend.token_to_id(spelled[new]), new) for key, _, new in special]


def _learned(words: Counter[tuple[str, ...]]) -> list[tuple[str, str]]:
    """The library's trainer starts threads, which a process that will fork must not have."""
    merges = []
    for word, _ in words.most_common(200):
        for end in range(1, len(word)):
            merges.append(("".join(word[:end]), word[end]))
    # A longer start comes first, so that a word grows from its left before its middle joins.
    return sorted(merges, key=lambda pair: (-len(pair[0]), not pair[0].startswith("Ġ")))
