"""Computes the plain arithmetic of a script, such as the size of a group of ranks."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable

_PLAIN = re.compile(r"(?!.*(\+\+|--|//|\b0\w|\d_))[\w \t+*/%()-]{1,200}", re.ASCII)
_NUMBER = re.compile(r"0|[1-9]\d{0,17}", re.ASCII)
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
}


def computed(text: str, value_of: Callable[[str], str]) -> str | None:
    """Returns None unless every step is a whole number from 0 up, where bash and Python agree."""

    def number(node: ast.expr) -> int:
        match node:
            case ast.BinOp(left, action, right) if type(action) in _OPERATORS:
                value = str(_OPERATORS[type(action)](number(left), number(right)))
            case ast.Name(name):
                value = value_of(name)
            case _:
                value = ast.unparse(node)
        if not _NUMBER.fullmatch(value):
            raise ValueError(value)
        return int(value)

    if not _PLAIN.fullmatch(text):
        return None
    try:
        return str(number(ast.parse(text.strip(), mode="eval").body))
    except (SyntaxError, ValueError, ZeroDivisionError):
        return None
