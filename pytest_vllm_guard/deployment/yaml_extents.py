"""Measures YAML as it would be with its aliases written out, before anything loads it."""

from __future__ import annotations

from dataclasses import dataclass

import yaml

from pytest_vllm_guard.deployment.limits import DEEPEST, SizeLimit, limit_depth


@dataclass
class _Extent:
    anchor: str | None = None
    values: int = 0
    characters: int = 0
    depth: int = 0


def limit_yaml(
    text: str, name: str, loader: type[yaml.SafeLoader | yaml.CSafeLoader], limit: SizeLimit
) -> None:
    """Refuses a text as soon as a node of it grows too large or too deep."""
    written_out = f"{name}, with its aliases written out,"
    open_nodes = [_Extent()]
    anchored: dict[str | None, _Extent] = {}
    for event in yaml.parse(text, loader):
        if isinstance(event, yaml.CollectionStartEvent):
            limit_depth(name, len(open_nodes))
            open_nodes.append(_Extent(event.anchor, values=1, depth=1))
            anchored[event.anchor] = _Extent(depth=DEEPEST + 1)  # inside itself, it never ends
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            node = open_nodes.pop()
        elif isinstance(event, yaml.ScalarEvent):
            node = _Extent(event.anchor, 1, len(event.value))
        elif isinstance(event, yaml.AliasEvent):
            node = anchored.get(event.anchor, _Extent())
        else:
            continue
        anchored[node.anchor], parent = node, open_nodes[-1]
        parent.values += node.values
        parent.characters += node.characters
        parent.depth = max(parent.depth, node.depth + 1)
        limit_depth(written_out, node.depth)
        limit.apply(written_out, parent.values, parent.characters)
