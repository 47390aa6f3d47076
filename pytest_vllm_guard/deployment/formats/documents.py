"""Loads YAML documents within our limits, with every scalar as the text that was written."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec
import yaml

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.deployment.limits import OF_MANIFESTS
from pytest_vllm_guard.deployment.yaml_extents import limit_yaml

_Shape = TypeVar("_Shape")
_LONGEST_NUMBER = 100


class _Loader(yaml.CSafeLoader):
    """An argument such as `0.90` or `no` must reach vLLM as it is."""

    yaml_constructors = {  # noqa: RUF012
        "tag:yaml.org,2002:null": yaml.SafeLoader.construct_yaml_null,
    }


def _construct(loader: _Loader, _: str, node: yaml.Node) -> object:
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    if isinstance(node, yaml.SequenceNode):
        return loader.construct_sequence(node, deep=True)
    return node.value.replace("\0", "")  # a NUL marks a value that is not known


_Loader.add_multi_constructor("", _construct)


class _TypedLoader(_Loader):
    """For a file whose values reach vLLM as Python's, a number is a number."""


def _construct_typed(loader: _Loader, node: yaml.Node) -> object:
    if isinstance(node.value, str) and len(node.value) <= _LONGEST_NUMBER:
        with contextlib.suppress(ValueError, LookupError):  # as for `!!int x`
            return yaml.SafeLoader.yaml_constructors[node.tag](loader, node)
    return _construct(loader, "", node)


for _type in ("bool", "int", "float"):
    _TypedLoader.add_constructor(f"tag:yaml.org,2002:{_type}", _construct_typed)


def documents_in(text: str, name: str, is_typed: bool = False) -> Iterator[dict[str, Any]]:
    try:
        limit_yaml(text, name, _Loader, OF_MANIFESTS)
        loaded = list(yaml.load_all(text, _TypedLoader if is_typed else _Loader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise SetupError(f"{name}:{line} is not valid YAML ({error.problem}); mend it") from None
    except yaml.YAMLError:
        raise SetupError(f"{name} has a character that YAML does not allow; delete it") from None
    for document in loaded:
        listed = document if isinstance(document, list) else [document]
        yield from (each for each in listed if isinstance(each, dict))


def shaped(value: object, shape: type[_Shape], place: str) -> _Shape:
    try:
        return msgspec.convert(_without_nulls(value), shape)
    except msgspec.ValidationError as error:
        problem = str(error).replace("`$.", "`")
        remedy = "mend it, and put quotes around a value that has JSON or a colon"
        raise SetupError(f"{place} has a field of the wrong form ({problem}); {remedy}") from None


def _without_nulls(value: object) -> object:
    """A field with nothing after its colon is as good as absent."""
    if not isinstance(value, dict):
        return value
    return {key: each for key, each in value.items() if each is not None}
