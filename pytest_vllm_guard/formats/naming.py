"""What a module's name says about it, and how a format's lists name modules."""

from __future__ import annotations

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

_TOWER = r"vis(ion|ual)|audio|multi_?modal|projector"
_NEVER_QUANTISED = re.compile(
    rf"{_TOWER}|(embed|conv)\w*$|router|shared_head|compressor|^head$|(^|\.)"
    r"(wte|wpe|gate|shared_expert_gate|eh_proj|weights_proj|score)$"
)
_LAST_PRODUCT = re.compile(r"(o_proj|out_proj|down_proj|w2|dense|fc2)$")
_LAYER_NUMBER = re.compile(r"(?:(?<=layers\.)|(?<=layers\\\.))\d+")
_PREFIXES = ("model.language_model.", "language_model.model.")


def is_never_quantised(module: str) -> bool:
    """The tools leave these alone, whether or not their lists say so."""
    return bool(_NEVER_QUANTISED.search(module))


def is_head(module: str) -> bool:
    return module.rpartition(".")[2] == "lm_head"


def family_of(module: str) -> str:
    """An engine may fuse the modules of a family, which have the same input."""
    return module if _LAST_PRODUCT.search(module) else module.rpartition(".")[0] or module


def spellings(module: str) -> list[str]:
    """A multimodal model's lists may have its names in memory, and not those on disk."""
    for prefix, other in (_PREFIXES, _PREFIXES[::-1]):
        if module.startswith(prefix):
            return [module, other + module.removeprefix(prefix)]
    return [module, "lm_head"] if is_head(module) else [module]


def is_within(module: str, patterns: Iterable[str]) -> bool:
    """A pattern names whole parts of a name, and may have wildcards."""
    names = spellings(module)
    return any(fnmatchcase(f".{name}.", f"*.{each}.*") for each in patterns for name in names)


def is_named(module: str, targets: Iterable[str]) -> bool:
    """A target is a whole name, or a regular expression after `re:`."""
    names = spellings(module)
    return any(
        re.match(each[3:], name) if each.startswith("re:") else each == name
        for each in targets
        for name in names
    )


def renumbered(settings: Any, kept: list[int]) -> Any:
    """Makes a format's lists fit a model whose layer `i` was layer `kept[i]`."""

    def renamed(name: str) -> list[str]:
        found = _LAYER_NUMBER.search(name)
        if not found or re.search(rf"{_TOWER}|mtp", name):
            return [name]
        before, after = name[: found.start()], name[found.end() :]
        return [f"{before}{new}{after}" for new, old in enumerate(kept) if old == int(found[0])]

    if isinstance(settings, dict):
        return {new: renumbered(settings[key], kept) for key in settings for new in renamed(key)}
    if isinstance(settings, list) and all(isinstance(each, str) for each in settings):
        return [new for each in settings for new in renamed(each)]
    return settings
