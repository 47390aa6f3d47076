"""Lays one description of a pod over another, as a strategic merge patch of Kubernetes does."""

from __future__ import annotations

from typing import Any

_KEYS = {"containers": "name", "env": "name", "volumes": "name", "volumeMounts": "mountPath"}


def merged(base: Any, patch: Any, field: str = "") -> Any:
    if isinstance(base, dict) and isinstance(patch, dict):
        return base | {key: merged(base.get(key), each, key) for key, each in patch.items()}
    if field in _KEYS and _are_objects(base) and _are_objects(patch):
        return _merged_lists(base, patch, field)
    return base if patch in (None, "") else patch


def _are_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) for each in value)


def _merged_lists(base: list[Any], patch: list[Any], field: str) -> list[Any]:
    """The order decides what `$(NAME)` sees. A new entry goes in front."""

    def name(entry: dict[str, Any]) -> str:
        return str(entry.get(_KEYS[field]))

    names, positions = set(map(name, patch)), {name(each): at for at, each in enumerate(base)}
    entries, taken = [], 0
    for each in patch:
        position = positions.pop(name(each), None)
        end = max(taken, position or 0)
        entries += [old for old in base[taken:end] if name(old) not in names]
        is_patched = field == "containers" and position is not None
        entries.append(merged(base[position or 0], each) if is_patched else each)
        taken = end
    return entries + [old for old in base[taken:] if name(old) not in names]
