"""Generates JSON schemas, each with a value that fits it and one that does not."""

from __future__ import annotations

import itertools
import random
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pytest_vllm_guard.live.kinds import words

Json = dict[str, Any]

_TYPES: dict[str, tuple[type, ...]] = {
    **{"string": (str,), "integer": (int,), "number": (int, float), "boolean": (bool,)},
    **{"array": (list,), "object": (dict,), "null": (type(None),)},
}


class Shape(NamedTuple):
    schema: Json
    good: Any
    bad: Any


def record(properties: Json, is_closed: bool = True) -> Json:
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return schema | ({"additionalProperties": False} if is_closed else {})


def generate(draws: random.Random) -> Iterator[Shape]:
    """Each constraint comes once, and each way to combine schemas at least once."""
    leaves = _leaves(draws)
    draws.shuffle(leaves)
    for leaf, combine in zip(leaves, itertools.cycle(_COMBINATIONS)):
        yield combine(leaf, *draws.sample(words.KEYS, 2))


def _leaves(draws: random.Random) -> list[Shape]:
    one, other, third = draws.sample(words.PLAIN, 3)
    low, size, flag = draws.randint(2, 40), draws.randint(1, 2), {"type": "boolean"}
    flags = {"type": "array", "items": flag}
    return [
        Shape({"type": "string", "enum": [one, draws.choice(words.WIDE)]}, one, other),
        Shape({"type": "integer", "minimum": low, "maximum": 2 * low}, low, low - 1),
        Shape({"type": ["integer", "null"]}, None, third),
        Shape({"type": "string", "maxLength": size}, one[:size], one),
        Shape({"type": "string", "pattern": f"^[0-9]{{{size}}}$"}, "7" * size, other),
        Shape(flags | {"maxItems": size}, [True], [True] * (size + 1)),
        Shape(flags | {"minItems": size}, [True] * size, [True] * (size - 1)),
        Shape(record({one: flag}), {one: True}, draws.choice([{}, {one: True, other: 1}])),
    ]


def _alone(leaf: Shape, key: str, _: str) -> Shape:
    return Shape(record({key: leaf.schema}), {key: leaf.good}, {key: leaf.bad})


def _in_a_list(leaf: Shape, key: str, _: str) -> Shape:
    listed = {"type": "array", "items": leaf.schema}
    return _alone(Shape(listed, [leaf.good], [leaf.bad]), key, "")


def _by_reference(leaf: Shape, key: str, name: str) -> Shape:
    shape = _alone(leaf._replace(schema={"$ref": f"#/$defs/{name}"}), key, "")
    return shape._replace(schema=shape.schema | {"$defs": {name: leaf.schema}})


def _among_others(leaf: Shape, key: str, _: str) -> Shape:
    return _alone(leaf._replace(schema={"anyOf": [leaf.schema, {"const": False}]}), key, "")


def _with_another(leaf: Shape, key: str, other: str) -> Shape:
    parts = [record({other: {"type": "null"}}, False), record({key: leaf.schema}, False)]
    return Shape({"allOf": parts}, {other: None, key: leaf.good}, {other: None, key: leaf.bad})


_COMBINATIONS = (_alone, _in_a_list, _by_reference, _among_others, _with_another)

_LIMITS: dict[str, tuple[str, Callable[[Any, Any], object]]] = {
    "minimum": ("number", lambda value, limit: value >= limit),
    "maximum": ("number", lambda value, limit: value <= limit),
    "maxLength": ("string", lambda value, limit: len(value) <= limit),
    "pattern": ("string", lambda value, limit: re.search(limit, value)),
    "minItems": ("array", lambda value, limit: len(value) >= limit),
    "maxItems": ("array", lambda value, limit: len(value) <= limit),
    "required": ("object", lambda value, limit: value.keys() >= set(limit)),
}


def _is(kind: str, value: Any) -> bool:
    is_whole = kind == "integer" and type(value) is float and value.is_integer()
    return is_whole or type(value) in _TYPES[kind]


def broken(schema: Json, value: Any, root: Json | None = None) -> Iterator[str]:
    """Yields the path of keywords to each that the value breaks. It knows only those of ours."""
    root = root or schema
    for keyword, rule in schema.items():
        holds: object = True
        inner: list[tuple[Json, Any]] = []
        match keyword, value:
            case "type", _:
                holds = any(_is(kind, value) for kind in ([rule] if type(rule) is str else rule))
            case "enum" | "const", _:
                allowed = rule if keyword == "enum" else [rule]
                holds = any(value == each and type(value) is type(each) for each in allowed)
            case "anyOf", _:
                holds = not all(any(broken(each, value, root)) for each in rule)
            case "additionalProperties", dict():
                holds = value.keys() <= schema["properties"].keys()
            case "allOf", _:
                inner = [(each, value) for each in rule]
            case "$ref", _:
                inner = [(root["$defs"][rule.rpartition("/")[2]], value)]
            case "items", list():
                inner = [(rule, each) for each in value]
            case "properties", dict():
                inner = [(rule[key], value[key]) for key in rule if key in value]
            case _ if keyword in _LIMITS:
                kind, test = _LIMITS[keyword]
                holds = not _is(kind, value) or test(value, rule)
        yield from [] if holds else [keyword]
        yield from (f"{keyword} {path}" for each in inner for path in broken(*each, root))
