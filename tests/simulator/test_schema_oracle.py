"""`measure` runs where jsonschema may not be installed, so we validate our few keywords alone."""

import random

import jsonschema
import pytest

from pytest_vllm_guard.live.kinds import schemas

ODD_VALUES = [None, False, True, 0, 7.0, 2.5, "", "7", "é", [], [1], [True, True, True], {}]


@pytest.mark.parametrize("seed", range(20))
def test_our_validator_agrees_with_jsonschema(seed):
    for shape in schemas.generate(random.Random(seed)):
        theirs = jsonschema.Draft202012Validator(shape.schema)
        changed = [shape.good | {key: odd} for key in [*shape.good, "x"] for odd in ODD_VALUES]
        for value in (shape.good, shape.bad, *ODD_VALUES, *changed):
            assert any(schemas.broken(shape.schema, value)) != theirs.is_valid(value), value
